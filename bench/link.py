"""The ceiling: one copy between pinned host memory and the GPU."""

from bench.cycles import timed
from tools.devkit.cuda import Cuda, GiB
from tools.devkit.remote import Remote

SIZE = 2 * GiB


def copy_both_ways(cu: Cuda) -> dict[str, float]:
    cu.start()
    (device,), host = cu.filled(SIZE), cu.get("cuMemHostAlloc", SIZE, 0)

    def rate(name: str, to: int, source: int) -> float:
        return SIZE / 1e9 / min(timed(getattr(cu, name), to, source, SIZE)[0] for _ in range(5))

    return {
        "down_gb_per_s": rate("cuMemcpyDtoH_v2", host, device.address),
        "up_gb_per_s": rate("cuMemcpyHtoD_v2", device.address, host),
    }


def measure() -> dict[str, float]:
    with Remote(preload=False) as program:
        return program(copy_both_ways)

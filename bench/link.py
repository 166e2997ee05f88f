"""The ceiling: one copy between pinned host memory and the GPU."""

import ctypes
import mmap

from bench.cycles import timed
from tools.devkit.cuda import Cuda, GiB
from tools.devkit.remote import Remote

SIZE = 2 * GiB


def copy_both_ways(cu: Cuda) -> dict[str, float]:
    cu.start()
    (device,) = cu.filled(SIZE)
    # The driver's own pinned memory is not the fastest on every host.
    pages = vars(cu)["pages"] = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    huge = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    cu.cuMemHostRegister_v2(huge, SIZE, 0)
    hosts = cu.get("cuMemHostAlloc", SIZE, 0), huge

    def rate(name: str, to: int, source: int) -> float:
        return SIZE / 1e9 / min(timed(getattr(cu, name), to, source, SIZE)[0] for _ in range(5))

    return {
        "down_gb_per_s": max(rate("cuMemcpyDtoH_v2", host, device.address) for host in hosts),
        "up_gb_per_s": max(rate("cuMemcpyHtoD_v2", device.address, host) for host in hosts),
    }


def measure() -> dict[str, float]:
    with Remote(preload=False) as program:
        return program(copy_both_ways)

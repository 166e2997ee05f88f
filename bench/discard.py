"""What a discarded cache adds to the Llama-shaped model's resume."""

from bench.cycles import Json, by_gpuckpt, load, on_workload, typical
from tools.devkit.cuda import Cuda, GiB
from tools.devkit.product import gpuckpt
from tools.devkit.remote import Remote

CACHE, CYCLES = 20, 5


def fill_cache(cu: Cuda) -> None:
    import torch

    import gpuckpt as package

    if "cache" not in vars(cu):
        vars(cu)["cache"] = torch.empty(CACHE, GiB, dtype=torch.uint8, device="cuda")
        package.discardable(vars(cu)["cache"])
    cu.fill(vars(cu)["cache"].data_ptr(), CACHE * GiB, 1)


def cache_is_zeros(cu: Cuda) -> bool:
    return not any(row.any() for row in vars(cu)["cache"])


def measure() -> Json:
    with Remote(preload=True) as program:
        program(load, "llama")

        def cycle(with_cache: bool) -> Json:
            if with_cache:
                program(fill_cache)
            gpuckpt("suspend", program.pid, "--discard")
            resume = by_gpuckpt("resume", program.pid)
            if not program(on_workload, "is_intact") or (
                with_cache and not program(cache_is_zeros)
            ):
                raise RuntimeError("the memory is not what it should be")
            return resume

        return {
            name: typical([cycle(with_cache) for _ in range(CYCLES)])
            for name, with_cache in (("without", False), ("with", True))
        }

"""What the measured process holds. The methods run inside that process.

A workload's `change` does what happens between two cycles, and `is_intact` checks every byte.
"""

import os
import random
from typing import Any

from tools.devkit.cuda import Buffer, Cuda, GiB, MiB

LAYOUTS = {"large": 4, "small": 4096}
TENSOR = 32 * MiB


class Incompressible:
    """Equal allocations of pseudo-random words, all rewritten between cycles."""

    def __init__(self, cu: Cuda, gibibytes: int, count: int) -> None:
        self.cu = cu
        cu.start()
        size = gibibytes * GiB // count
        self.buffers = [Buffer(self.allocate(size), size, seed) for seed in range(count)]

    def allocate(self, size: int) -> int:
        return self.cu.get("cuMemAlloc_v2", size)

    def change(self) -> None:
        step = len(self.buffers)
        self.buffers = [self.cu.fill(b.address, b.size, b.seed + step) for b in self.buffers]
        self.cu.cuCtxSynchronize()

    def is_intact(self) -> bool:
        return self.cu.wrong_words(self.buffers) == 0


class Empty(Incompressible):
    """A context with one small allocation."""

    def __init__(self, cu: Cuda) -> None:
        self.cu = cu
        cu.start()
        self.buffers = cu.filled(8)


class Pooled(Incompressible):
    """The same from a stream-ordered pool."""

    def allocate(self, size: int) -> int:
        return self.cu.get("cuMemAllocAsync", size, 0)


class Expandable(Incompressible):
    """The same in PyTorch tensors, with expandable segments."""

    def __init__(self, cu: Cuda, gibibytes: int, count: int) -> None:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        self.tensors: list[Any] = []
        super().__init__(cu, gibibytes, count)

    def allocate(self, size: int) -> int:
        import torch

        self.tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        return int(self.tensors[-1].data_ptr())


class Jax:
    """Random JAX arrays, in a preallocation that is 1 GiB larger."""

    def __init__(self, cu: Cuda, gibibytes: int, count: int) -> None:
        cu.cuInit(0)
        share = (gibibytes + 1) * GiB / cu.get("cuDeviceTotalMem_v2", 0)
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        import jax

        words = gibibytes * GiB // count // 4
        self.draw = jax.jit(lambda seed: jax.random.bits(jax.random.key(seed), (words,)))
        self.seeds = range(count)
        self.change()

    def change(self) -> None:
        self.seeds = range(self.seeds.stop, self.seeds.stop + len(self.seeds))
        self.arrays: list[Any] = []
        self.arrays.extend(self.draw(seed).block_until_ready() for seed in self.seeds)

    def is_intact(self) -> bool:
        pairs = zip(self.arrays, self.seeds, strict=True)
        return all((array == self.draw(seed)).all() for array, seed in pairs)


class Weights:
    """Normally distributed values, of which 0.5% change between cycles, and a cache of zeros."""

    def __init__(
        self, cu: Cuda, gibibytes: int, cache_gibibytes: int, dtype: str = "bfloat16"
    ) -> None:
        import torch

        self.dtype = getattr(torch, dtype)
        self.seeds = list(range(gibibytes * GiB // TENSOR))
        self.tensors = [self.draw(seed) for seed in self.seeds]
        self.cache = torch.zeros(cache_gibibytes, GiB, dtype=torch.uint8, device="cuda")
        self.change()

    def draw(self, seed: int) -> Any:
        import torch

        # As in quantised models, fp8 is scaled to fill its range.
        deviation = torch.finfo(self.dtype).max / 6 if self.dtype.itemsize == 1 else 0.02
        values = torch.empty(TENSOR // self.dtype.itemsize, device="cuda")
        values.normal_(std=deviation, generator=torch.Generator("cuda").manual_seed(seed))
        return values.to(self.dtype).view(torch.uint8)

    def change(self) -> None:
        import torch

        for place in random.Random(max(self.seeds)).sample(
            range(len(self.seeds)), len(self.seeds) // 200
        ):
            self.seeds[place] = max(self.seeds) + 1
            self.tensors[place].copy_(self.draw(self.seeds[place]))
        torch.cuda.empty_cache()

    def is_intact(self) -> bool:
        pairs = zip(self.tensors, self.seeds, strict=True)
        intact = all(tensor.equal(self.draw(seed)) for tensor, seed in pairs)
        return intact and not any(row.any() for row in self.cache)


class Server(Weights):
    """The same weights, and a cache of incompressible data that is all rewritten."""

    def __init__(self, cu: Cuda, gibibytes: int, cache_gibibytes: int) -> None:
        self.full = Incompressible(cu, cache_gibibytes, 4 * cache_gibibytes)
        super().__init__(cu, gibibytes, 0)

    def change(self) -> None:
        self.full.change()
        super().change()

    def is_intact(self) -> bool:
        return self.full.is_intact() and super().is_intact()


class Model:
    """The Llama-shaped model, which answers a prompt between cycles."""

    def __init__(self, cu: Cuda) -> None:
        from tools.devkit.llama import Llama

        self.llama = Llama()
        self.expected = self.llama.answer(1)

    def change(self) -> None:
        self.llama.answer(2)

    def is_intact(self) -> bool:
        return self.llama.weights_are_intact() and self.llama.answer(1) == self.expected


ROWS: dict[str, tuple[type, tuple[int, ...]]] = {
    "empty": (Empty, ()),
    **{
        f"{size}g-{layout}": (Incompressible, (size, count))
        for size in (1, 8, 32, 64)
        for layout, count in LAYOUTS.items()
    },
    "32g-jax": (Jax, (32, 256)),
    "32g-expandable": (Expandable, (32, 256)),
    "32g-pool": (Pooled, (32, 256)),
    "32g-4-cores": (Incompressible, (32, LAYOUTS["large"])),
    "32g-bf16": (Weights, (32, 0)),
    "16g-bf16-40g-cache": (Weights, (16, 40)),
    "llama": (Model, ()),
}
WORKLOADS = {**ROWS, "44g-server": (Server, (32, 12))}
# The rows that also run with the keeper.
WITH_KEEPER = {"32g-large", "32g-bf16", "16g-bf16-40g-cache", "llama"}
# The rows that are held to so many cores.
CORES = {"32g-4-cores": 4}
# The rows that also run with Doubleword's method alone.
DOUBLEWORD = {"8g-large", "32g-bf16", "llama"}

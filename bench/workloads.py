"""What the measured process holds. The methods run inside that process.

A workload's `change` does what happens between two cycles, and `is_intact` checks every byte.
"""

from tools.devkit.cuda import Buffer, Cuda, GiB

LAYOUTS = {"large": 4, "small": 4096}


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
    **{
        f"{size}g-{layout}": (Incompressible, (size, count))
        for size in (1, 8, 32, 64)
        for layout, count in LAYOUTS.items()
    },
    "llama": (Model, ()),
}

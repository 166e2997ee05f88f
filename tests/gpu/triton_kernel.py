"""Triton needs its kernels at the top of a file."""

import triton
import triton.language as tl


@triton.jit
def stir(words, block: tl.constexpr):
    places = words + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places, tl.load(places) * 6364136223846793005 + 1)

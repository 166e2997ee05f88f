"""Seeded floating-point data, made without numpy."""

import math
import random
import struct

# The bits of a value and of its exponent, in the order of the kernels' formats.
FORMATS = {"bf16": (16, 8), "fp32": (32, 8), "fp16": (16, 5), "e4m3": (8, 4), "e5m2": (8, 5)}


def weights(name, size, seed=0):
    """Normally distributed values, with random mantissas."""
    (width, exponent_bits), rng = FORMATS[name], random.Random(seed)
    shift, middle = width - 1 - exponent_bits, (1 << exponent_bits - 1) + 2

    def value():
        exponent = max(0, middle + math.frexp(rng.gauss())[1])
        return (rng.getrandbits(1) << exponent_bits | exponent) << shift | rng.getrandbits(shift)

    code = {8: "B", 16: "H", 32: "I"}[width]
    pool = struct.pack(f"<{1 << 14}{code}", *(value() for _ in range(1 << 14)))
    starts = (rng.randrange(0, len(pool) - 256, 4) for _ in range(size // 256))
    return b"".join(pool[start : start + 256] for start in starts)


def with_every_pattern(data):
    """The same with each 16-bit pattern somewhere in it, and so NaNs, infinities and subnormals."""
    patterns, mixed = struct.pack("<65536H", *range(65536)), bytearray(data)
    step = len(data) // (len(patterns) // 16) // 16 * 16
    for piece in range(len(patterns) // 16):
        mixed[piece * step : piece * step + 16] = patterns[piece * 16 : piece * 16 + 16]
    return bytes(mixed)

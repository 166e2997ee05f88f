"""With the library, and cycles in between, memory calls show what they show without it."""

import pytest

from tests.memory_player import Player
from tests.support import status


@pytest.mark.parametrize("seed", range(6))
def test_random_memory_calls_give_the_same_codes_attributes_and_bytes(start, seed):
    plain, preloaded = start(preload=False), start()
    plain.send(lambda cu: Player(cu, seed, cycles=False).play(500))
    actual = preloaded(lambda cu: Player(cu, seed, cycles=True).play(500))
    differences = [
        (ours, theirs)
        for ours, theirs in zip(actual, plain.result(), strict=True)
        if ours != theirs
    ]
    assert not differences, "\n".join(f"{ours}\n{theirs}" for ours, theirs in differences[:20])
    assert status(preloaded)["cycles"] > 0


def test_the_calls_of_a_first_program_work(either):
    def first_program(cu):
        address = cu.get("cuMemAlloc_v2", 12)
        cu.cuMemsetD8_v2(address, 7, 4)
        cu.cuMemsetD32_v2(address + 4, 0x04030201, 2)
        return cu.get("cuDeviceGet", 0), cu.read(address, 12)

    assert either(first_program) == (0, bytes([7] * 4 + [1, 2, 3, 4] * 2))

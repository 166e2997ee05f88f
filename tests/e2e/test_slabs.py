"""Allocations under 2 MiB, which tensor-parallel ranks share by legacy IPC."""

import ctypes
import itertools
import random

import pytest

from tests.sharing import export, share, try_open, write
from tests.support import INVALID_VALUE, cycle, intact, left_to_driver, refusal, status
from tools.devkit.cuda import Cuda, KiB, MiB
from tools.devkit.product import gpuckpt

BUFFER_ID = 7


def range_of(cu, address):
    size = ctypes.c_size_t()
    return cu.get("cuMemGetAddressRange_v2", ctypes.byref(size), address), size.value


@pytest.mark.parametrize("flags", [(), ("--keep-context",)])
def test_small_buffers_are_shared_again_after_a_cycle(start, flags):
    owner, borrower = start(), start()
    private = owner(Cuda.filled, 8, KiB)
    pairs = [share(owner, borrower, size) for size in (KiB, 64 * KiB + 8, MiB + 8, 2 * MiB - 8)]
    for seed in (2, 3):
        gpuckpt("suspend", owner.pid, borrower.pid, *flags)
        gpuckpt("resume", owner.pid, borrower.pid)
        assert intact(owner, private + [ours for ours, _ in pairs])
        assert intact(borrower, [theirs for _, theirs in pairs])
        for _, theirs in pairs:
            borrower(write, theirs, seed)
        pairs = [[view._replace(seed=seed) for view in pair] for pair in pairs]
        assert intact(owner, [ours for ours, _ in pairs])


def test_a_slab_moves_once_it_is_shared_and_not_without_its_borrower(start):
    owner, borrower = start(), start()
    owner(Cuda.filled, KiB)
    assert (left_to_driver(owner), status(owner)["tracked_bytes"]) == ({"small": KiB}, 0)
    _, theirs = share(owner, borrower, 4 * KiB)
    assert f"with process {borrower.pid}" in refusal(owner)
    borrower(lambda cu: cu.cuIpcCloseMemHandle(theirs.address))
    assert (left_to_driver(owner), status(owner)["tracked_bytes"]) == ({}, 2 * MiB)
    cycle(owner)


def test_buffers_of_one_slab_are_opened_and_closed_each_by_itself(start):
    owner, borrower = start(), start()
    (_, first), (_, second) = (share(owner, borrower, size) for size in (4 * KiB, 6 * KiB))
    assert borrower(range_of, second.address + 8) == (second.address, second.size)
    borrower(lambda cu: cu.cuIpcCloseMemHandle(first.address))
    assert intact(borrower, [second])
    borrower(lambda cu: cu.cuIpcCloseMemHandle(second.address))
    assert borrower(Cuda.code, "cuIpcCloseMemHandle", second.address) != 0


def test_a_handle_outlives_its_owners_cycle_and_not_its_memory(start):
    owner, borrower = start(), start()
    buffer, handle = owner(export, 4 * KiB)
    cycle(owner)
    code, address = borrower(try_open, handle)
    assert code == 0 and intact(borrower, [buffer._replace(address=address)])
    borrower(lambda cu: cu.cuIpcCloseMemHandle(address))
    owner(lambda cu: cu.cuMemFree_v2(buffer.address))
    assert borrower(try_open, handle)[0] != 0


def test_each_small_allocation_is_one_of_its_own(either):
    first, second = either(Cuda.filled, KiB, 3 * KiB)
    assert either(range_of, second.address + KiB) == (second.address, second.size)
    ids = {either(Cuda.get, "cuPointerGetAttribute", BUFFER_ID, b.address) for b in (first, second)}
    assert len(ids) == 2
    assert either(Cuda.code, "cuMemFree_v2", second.address + 512) == INVALID_VALUE
    assert [either(Cuda.code, "cuMemFree_v2", first.address) for _ in range(2)] == [
        0,
        INVALID_VALUE,
    ]
    assert intact(either, [second])


@pytest.mark.sim
def test_small_allocations_pack_never_overlap_and_give_their_slabs_back(app):
    def churn(cu):
        rng, live, before, least = random.Random(1), [], cu.free_bytes(), 1 << 40
        for seed in range(600):
            live += cu.filled(8 * rng.choice([1, 70, 4000, 50_000]), seed=seed)
            if len(live) > 40:
                cu.cuMemFree_v2(live.pop(rng.randrange(len(live))).address)
            least = min(least, cu.free_bytes())
        spans = sorted((buffer.address, buffer.address + buffer.size) for buffer in live)
        assert all(a[1] <= b[0] and b[0] % 512 == 0 for a, b in itertools.pairwise(spans))
        assert cu.wrong_words(live) == 0
        for buffer in live:
            cu.cuMemFree_v2(buffer.address)
        return before - least, before - cu.free_bytes()

    peak, left = app(churn)
    assert peak <= 12 * MiB and left == 0


def test_slabs_that_are_more_than_half_full_take_the_fast_path(app):
    buffers = app(Cuda.filled, *[256 * KiB] * 20)
    assert (left_to_driver(app), status(app)["tracked_bytes"]) == ({"small": MiB}, 4 * MiB)
    cycle(app)
    assert intact(app, buffers)


def test_a_slab_from_the_keeper_still_moves_and_is_shared_once_it_is_nearly_empty(keeper, start):
    owner, borrower = start(GPUCKPT_KEEPER=1), start()
    kept, *others = owner(Cuda.filled, *[256 * KiB] * 7)
    cycle(owner)
    assert status(owner)["last_resume"]["keeper_bytes"] == 2 * MiB
    owner(lambda cu: [cu.cuMemFree_v2(buffer.address) for buffer in others])
    cycle(owner)
    assert intact(borrower, [share(owner, borrower, KiB)[1]]) and intact(owner, [kept])


@pytest.mark.sim
def test_a_small_dma_buf_bars_a_suspend_only_until_it_is_freed(app):
    first, exported, last = app(Cuda.filled, KiB, 64 * KiB, KiB)
    app(Cuda.get, "cuMemGetHandleForAddressRange", exported.address, exported.size, 1, 0)
    app(lambda cu: cu.cuMemFree_v2(first.address))
    assert "free that memory first" in refusal(app)
    app(lambda cu: cu.cuMemFree_v2(exported.address))
    cycle(app)
    assert intact(app, [last])


def test_with_only_large_allocations_remapped_a_plain_process_can_borrow_a_small_one(start):
    owner, borrower = start(GPUCKPT_REMAP="Large"), start(preload=False)
    owner(Cuda.filled, 2 * MiB)
    assert intact(borrower, [share(owner, borrower, 4 * KiB)[1]])
    assert status(owner)["tracked_bytes"] == 2 * MiB

"""Large allocations of stream-ordered pools are on the fast path, in stream order."""

import ctypes
import random
import time

import pytest

from tests import support
from tests.support import cycle, end_capture, in_thread, intact, left_to_driver, sim, status
from tools.devkit.cuda import Cuda, KiB, MiB, ints
from tools.devkit.product import gpuckpt

THRESHOLD, RESERVED, USED, USED_HIGH = 4, 5, 7, 8


def default_pool(cu, keep=None):
    pool = cu.get("cuDeviceGetDefaultMemPool", 0)
    if keep is not None:
        cu.cuMemPoolSetAttribute(pool, THRESHOLD, ctypes.byref(ctypes.c_uint64(keep)))
    return pool


def pooled(cu, size, seed, stream=0, pool=None):
    source = ("cuMemAllocFromPoolAsync", size, pool) if pool else ("cuMemAllocAsync", size)
    return cu.fill(cu.get(*source, stream), size, seed, stream)


def test_large_allocations_are_moved_and_cached_memory_is_not(app):
    def allocate(cu):
        default_pool(cu, keep=2**64 - 1)
        buffers = [pooled(cu, size, seed) for seed, size in enumerate((KiB, 3 * MiB, 40 * MiB + 8))]
        cu.cuMemFreeAsync(pooled(cu, 100 * MiB, 9).address, 0)
        return buffers

    buffers = app(allocate)
    assert status(app)["tracked_bytes"] == 160 * MiB
    cycle(app)
    assert status(app)["last_suspend"]["bytes"] == 64 * MiB
    (pool,) = gpuckpt("inspect", app.pid)["allocations"]
    assert (pool["kind"], pool["size"]) == ("pool", 43 * MiB + 8)
    assert left_to_driver(app) == {"small": KiB}
    assert intact(app, buffers)


def test_a_stream_reuses_its_own_free_at_once_and_another_stream_does_not(app):
    def reuse(cu):
        slow, quick = cu.stream(), cu.stream()
        pooled(cu, KiB, 0, quick)
        cu.spin(2, slow)
        first = pooled(cu, 8 * MiB, 1, slow)
        cu.cuMemFreeAsync(first.address, slow)
        other, same = pooled(cu, 8 * MiB, 2, quick), pooled(cu, 8 * MiB, 3, slow)
        cu.cuStreamSynchronize(quick)
        waited = cu.code("cuStreamQuery", slow) == 0
        cu.cuCtxSynchronize()
        return first, other, same, waited

    first, other, same, waited = app(reuse)
    assert same.address == first.address != other.address and not waited
    assert intact(app, [other, same])


@pytest.mark.sim
def test_on_a_full_device_a_stream_gets_anothers_free_and_waits_for_it(app):
    def reuse(cu):
        slow, quick = cu.stream(), cu.stream()
        cu.spin(0.3, slow)
        first = pooled(cu, 32 * MiB, 1, slow)
        cu.cuMemFreeAsync(first.address, slow)
        sim(cu, "Fail", "cuMemCreate", 1, support.OUT_OF_MEMORY)
        second = pooled(cu, 32 * MiB, 2, quick)
        cu.cuCtxSynchronize()
        return first, second

    first, second = app(reuse)
    assert first.address == second.address
    assert intact(app, [second])


@pytest.mark.sim
@pytest.mark.parametrize("call", ["cuMemAlloc_v2", "cuMemCreate"])
def test_another_allocator_gets_the_pools_spare_memory(app, call):
    pool = app(default_pool, 2**64 - 1)
    app(lambda cu: cu.cuMemFreeAsync(pooled(cu, 64 * MiB, 1).address, 0))
    app(sim, "Fail", "cuMemCreate", 1, support.OUT_OF_MEMORY)
    app(
        Cuda.filled if call == "cuMemAlloc_v2" else Cuda.create,
        KiB if call == "cuMemAlloc_v2" else 2 * MiB,
    )
    assert app(Cuda.pool_bytes, pool, RESERVED) == 0


def test_a_pool_releases_memory_at_a_synchronise_or_a_trim(app):
    def reserved_after_each(cu):
        def churn():
            cu.cuMemFreeAsync(pooled(cu, 96 * MiB, 1).address, 0)
            cu.cuStreamSynchronize(0)

        pool = default_pool(cu)
        steps = [churn, lambda: (default_pool(cu, keep=2**64 - 1), churn())]
        steps += [lambda: cu.cuMemPoolTrimTo(pool, 40 * MiB), lambda: cu.cuMemPoolTrimTo(pool, 0)]
        return [(step(), cu.pool_bytes(pool, RESERVED) // MiB)[1] for step in steps]

    assert app(reserved_after_each) == [0, 96, 64, 0]


def test_a_pool_counts_its_use_as_the_driver_does(either):
    def count(cu):
        pool = cu.create_pool()
        kept, freed = (pooled(cu, size, 1, pool=pool) for size in (3 * MiB, 50 * MiB))
        cu.cuMemFreeAsync(freed.address, 0)
        cu.cuCtxSynchronize()
        figures = [cu.pool_bytes(pool, USED), cu.pool_bytes(pool, USED_HIGH)]
        cu.cuMemFreeAsync(kept.address, 0)
        cu.cuCtxSynchronize()
        cu.cuMemPoolSetAttribute(pool, USED_HIGH, ctypes.byref(ctypes.c_uint64(0)))
        return [*figures, cu.pool_bytes(pool, USED), cu.pool_bytes(pool, USED_HIGH)]

    assert either(count) == [3 * MiB, 53 * MiB, 0, 0]


def test_a_destroyed_pools_allocations_live_until_they_are_freed(app):
    pool = app(Cuda.create_pool)
    app(lambda cu: cu.cuDeviceSetMemPool(0, pool))
    buffer = app(pooled, 4 * MiB, 1)
    app(lambda cu: cu.cuMemPoolDestroy(pool))
    cycle(app)
    assert intact(app, [buffer])
    app(lambda cu: (cu.cuMemFreeAsync(buffer.address, 0), cu.cuCtxSynchronize()))
    assert status(app)["tracked_bytes"] == 0


def test_an_exportable_pool_and_a_graphs_allocation_stay_with_the_driver(app):
    def allocate(cu):
        stream = cu.stream()
        cu.cuStreamBeginCapture_v2(stream, support.GLOBAL)
        owned = pooled(cu, 32 * MiB, 2, stream)
        cu.cuGraphLaunch(cu.get("cuGraphInstantiateWithFlags", end_capture(cu, stream)[1], 0), 0)
        return [pooled(cu, 4 * MiB, 1, pool=cu.create_pool(handle_types=1)), owned]

    buffers = app(allocate)
    assert left_to_driver(app) == {"special_pool": 4 * MiB, "graph": 32 * MiB}
    cycle(app, "--keep-context")
    assert intact(app, buffers)


def test_allocating_beside_a_capture_does_not_ruin_it(app):
    def beside(cu):
        captured, other = cu.stream(), cu.stream()
        cu.cuMemFreeAsync(pooled(cu, 4 * MiB, 1, other).address, other)
        cu.cuStreamBeginCapture_v2(captured, support.GLOBAL)
        address = cu.get("cuMemAllocAsync", 4 * MiB, other)
        return cu.code("cuMemFreeAsync", address, captured), end_capture(cu, captured)[0]

    assert app(beside) == (support.INVALID_VALUE, 0)


@pytest.mark.sim
def test_a_pools_peer_access_is_followed_and_comes_back(app):
    before = app(pooled, 4 * MiB, 1)
    app(lambda cu: cu.cuMemPoolSetAccess(default_pool(cu), ints(1, 1, 3), 1))
    after = app(pooled, 40 * MiB, 2)
    cycle(app)
    app(Cuda.start, 1)
    assert intact(app, [before, after])


def test_a_pool_survives_cycles_while_threads_allocate_free_and_trim(app):
    def churn(cu, seed):
        rng, stream, live, wrong = random.Random(seed), cu.stream(), [], 0
        while not cu.stop:
            live.append(
                pooled(cu, rng.choice((512, MiB, 3 * MiB, 9 * MiB)), rng.randrange(9999), stream)
            )
            if len(live) > 5:
                cu.cuMemFreeAsync(live.pop(rng.randrange(5)).address, stream)
            if rng.random() < 0.2:
                cu.cuStreamSynchronize(stream)
                wrong += cu.wrong_words(live)
            if rng.random() < 0.1:
                cu.cuMemPoolTrimTo(default_pool(cu), 0)
        cu.cuStreamSynchronize(stream)
        return wrong + cu.wrong_words(live)

    def begin(cu):
        cu.stop = False
        default_pool(cu, keep=2**64 - 1)
        cu.spin(0)
        cu.threads = [in_thread(cu, lambda seed=seed: churn(cu, seed)) for seed in range(3)]

    app(begin)
    for _ in range(8):
        time.sleep(0.05)
        cycle(app)
    assert status(app)["last_suspend"]["bytes"] > 0
    assert app(lambda cu: setattr(cu, "stop", True) or [wait() for wait in cu.threads]) == [0] * 3

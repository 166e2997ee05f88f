"""Many cycles under threads that allocate, copy, launch and fork."""

import os
import random
import time

import pytest

from tests.support import (
    STEADY_MALLOC,
    await_rest,
    cycle,
    eventually,
    in_thread,
    resources,
    status,
)
from tools.devkit.cuda import KiB, MiB
from tools.devkit.product import host_bytes

THREADS = 8
SIZES = [64 * KiB, 2 * MiB]
# A real context's own memory grows by a block of 2 MiB in the first cycles, and then stays level.
DRIVERS_GROWTH = 4 * MiB


def churn(cu, seed):
    """Returns how many rounds it made, and how many words it found wrong."""
    rng, stream, live, wrong, rounds = random.Random(seed), cu.stream(), [], 0, 0
    while not cu.stop:
        rounds += 1
        size, pooled = rng.choice(SIZES), rng.random() < 0.02
        address = (
            cu.get("cuMemAllocAsync", size, stream) if pooled else cu.get("cuMemAlloc_v2", size)
        )
        data = rng.randbytes(4 * KiB)
        cu.cuStreamSynchronize(stream)
        cu.cuMemcpyHtoD_v2(address + size - len(data), data, len(data))
        live.append((cu.fill(address, size - len(data), rng.randrange(1 << 20), stream), data))
        cu.cuStreamSynchronize(stream)
        if rng.random() < 0.05:
            child = os.fork()
            os.waitpid(child, 0) if child else os._exit(0)
        time.sleep(rng.random() / 50)
        while len(live) > (0 if cu.stop else 1):
            buffer, data = live.pop(0)
            wrong += cu.wrong_words([buffer]) + (cu.read(sum(buffer[:2]), len(data)) != data)
            cu.cuMemFree_v2(buffer.address)
    for buffer, _ in live:
        cu.cuMemFree_v2(buffer.address)
    cu.cuStreamDestroy_v2(stream)
    return rounds, wrong


def start_load(cu):
    cu.stop = False
    cu.threads = [in_thread(cu, lambda seed=seed: churn(cu, seed)) for seed in range(THREADS)]


def end_load(cu):
    cu.stop = True
    results = [thread() for thread in cu.threads]
    cu.cuCtxSynchronize()
    cu.cuMemPoolTrimTo(cu.get("cuDeviceGetDefaultMemPool", 0), 0)
    return results


@pytest.mark.alone
@pytest.mark.timeout(600)
def test_cycles_under_load_leave_no_wrong_byte_and_no_leak(start, on_gpu):
    def under_load(cycles):
        app(start_load)
        for _ in range(cycles):
            cycle(app, *["--keep-context"] * (not on_gpu and rng.random() < 0.5))
            time.sleep(rng.random() / (20 if on_gpu else 200))
        rounds, wrong = zip(*app(end_load), strict=True)
        assert wrong == (0,) * THREADS and min(rounds) >= cycles / 20
        # What is kept for the next cycle is then the same each time.
        cycle(app)
        await_rest(app)

    app, rng, cycles = start(**STEADY_MALLOC), random.Random(1), 100 if on_gpu else 1000
    # Both the driver's pool and ours exist before the baseline, however few rounds the load makes.
    app(lambda cu: [cu.cuMemFree_v2(cu.get("cuMemAllocAsync", size, 0)) for size in SIZES])
    under_load(cycles // 20)
    (threads, descriptors, free, objects), memory = resources(app, on_gpu), host_bytes(app.pid)
    under_load(cycles)
    free = pytest.approx(free, abs=DRIVERS_GROWTH if on_gpu else 0)
    eventually(lambda: resources(app, on_gpu) == (threads, descriptors, free, objects), seconds=5)
    assert host_bytes(app.pid) < memory + 16 * MiB
    assert status(app)["cycles"] == cycles + cycles // 20 + 2 and status(app)["tracked_bytes"] == 0

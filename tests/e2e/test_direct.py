"""The upload straight from the image, and the unpinning that follows it."""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.floats import weights
from tests.support import (
    await_rest,
    block_stream_until_a_later_call,
    capture_for,
    cycle,
    eventually,
    fill,
    intact,
    sim,
    status,
    unblock,
)
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

LARGE = 272 * MiB
AFTER_THE_RING = 2
COPY = "cuMemcpyHtoDAsync_v2"


@pytest.fixture
def app(start):
    return start(GPUCKPT_DIRECT=1, GPUCKPT_STREAMS=1, GPUCKPT_KEEP_IMAGE=0)


def on_waking(app, work):
    """Cycle the program, which does `work` the moment that its gate opens."""
    gpuckpt("suspend", app.pid, "--keep-context")
    app.send(work)
    assert not app.is_done(wait=0.1)
    gpuckpt("resume", app.pid)
    return app.result()


def test_few_cores_send_a_large_image_directly_and_a_small_one_through_the_ring(start):
    app = start(launcher=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    buffers, direct = [], []
    for size in (4 * MiB, LARGE):
        buffers += app(Cuda.filled, size)
        cycle(app, "--keep-context")
        direct.append(status(app)["last_resume"]["direct_bytes"])
    assert direct == [0, LARGE + 4 * MiB]
    assert intact(app, buffers)


@pytest.mark.sim
def test_the_resume_does_not_wait_for_the_unpinning_and_the_image_does(app):
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    app(sim, "Pause", "cuMemHostUnregister", AFTER_THE_RING)
    assert gpuckpt("resume", app.pid)["image_bytes"] == app(sim, "PinnedBytes") > 0
    app(sim, "Pause", "cuMemHostUnregister", False)
    await_rest(app)
    assert status(app)["image_bytes"] == app(sim, "PinnedBytes") == 0
    assert intact(app, buffers)


@pytest.mark.sim
def test_what_cannot_be_pinned_goes_through_the_ring(start):
    app = start(GPUCKPT_DIRECT=1, GPUCKPT_STREAMS=1, SIMCUDA_PINNABLE=138 * MiB)
    buffers = app(Cuda.filled, LARGE)
    gpuckpt("suspend", app.pid)
    assert gpuckpt("resume", app.pid)["last_resume"]["direct_bytes"] == 128 * MiB
    assert intact(app, buffers)


@pytest.mark.sim
def test_one_stream_pins_while_the_others_use_the_ring(start):
    app = start(GPUCKPT_DIRECT=1, GPUCKPT_STREAMS=3, GPUCKPT_CHUNK_SIZE="256K")
    address = app(Cuda.holding, data := weights("bf16", 2 * MiB) * 40)
    gpuckpt("suspend", app.pid)
    calls = app(sim, "Calls", COPY)
    app(sim, "Pause", COPY, True)
    with ThreadPoolExecutor() as pool:
        resume = pool.submit(gpuckpt, "resume", app.pid)
        eventually(lambda: app(sim, "Calls", COPY) > calls)
        time.sleep(1)  # Each stream has then taken its first part.
        app(sim, "Pause", COPY, False)
    back = resume.result()["last_resume"]
    assert 0 < back["direct_bytes"] < back["sent_bytes"] < 0.72 * len(data)
    assert app(Cuda.read, address, len(data)) == data


def test_unpinning_does_not_hang_on_work_that_waits_for_a_later_call(app):
    def block_then_release(cu):
        block_stream_until_a_later_call(cu, stream)
        for _ in range(10):
            time.sleep(0.03)
            cu.free_bytes()
        unblock(cu)
        cu.cuCtxSynchronize()

    buffers, stream = app(Cuda.filled, LARGE), app(Cuda.stream)
    on_waking(app, block_then_release)
    eventually(lambda: status(app)["image_bytes"] == 0)
    assert intact(app, buffers)


def test_unpinning_leaves_a_capture_whole(app):
    app(Cuda.filled, LARGE)
    stream = app(Cuda.stream)
    assert on_waking(app, lambda cu: capture_for(cu, 0.3, stream)) == 0
    eventually(lambda: status(app)["image_bytes"] == 0)


def test_a_context_can_end_while_the_image_is_pinned(app):
    app(Cuda.filled, LARGE)
    on_waking(app, lambda cu: cu.cuDevicePrimaryCtxReset_v2(0) or cu.start())
    eventually(lambda: status(app)["image_bytes"] == 0)
    app(lambda cu: cu._modules.clear())
    buffers = app(Cuda.filled, LARGE)
    cycle(app)
    assert intact(app, buffers) and app.stderr() == ""


@pytest.mark.sim
def test_an_exit_waits_for_the_piece_that_is_being_unpinned(app):
    def exit_then_let_go(cu):
        threading.Thread(target=ctypes.CDLL(None).exit, args=[7]).start()
        time.sleep(0.3)
        os.write(2, b"still here")
        sim(cu, "Pause", "cuMemHostUnregister", False)

    app(Cuda.filled, LARGE)
    gpuckpt("suspend", app.pid)
    calls = app(sim, "Calls", "cuMemHostUnregister")
    app(sim, "Pause", "cuMemHostUnregister", AFTER_THE_RING)
    gpuckpt("resume", app.pid)
    eventually(lambda: app(sim, "Calls", "cuMemHostUnregister") >= calls + AFTER_THE_RING)
    app.send(exit_then_let_go)
    assert (app.process.wait(20), app.stderr()) == (7, "still here")


def test_a_program_can_exit_while_the_image_is_pinned(app):
    app(Cuda.filled, LARGE)
    gpuckpt("suspend", app.pid)
    app.send(lambda cu: ctypes.CDLL(None).exit(7))
    assert app.process.wait(20) == 7

"""Suspending and resuming a program that is at work."""

import ctypes
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import support
from tests.support import (
    TRACKED,
    await_rest,
    await_state,
    block_stream_until_a_later_call,
    capture_for,
    cycle,
    end_capture,
    eventually,
    fill,
    in_thread,
    intact,
    resources,
    sim,
    status,
    unblock,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt, host_bytes


def phases(timing):
    return [phase["name"] for phase in timing["phases"]]


def test_a_cycle_brings_every_byte_back(app):
    buffers = fill(app)
    out = gpuckpt("suspend", app.pid)
    assert (out["tracked_bytes"], out["context_kept"]) == (TRACKED, False)
    # The padding of one allocation may shrink.
    assert TRACKED - MiB < out["image_bytes"] <= TRACKED
    assert phases(out["last_suspend"]) == [
        "check",
        "drain",
        "copy_out",
        "detach",
        "unmap",
        "shrink",
        "driver_lock",
        "driver_checkpoint",
    ]
    back = gpuckpt("resume", app.pid)
    assert phases(back["last_resume"]) == [
        "check",
        "driver_restore",
        "driver_unlock",
        "grow",
        "copy_in",
        "attach",
        "open",
    ]
    assert intact(app, buffers)
    assert app.stderr() == ""


def test_a_process_without_memory_or_without_a_context_cycles(start):
    app = start(cuda=False)
    app(lambda cu: cu.cuInit(0))
    cycle(app)
    app(Cuda.start)
    cycle(app)
    assert intact(app, fill(app))


@pytest.mark.parametrize(
    ("streams", "chunk"), [(1, "64k"), (3, "3.3 MB"), (16, "1M"), (2, "64MiB")]
)
def test_any_plan_moves_a_layout_that_changes_between_cycles(start, streams, chunk):
    app, rng, buffers = (
        start(GPUCKPT_STREAMS=streams, GPUCKPT_CHUNK_SIZE=chunk),
        random.Random(1),
        [],
    )
    for turn, (more, fewer) in enumerate([(6, 2), (8, 1), (1, 9)]):
        sizes = [rng.randrange(MiB, 7 * MiB, 8) for _ in range(more)]
        buffers += app(lambda cu, *sizes, seed=turn * 100: cu.filled(*sizes, seed=seed), *sizes)
        for _ in range(fewer):
            app(lambda cu, b: cu.cuMemFree_v2(b.address), buffers.pop(rng.randrange(len(buffers))))
        cycle(app, "--keep-context")
        assert intact(app, buffers)


def test_with_the_context_kept_only_the_memory_leaves(start):
    app, observer = start(), start(preload=False)
    buffers = fill(app)
    out = gpuckpt("suspend", app.pid, "--keep-context")
    assert out["context_kept"] and phases(out["last_suspend"])[-1] == "unmap"
    assert observer(Cuda.checkpoint_state, app.pid) == (0, 0)
    assert not gpuckpt("suspend", app.pid)["context_kept"]
    assert observer(Cuda.checkpoint_state, app.pid) == (0, 2)
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


@pytest.mark.sim
def test_several_devices_and_contexts_leave_the_driver_only_the_contexts(app):
    def spread(cu):
        places = []
        for device in (0, 1):
            for make in (cu.start, lambda device: cu.get("cuCtxCreate_v2", 0, device)):
                context = make(device)
                cu.spin(0.05)
                places.append((context, cu.filled(6 * MiB, 2 * MiB, seed=10 * len(places))))
        return places

    places = app(spread)
    gpuckpt("suspend", app.pid)
    assert (app(sim, "UsedBytes"), app(sim, "CheckpointedBytes")) == (0, 4 * 32 * MiB)
    gpuckpt("resume", app.pid)
    assert (
        sorted(a["device"] for a in gpuckpt("inspect", app.pid)["allocations"]) == [0] * 4 + [1] * 4
    )
    for context, buffers in places:
        app(lambda cu, context: cu.cuCtxSetCurrent(context), context)
        assert intact(app, buffers)


def start_writers(cu, limits):
    """Four threads stir a buffer each on their own stream, until told to stop or up to a limit."""

    def write(buffer, limit):
        stream, steps = cu.stream(), 0
        while steps < limit and not cu.stop:
            cu.spin(0.001, stream)
            cu.launch("stir", buffer.address, buffer.size // 8, steps, stream=stream)
            steps += 1
            if steps % 8 == 0:
                cu.cuStreamSynchronize(stream)
        return steps

    cu.stop, cu.buffers = False, cu.filled(*[2 * MiB] * 4)
    cu.cuCtxSynchronize()
    cu.writers = [
        in_thread(cu, lambda job=job: write(*job)) for job in zip(cu.buffers, limits, strict=True)
    ]


def end_writers(cu, stop):
    cu.stop = stop
    return [writer() for writer in cu.writers], cu.digest(cu.buffers)


def test_streams_that_are_writing_get_an_undisturbed_runs_results(start):
    app, undisturbed = start(), start(preload=False)
    app(start_writers, [10**9] * 4)
    for turn in range(6):
        time.sleep(0.03)
        cycle(app, *["--keep-context"] * (turn % 2))
    steps, digests = app(end_writers, True)
    assert min(steps) > 8
    undisturbed(start_writers, steps)
    assert undisturbed(end_writers, False) == (steps, digests)


def capture_fill(cu, buffer, stream, begin):
    cu.code(begin, stream, support.RELAXED)
    cu.fill(buffer.address, buffer.size, 77, stream or 2)


def replay(cu, executable):
    cu.cuGraphLaunch(executable, 0)


def test_a_graph_replays_after_a_cycle(app):
    buffer, stream = fill(app)[-1], app(Cuda.stream)
    app(capture_fill, buffer, stream, "cuStreamBeginCapture_v2")
    executable = app(
        lambda cu: cu.get("cuGraphInstantiateWithFlags", end_capture(cu, stream)[1], 0)
    )
    cycle(app)
    assert intact(app, [buffer])
    app(replay, executable)
    assert intact(app, [buffer._replace(seed=77)])


@pytest.mark.parametrize("variant", ["", "_ptsz"])
def test_a_suspend_waits_for_an_open_capture(app, variant):
    buffer, stream = fill(app)[-1], 0 if variant else app(Cuda.stream)
    app(capture_fill, buffer, stream, f"cuStreamBeginCapture_v2{variant}")
    refused = product.run("suspend", app.pid, "--timeout", "100ms")
    assert refused.returncode == 1
    assert "a stream capture to end" in refused.stderr and "runs on" in refused.stderr

    app.process.send_signal(signal.SIGUSR1)
    await_state(app, "suspending")
    code, graph = app(end_capture, stream, f"cuStreamEndCapture{variant}")
    assert code == 0
    await_state(app, "suspended")
    gpuckpt("resume", app.pid)
    app(lambda cu: replay(cu, cu.get("cuGraphInstantiateWithFlags", graph, 0)))
    assert intact(app, [buffer._replace(seed=77)])


@pytest.mark.parametrize("how", ["invalidated", "stream destroyed"])
def test_a_capture_that_ends_badly_blocks_no_suspend(app, how):
    def ruin(cu):
        stream = cu.stream()
        cu.cuStreamBeginCapture_v2(stream, support.GLOBAL)
        if how == "invalidated":
            assert cu.code("cuCtxSynchronize") and end_capture(cu, stream)[0]
        else:
            cu.cuStreamDestroy_v2(stream)

    app(ruin)
    cycle(app, "--timeout", "5s", "--keep-context")


def test_a_drain_that_timed_out_does_not_ruin_the_next_capture(app):
    def keep_the_first_of_two_contexts_busy(cu):
        second = cu.get("cuCtxCreate_v2", 0, 0)
        cu.cuCtxSetCurrent(cu.context)
        cu.spin(1.0, cu.stream())
        cu.cuCtxSetCurrent(second)

    app(keep_the_first_of_two_contexts_busy)
    assert (
        "work on the GPU to finish" in product.run("suspend", app.pid, "--timeout", "50ms").stderr
    )
    assert app(capture_for, 1.2) == 0


def test_a_drain_that_timed_out_does_not_hold_a_capture_until_the_kernel_ends(app):
    app(block_stream_until_a_later_call)
    assert "work on the GPU" in product.run("suspend", app.pid, "--timeout", "50ms").stderr
    assert app(capture_for, 0) == 0
    app(unblock)


def test_work_that_waits_for_a_parked_thread_still_drains(app):
    buffers = fill(app)
    app(block_stream_until_a_later_call)
    app.process.send_signal(signal.SIGUSR1)
    await_state(app, "suspending")
    app(unblock)
    await_state(app, "suspended")
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_a_constructor_that_calls_cuda_inside_dlopen_does_not_block_the_resume(app, build):
    library = build("constructor", shared=True, cuda=True)
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    app.send(lambda cu: ctypes.c_int.in_dll(ctypes.CDLL(library), "result").value)
    assert not app.is_done(wait=0.3)
    assert product.run("resume", app.pid, timeout=15).returncode == 0
    assert app.result() == 0
    assert intact(app, buffers)


def test_signals_suspend_and_resume(start):
    app = start(
        GPUCKPT_SUSPEND_SIGNAL="RTMIN+1", GPUCKPT_RESUME_SIGNAL="'hup'\r", GPUCKPT_KEEP_CONTEXT=1
    )
    buffers = fill(app)
    app.process.send_signal(signal.SIGRTMIN + 1)
    await_state(app, "suspended")
    assert status(app)["context_kept"]
    app.process.send_signal(signal.SIGHUP)
    assert intact(app, buffers)


def test_commands_twice_out_of_order_and_at_once_harm_nothing(app):
    def controller(seed):
        rng = random.Random(seed)
        for _ in range(8):
            action = rng.choice(["suspend", "suspend --keep-context", "resume", "USR1", "USR2"])
            if action.startswith("USR"):
                app.process.send_signal(signal.Signals[f"SIG{action}"])
            else:
                state = gpuckpt(*action.split(), app.pid)["state"]
                assert state == ("running" if action == "resume" else "suspended")

    buffers = fill(app)
    assert gpuckpt("resume", app.pid)["cycles"] == 0
    assert gpuckpt("suspend", app.pid) == gpuckpt("suspend", app.pid)
    with ThreadPoolExecutor() as controllers:
        list(controllers.map(controller, range(3)))
    app.send(Cuda.wrong_words, buffers)
    eventually(lambda: gpuckpt("resume", app.pid) and app.is_done(wait=0.1))
    assert app.result() == 0


@pytest.mark.alone
def test_a_hundred_cycles_leave_everything_flat(start, on_gpu):
    app = start(**support.STEADY_MALLOC)

    def cycles(count):
        for turn in range(count):
            # The driver's own checkpoint takes most of a second on a GPU.
            cycle(app, *["--keep-context"] * (on_gpu and turn % 10 != 0))
        await_rest(app)

    buffers = fill(app)
    cycles(11)
    before, memory = resources(app, on_gpu), host_bytes(app.pid)
    cycles(100)
    eventually(lambda: resources(app, on_gpu) == before, seconds=5)
    assert host_bytes(app.pid) < memory + 4 * MiB
    assert intact(app, buffers)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("command", "copy", "state", "phase"),
    [
        ("suspend", "cuMemcpyDtoHAsync_v2", "suspending", "copy_out"),
        ("resume", "cuMemcpyHtoDAsync_v2", "resuming", "copy_in"),
    ],
)
def test_status_answers_while_a_copy_is_stuck(app, begin, command, copy, state, phase):
    buffers = fill(app)
    if command == "resume":
        gpuckpt("suspend", app.pid)
    app(sim, "Pause", copy, True)
    controller = begin(command, app.pid)
    eventually(lambda: app(sim, "Calls", copy) > 0)
    now = status(app)
    assert (now["state"], now["phase"], now["copied_bytes"]) == (state, phase, 0)
    assert controller.poll() is None
    app(sim, "Pause", copy, False)
    assert controller.wait() == 0
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


@pytest.mark.parametrize(("setting", "kept"), [("1", True), ("auto", True), ("off", False)])
def test_the_image_is_kept_or_given_back_as_set(start, setting, kept):
    app, size = start(GPUCKPT_KEEP_IMAGE=setting), 128 * MiB
    app(lambda cu: cu.filled(size) and cu.cuCtxSynchronize())
    before = host_bytes(app.pid)
    cycle(app, "--keep-context")
    assert status(app)["image_bytes"] == size * kept
    eventually(lambda: (host_bytes(app.pid) - before > size / 2) == kept)


def test_the_streams_follow_the_cores_of_the_process(start):
    def streams(app):
        fill(app)
        return gpuckpt("suspend", app.pid, "--keep-context")["last_suspend"]["streams"]

    core = min(os.sched_getaffinity(0))
    assert streams(start(launcher=["taskset", "-c", str(core)])) == 1

    bound = start(cuda=False)
    bound(lambda cu: cu.cuInit(0) or os.sched_setaffinity(0, [core]))
    bound(Cuda.start)
    assert streams(bound) == streams(start())


def test_each_phase_has_a_span_in_the_log(start):
    app = start(GPUCKPT_LOG="info")
    fill(app)
    cycle(app)
    now = status(app)
    for phase in phases(now["last_suspend"]) + phases(now["last_resume"]):
        assert f'phase{{name="{phase}"}}' in app.stderr()

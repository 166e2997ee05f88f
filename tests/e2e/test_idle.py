"""An idle process leaves the GPU, and its next call that needs the GPU brings it back."""

import ctypes
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuckpt as package
from tests.sharing import Pair, share_event
from tests.support import (
    Array,
    await_state,
    capture_for,
    eventually,
    fill,
    in_thread,
    intact,
    refusal,
    status,
)
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt, run


@pytest.fixture
def idler(start):
    return start(GPUCKPT_IDLE="300ms")


def stays(app, state, seconds=1):
    time.sleep(seconds)
    return status(app)["state"] == state


def test_it_leaves_and_comes_back_with_no_command_and_saves_what_is_marked(idler):
    def mark(cu):
        cu.cache = Array(buffers[1].address, (MiB,))
        package.discardable(cu.cache)

    buffers = fill(idler)
    idler(mark)
    for _ in range(3):
        await_state(idler, "suspended")
        now = status(idler)
        assert now["wakes"] and not now["context_kept"] and now["discardable_bytes"] == MiB
        assert intact(idler, buffers) and status(idler)["cycles"] > now["cycles"]
    assert idler.stderr() == ""


def test_work_keeps_it_on_the_gpu(start):
    def work(cu):
        for _ in range(300):
            cu.spin(0)
            time.sleep(0.01)

    app = start(GPUCKPT_IDLE="2s")
    app(work)
    now = status(app)
    assert (now["state"], now["cycles"]) == ("running", 0)


def test_a_long_kernel_keeps_it_on_the_gpu_until_its_end(idler):
    idler(Cuda.spin, 3)
    time.sleep(1.5)
    assert status(idler)["last_suspend"] is status(idler)["last_error"] is None
    await_state(idler, "suspended")
    assert idler.stderr() == ""


def test_polling_neither_keeps_it_on_the_gpu_nor_wakes_it_nor_waits(idler):
    def poll(cu):
        def answers():
            cu.cuCtxSetCurrent(cu.get("cuCtxGetCurrent"))
            total = ctypes.c_size_t()
            return (
                cu.code("cuEventQuery", event),
                cu.code("cuStreamQuery", stream),
                cu.get("cuCtxGetDevice"),
                0 < cu.get("cuMemGetInfo_v2", ctypes.byref(total)) < total.value,
            )

        def forever():
            while True:
                cu.seen.append(answers())
                time.sleep(0.002)

        cu.seen, event, stream = [], cu.get("cuEventCreate", 2), cu.stream()
        in_thread(cu, forever)

    buffers = fill(idler)
    idler(poll)
    await_state(idler, "suspended")
    cycles, count = status(idler)["cycles"], idler(lambda cu: len(cu.seen))
    eventually(lambda: idler(lambda cu: len(cu.seen)) > count + 200)
    assert status(idler)["cycles"] == cycles and intact(idler, buffers)
    assert idler(lambda cu: set(cu.seen)) == {(0, 0, 0, True)}


def test_a_call_that_waits_in_the_engine_wakes_it_too(idler):
    stream = idler(Cuda.stream)
    await_state(idler, "suspended")
    assert idler(capture_for, 0, stream) == 0
    await_state(idler, "suspended")
    idler(lambda cu: cu.cuDevicePrimaryCtxReset_v2(0))
    assert stays(idler, "running"), "it has no context left to give up"


@pytest.mark.parametrize("how", ["command", "signal"])
def test_an_explicit_suspend_is_not_woken_even_after_an_idle_one(idler, how):
    buffers = fill(idler)
    await_state(idler, "suspended")
    gpuckpt("suspend", idler.pid) if how == "command" else idler.process.send_signal(signal.SIGUSR1)
    eventually(lambda: not status(idler)["wakes"])
    idler.send(Cuda.wrong_words, buffers)
    assert stays(idler, "suspended") and not idler.is_done()
    gpuckpt("suspend", idler.pid, "--wake")
    assert idler.result() == 0


def test_the_wish_to_be_woken_ends_with_its_cycle(app):
    buffers = fill(app)
    assert gpuckpt("suspend", app.pid, "--wake")["wakes"] and intact(app, buffers)
    for action in ("Lock", "Checkpoint"):
        assert app(Cuda.checkpoint, action, app.pid) == 0
    app.send(Cuda.wrong_words, buffers)
    assert stays(app, "suspended")
    gpuckpt("resume", app.pid)
    assert app.result() == 0


def test_processes_that_left_together_wake_together(start):
    pair = Pair(start(), start())
    for program in pair.programs:
        gpuckpt("suspend", *pair.pids, "--wake")
        program(lambda cu: cu.cuCtxSynchronize())
        eventually(lambda: [s["state"] for s in gpuckpt("status", *pair.pids)] == ["running"] * 2)
        pair.check()


def test_one_that_was_suspended_for_good_meanwhile_is_not_woken_with_the_others(start):
    first, second = start(), start()
    buffers = fill(first)
    gpuckpt("suspend", first.pid, second.pid, "--wake")
    gpuckpt("suspend", second.pid)
    assert intact(first, buffers) and status(second)["state"] == "suspended"


def test_a_suspend_that_fails_leaves_an_idle_process_to_wake(idler):
    buffers = fill(idler)
    await_state(idler, "suspended")
    assert run("suspend", idler.pid, "--to", "/proc/no/folder").returncode == 1
    assert status(idler)["wakes"] and intact(idler, buffers)


def test_only_the_driver_says_whether_a_shared_event_is_done(start):
    owner, borrower = start(), start()
    own, borrowed = share_event(owner, borrower)
    for program, event in [(owner, own), (borrower, borrowed)]:
        gpuckpt("suspend", program.pid, "--wake", "--keep-context")
        assert program(Cuda.code, "cuEventQuery", event) == 0 and status(program)["cycles"] == 1


@pytest.mark.sim
def test_a_process_that_could_not_check_for_room_stays_unless_it_keeps_its_context(start):
    buffers = fill(app := start(GPUCKPT_IDLE="300ms", PATH="/nowhere"))
    eventually(lambda: "stays on the GPU" in app.stderr() and "no nvidia-smi" in app.stderr())
    assert "room to wake in" in refusal(app, "--wake")
    assert gpuckpt("suspend", app.pid, "--wake", "--keep-context")["wakes"] and intact(app, buffers)


@pytest.mark.alone
def test_the_call_waits_for_room(fill_gpu, start):
    buffers = fill(app := start(GPUCKPT_IDLE="300ms"))
    await_state(app, "suspended")
    free_gpu = fill_gpu()
    app.send(Cuda.wrong_words, buffers)
    eventually(lambda: "a call waits for the GPU" in app.stderr())
    assert not app.is_done(1.5) and app.stderr().count("coming back needs") == 1
    free_gpu()
    assert app.result() == 0


@pytest.mark.sim
def test_what_cannot_leave_says_why_once(idler):
    idler(lambda cu: cu.get("cuMemAllocManaged", 4 * MiB, 1))
    eventually(lambda: "managed memory" in idler.stderr())
    assert stays(idler, "running") and idler.stderr().count("\n") == 1


def test_a_snapshot_of_an_idle_server_leaves_it_and_its_copy_answering(servers, tmp_path):
    def await_idle(server):
        eventually(lambda: gpuckpt("status", "--tree", server.pid)[0]["wakes"])

    server = servers.start(GPUCKPT_IDLE="300ms")
    await_idle(server)
    gpuckpt("snapshot", server.pid, "--to", tmp_path / "snapshot", "--leave-running")
    copy = servers.restore(tmp_path / "snapshot")
    await_idle(copy)
    assert copy.ask() == server.ask()


def test_a_suspend_that_wakes_succeeds_beside_a_plain_one(app):
    def suspend_often(*flags):
        return [run("suspend", app.pid, "--keep-context", *flags).stderr for _ in range(150)]

    with ThreadPoolExecutor() as pool:
        both = [pool.submit(suspend_often, *flags) for flags in (["--wake"], [], [])]
    assert {said for result in both for said in result.result()} == {""}

"""Whatever fails and whenever, the processes keep every byte and can be cycled again."""

import ctypes
import functools
import itertools
import signal

import pytest

from tests.floats import weights
from tests.sharing import Pair
from tests.support import (
    await_rest,
    cycle,
    eventually,
    failing,
    fill,
    intact,
    of_every_kind,
    sim,
    survived,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

pytestmark = [pytest.mark.sim, pytest.mark.timeout(300)]
BEFORE = {"suspend": "running", "resume": "suspended"}
AFTER = {"suspend": "suspended", "resume": "running"}


def states(*pids):
    return {gpuckpt("status", pid)["state"] for pid in pids}


def sweep(command, pids, with_failure, check):
    """Runs the command with its first, second... failure point armed. Returns the failed phases."""
    failed = set()
    for nth in itertools.count(1):
        if command == "resume":
            gpuckpt("suspend", *pids)
        done, struck = with_failure(nth, lambda: survived(command, *pids))
        assert states(*pids) == {(BEFORE if done.returncode else AFTER)[command]}, (nth, done)
        failed |= {
            word for word, next in itertools.pairwise(done.stderr.split()) if next == "failed:"
        }
        # The simulated driver lets a failed restore be tried again.
        gpuckpt("resume", *pids)
        check()
        if not struck:
            assert done.returncode == 0
            return failed


def sweep_driver_calls(command, program, pids, check):
    def held():
        return program(sim, "Objects"), program(sim, "UsedBytes")

    check()
    before = held()
    failed = sweep(command, pids, functools.partial(failing, program), check)
    assert held() == before
    return failed


@pytest.mark.parametrize(
    ("command", "phases"),
    [
        ("suspend", "check drain copy_out unmap shrink driver_lock driver_checkpoint"),
        ("resume", "driver_restore driver_unlock grow copy_in"),
    ],
)
@pytest.mark.parametrize("direct", [0, 1])
def test_each_driver_call_fails_in_turn(start, command, phases, direct):
    def is_whole():
        return intact(app, buffers) and app(Cuda.read, address, len(saved)) == saved

    def check():
        assert is_whole()
        cycle(app)
        assert is_whole()
        await_rest(app)

    settings = {
        "STREAMS": 2,
        "CHUNK_SIZE": "16M",
        "KEEP_IMAGE": 0,
        "DIRECT": direct,
        "VERIFY": direct,
    }
    app = start(**{f"GPUCKPT_{name}": value for name, value in settings.items()})
    buffers = app(of_every_kind)
    address = app(Cuda.holding, saved := weights("fp32", 2 * MiB) + bytes(2 * MiB))
    assert sweep_driver_calls(command, app, [app.pid], check) == set(phases.split())


@pytest.mark.parametrize(("command", "phase"), [("suspend", "detach"), ("resume", "attach")])
@pytest.mark.parametrize("member", [0, 1])
def test_each_driver_call_of_one_member_fails_in_turn(start, command, phase, member):
    pair = Pair(start(GPUCKPT_STREAMS=1), start(GPUCKPT_STREAMS=1))
    assert phase in sweep_driver_calls(command, pair.programs[member], pair.pids, pair.check)


@pytest.mark.parametrize(
    ("command", "phases"), [("suspend", "drain copy_out"), ("resume", "copy_in")]
)
def test_each_host_allocation_and_thread_fails_in_turn(start, build, command, phases):
    def countdown(cu):
        return ctypes.c_int.in_dll(ctypes.CDLL(None), "fail_in")

    def with_failure(nth, work):
        app(lambda cu: setattr(countdown(cu), "value", nth))
        done, has_struck = work(), app(lambda cu: countdown(cu).value) <= 0
        app(lambda cu: setattr(countdown(cu), "value", 0))
        return done, has_struck

    def check():
        assert intact(app, buffers)
        cycle(app)
        assert intact(app, buffers)

    preload = f"{product.SHIM}:{build('host_faults', shared=True)}"
    app = start(LD_PRELOAD=preload, GPUCKPT_KEEP_IMAGE=0, GPUCKPT_STREAMS=2)
    buffers = fill(app)
    failed = sweep(command, [app.pid], with_failure, check)
    assert failed == set(phases.split())


PAUSES = [
    ("suspend", "check", "cuDeviceGetCount"),
    ("suspend", "drain", "cuCtxSynchronize"),
    ("suspend", "copy_out", "cuMemcpyDtoHAsync_v2"),
    ("suspend", "detach", "cuMemUnmap"),
    ("suspend", "unmap", "cuMemRelease"),
    ("suspend", "shrink", "cuCtxSetLimit"),
    ("suspend", "driver_lock", "cuCheckpointProcessLock"),
    ("suspend", "driver_checkpoint", "cuCheckpointProcessCheckpoint"),
    ("resume", "check", "cuCheckpointProcessGetState"),
    ("resume", "driver_restore", "cuCheckpointProcessRestore"),
    ("resume", "driver_unlock", "cuCheckpointProcessUnlock"),
    ("resume", "grow", "cuCtxSetLimit"),
    ("resume", "copy_in", "cuMemcpyHtoDAsync_v2"),
    ("resume", "attach", "cuMemImportFromShareableHandle"),
]


def interrupt(begin, pair, command, phase, call, how):
    """Sends a signal to the controller while the second program is in a phase."""
    held = pair.programs[1]
    if command == "resume":
        gpuckpt("suspend", *pair.pids)
    before = held(sim, "Calls", call)
    held(sim, "Pause", call, True)
    controller = begin(command, *pair.pids)
    eventually(lambda: held(sim, "Calls", call) > before)
    assert gpuckpt("status", held.pid)["phase"] == phase
    controller.send_signal(how)
    held(sim, "Pause", call, False)
    eventually(
        lambda: all("went away" in (s["last_error"] or "") for s in gpuckpt("status", *pair.pids))
    )
    for status in gpuckpt("status", *pair.pids):
        assert (status["state"], status["context_kept"]) in {
            ("running", False),
            ("suspended", False),
        }
    gpuckpt("resume", *pair.pids)
    pair.check()
    gpuckpt("suspend", *pair.pids)
    gpuckpt("resume", *pair.pids)
    pair.check()


@pytest.mark.parametrize(("command", "phase", "call"), PAUSES)
def test_the_controller_is_killed_in_each_phase(start, begin, command, phase, call):
    interrupt(begin, Pair(start(), start()), command, phase, call, signal.SIGKILL)


def test_a_controller_that_is_stopped_does_not_keep_the_gates_closed(start, begin):
    interrupt(begin, Pair(start(), start()), *PAUSES[2], signal.SIGSTOP)

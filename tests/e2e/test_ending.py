"""A process ends promptly while it is suspended."""

import ctypes
import signal
import sys
import threading
import time

import pytest

from tests.support import DEINITIALIZED, cycle, eventually, sim, status
from tools.devkit.cuda import MiB
from tools.devkit.product import COMMAND, gpuckpt

PYTHON = """
import atexit, signal, sys, time
from tools.devkit.cuda import Cuda, MiB

cu = Cuda()
cu.start()
buffers = cu.filled(4 * MiB)

def check():
    code = cu.code("cuCtxSynchronize")
    print(code, code or cu.wrong_words(buffers))

class Checks:
    def __del__(self, synchronize=cu.library.cuCtxSynchronize, write=sys.stdout.write):
        code = synchronize()
        write(f"{code} {code}\\n")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
kept = Checks() if sys.argv[1] == "destructor" else atexit.register(check)
print("ready", flush=True)
while sys.argv[1] == "busy":
    cu.code("cuCtxSynchronize")
    time.sleep(0.001)
sys.stdin.read()
sys.exit(7)
"""


@pytest.fixture(
    params=[0, pytest.param(DEINITIALIZED, marks=pytest.mark.alone)], ids=["room", "full"]
)
def code(request):
    """What CUDA calls return on the way out."""
    return request.param


def suspended(spawn, fill_gpu, code, *command):
    program = spawn(*command)
    assert program.stdout.readline() == "ready\n"
    cycle(program, "--keep-context")
    gpuckpt("suspend", program.pid)
    if code:
        fill_gpu()
    time.sleep(0.05)
    return program


def end(program, how):
    """The exit status, and what it printed."""
    program.stdin.close() if how is None else program.send_signal(how)
    return program.wait(15), [int(word) for word in program.stdout.read().split()]


def test_sigterm_without_a_handler_kills_it(app):
    gpuckpt("suspend", app.pid)
    app.process.terminate()
    assert app.process.wait(15) == -signal.SIGTERM


@pytest.mark.parametrize("how", [None, signal.SIGTERM], ids=["returns", "signal"])
def test_exit_handlers_that_call_cuda(spawn, build, fill_gpu, code, how):
    program = suspended(spawn, fill_gpu, code, build("ending", cuda=True))
    assert end(program, how) == (7, [code, code, 0 if code else 42])


@pytest.mark.parametrize(
    ("mode", "how"), [("busy", signal.SIGTERM), ("atexit", None), ("destructor", None)]
)
def test_python_with_its_main_thread_at_the_gate(spawn, fill_gpu, code, mode, how):
    program = suspended(spawn, fill_gpu, code, sys.executable, "-c", PYTHON, mode)
    assert end(program, how) == (7, [code, code])


@pytest.mark.alone
def test_an_interrupt_resumes_if_there_is_room_and_otherwise_harms_nothing(spawn, fill_gpu):
    program = suspended(spawn, fill_gpu, 0, sys.executable, "-c", PYTHON, "busy")
    make_room = fill_gpu()
    program.send_signal(signal.SIGINT)
    eventually(lambda: "are free" in (status(program)["last_error"] or ""))
    assert program.poll() is None
    make_room()
    assert end(program, signal.SIGINT) == (-signal.SIGINT, [0, 0])


@pytest.mark.sim
def test_an_exit_handler_that_never_returns_is_cut_short(spawn, fill_gpu):
    stuck = "import ctypes; c = ctypes.CDLL(None); c.on_exit(c.pause, 0)\n"
    program = suspended(
        spawn, fill_gpu, DEINITIALIZED, sys.executable, "-c", stuck + PYTHON, "atexit"
    )
    assert end(program, None) == (7, [DEINITIALIZED] * 2)


@pytest.mark.sim
def test_sigterm_outlasts_a_suspend_that_outlasts_the_timeout(start, spawn):
    app = start(GPUCKPT_TIMEOUT="200ms")
    app(
        lambda cu: signal.signal(
            signal.SIGTERM, lambda *_: sys.exit(cu.code("cuCtxSynchronize") + 7)
        )
    )
    app(sim, "Pause", "cuCheckpointProcessLock", True)
    spawn(COMMAND, "suspend", str(app.pid), "--timeout=30s", preload=False)
    eventually(lambda: app(sim, "Calls", "cuCheckpointProcessLock"))
    app(
        lambda cu: threading.Timer(
            0.8, sim, (cu, "Pause", "cuCheckpointProcessLock", False)
        ).start()
    )
    app.process.terminate()
    assert app.process.wait(15) == 7


def test_the_applications_handlers_are_its_own_again_after_a_resume(app):
    def handler(cu):
        action = (ctypes.c_uint64 * 19)()
        ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
        return action[0]

    before = app(handler)
    cycle(app, "--keep-context")
    assert app(handler) == before > 1


def take_all(cu):
    for size in (256 * MiB, 16 * MiB):
        while not cu.code("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size):
            pass


@pytest.fixture
def moved_off(daemon, spawn, sharer, fill_gpu, on_gpu):
    """Starts a sharing program, and another that takes the whole GPU from it. Returns both."""

    def moved_off(*command):
        fill_gpu(leave=(4096 if on_gpu else 400) * MiB)
        program = spawn(COMMAND, "run", "--", *command, preload=False, GPUCKPT_SHARE=1)
        assert program.stdout.readline() == "ready\n"
        (taker := sharer("taker"))(take_all)
        assert status(program)["state"] == "suspended"
        return program, taker

    return moved_off


@pytest.mark.alone
@pytest.mark.parametrize("how", [None, signal.SIGTERM], ids=["returns", "signal"])
@pytest.mark.parametrize("mode", ["atexit", "destructor"])
def test_a_sharing_program_gets_its_turn_to_end_in(moved_off, mode, how):
    program, _ = moved_off(sys.executable, "-c", PYTHON, mode)
    assert end(program, how) == (7, [0, 0])


@pytest.mark.sim
def test_a_sharing_program_that_ends_waits_for_a_daemon_that_restarts(moved_off, daemon):
    program, _ = moved_off(sys.executable, "-c", PYTHON, "atexit")
    daemon.kill()
    program.stdin.close()
    eventually(lambda: "are free" in (status(program)["last_error"] or ""))
    daemon.start()
    assert end(program, None) == (7, [0, 0])


@pytest.mark.sim
def test_a_sharing_program_ends_at_once_if_nobody_can_make_room(moved_off, fill_gpu):
    program, taker = moved_off(sys.executable, "-c", PYTHON, "atexit")
    taker.process.kill()
    fill_gpu()
    assert end(program, None) == (7, [DEINITIALIZED] * 2)


@pytest.mark.sim
def test_a_sharing_program_that_was_suspended_by_hand_waits_for_no_daemon(daemon, spawn, fill_gpu):
    program = spawn(sys.executable, "-c", PYTHON, "atexit", GPUCKPT_SHARE=1)
    assert program.stdout.readline() == "ready\n"
    gpuckpt("suspend", program.pid)
    daemon.kill()
    fill_gpu()
    assert end(program, signal.SIGTERM) == (7, [DEINITIALIZED] * 2)


@pytest.mark.sim
def test_an_interrupt_brings_a_sharing_program_back_without_a_complaint(capfd, moved_off):
    deaf = PYTHON.replace("SIGTERM, lambda *_: sys.exit(7)", "SIGINT, lambda *_: None")
    program, _ = moved_off(sys.executable, "-c", deaf, "atexit")
    program.send_signal(signal.SIGINT)
    eventually(lambda: status(program)["state"] == "running")
    assert not capfd.readouterr().err

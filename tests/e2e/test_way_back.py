"""Whatever a suspended program or its neighbours do, it can come back."""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest

from tests.sharing import share
from tests.support import (
    await_rest,
    await_state,
    complaint,
    cycle,
    eventually,
    fill,
    intact,
    refusal,
    status,
)
from tools.devkit.cuda import Cuda
from tools.devkit.product import SIMULATED_DRIVER, gpuckpt

LIMIT, SYS_EXIT = 128, 60
START_CUDA_AGAIN = "from tools.devkit.cuda import Cuda; Cuda().start(); import time; time.sleep(99)"


def limit_descriptors(cu):
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))


def fill_table(cu):
    cu.opened = []
    with contextlib.suppress(OSError):
        while True:
            cu.opened.append(os.dup(2))


def reuse_spare_numbers(cu, leave=0):
    def is_spare(number):
        with contextlib.suppress(OSError):
            return "gpuckpt-spare" in os.readlink(f"/proc/self/fd/{number}")

    return [os.dup2(2, number) for number in list(filter(is_spare, range(LIMIT)))[leave:]]


def accept_greedily(cu):
    """As a server does whose requests all wait for the GPU. Returns the port."""

    def serve():
        while True:
            try:
                cu.accepted.append(listener.accept())
            except OSError:
                cu.is_full = True

    listener, cu.accepted = socket.create_server(("127.0.0.1", 0), backlog=1000), []
    cu.is_full = False
    threading.Thread(target=serve, daemon=True).start()
    return listener.getsockname()[1]


def come_back(app, how, buffers):
    if how == "command":
        gpuckpt("resume", app.pid)
    elif how == "signal":
        app.process.send_signal(signal.SIGUSR2)
    assert app(lambda cu: cu.digest(buffers))


@pytest.mark.parametrize("how", ["command", "signal", "wake"])
@pytest.mark.parametrize("filler", ["files", "requests"])
def test_a_process_with_a_full_descriptor_table_comes_back(app, tmp_path, how, filler):
    buffers = fill(app)
    expected = app(Cuda.digest, buffers)
    app(limit_descriptors)
    port = filler == "requests" and app(accept_greedily)
    gpuckpt("suspend", app.pid, "--to", tmp_path, *["--wake"] * (how == "wake"))
    with contextlib.ExitStack() as clients:
        if port:
            for _ in range(2 * LIMIT):
                clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            eventually(lambda: app(lambda cu: cu.is_full))
        else:
            app(fill_table)
        assert [status(app)["state"] for _ in range(3)] == ["suspended"] * 3
        come_back(app, how, buffers)
        assert app(Cuda.digest, buffers) == expected


def test_the_spare_descriptors_go_with_the_resume_and_never_close_the_programs(app):
    # The driver has other descriptors open after a restore than before.
    cycle(app)
    await_rest(app)
    before = len(os.listdir(f"/proc/{app.pid}/fd"))
    gpuckpt("suspend", app.pid)
    reused = app(reuse_spare_numbers)
    gpuckpt("resume", app.pid)
    assert len(reused) >= 12
    app(lambda cu: [os.close(number) for number in reused])
    eventually(lambda: len(os.listdir(f"/proc/{app.pid}/fd")) == before)


def test_a_process_that_could_not_hold_enough_descriptors_stays(app):
    app(limit_descriptors)
    app(fill_table)
    app(lambda cu: [os.close(cu.opened.pop()) for _ in range(8)])
    assert "raise its `ulimit -n`" in refusal(app)


def test_a_resume_is_refused_once_the_program_has_taken_the_spare_descriptors(app):
    buffers = fill(app)
    app(limit_descriptors)
    gpuckpt("suspend", app.pid)
    app(fill_table)
    app(lambda cu: cu.opened.extend(reuse_spare_numbers(cu, leave=5)))
    assert "free descriptors" in complaint("resume", app.pid)
    app(lambda cu: [os.close(number) for number in cu.opened])
    assert gpuckpt("resume", app.pid)["state"] == "running" and intact(app, buffers)


def test_no_descriptor_leaks_once_the_main_thread_has_ended(app):
    def end_main_thread(cu):
        threading.Thread(target=signal.pause).start()
        ctypes.CDLL(None).syscall(SYS_EXIT, 0)

    def descriptors():
        return max(len(os.listdir(task / "fd")) for task in Path(f"/proc/{app.pid}/task").iterdir())

    await_rest(app)
    before = descriptors()
    app.send(end_main_thread)
    eventually(lambda: not os.listdir(f"/proc/{app.pid}/fd"))
    for _ in range(3):
        cycle(app, "--keep-context")
    await_rest(app)
    assert descriptors() == before


def call_exec(program, code="import time; time.sleep(99)"):
    program.send(lambda cu: os.execv(sys.executable, [sys.executable, "-c", code]))
    eventually(lambda: code in open(f"/proc/{program.pid}/cmdline").read())  # noqa: SIM115


@pytest.mark.parametrize("fate", ["exec", "stop", "kill", "image lost"])
def test_a_process_wakes_without_one_that_cannot_come_along(start, tmp_path, fate):
    app, other = start(), start()
    buffers, _ = fill(app), fill(other)
    gpuckpt("suspend", app.pid, other.pid, "--wake", "--to", tmp_path)
    if fate == "exec":
        call_exec(other)
    elif fate == "image lost":
        os.unlink(*status(other)["image_files"])
    else:
        other.process.send_signal({"stop": signal.SIGSTOP, "kill": signal.SIGKILL}[fate])
    assert intact(app, buffers)


def test_a_new_program_under_an_old_pid_is_not_woken(start):
    app, other = start(), start()
    buffers = fill(app)
    assert gpuckpt("suspend", app.pid, other.pid, "--wake")[0]["party"] == [app.pid, other.pid]
    call_exec(other, START_CUDA_AGAIN)
    eventually(lambda: other.pid in [it["pid"] for it in gpuckpt("list")])
    gpuckpt("suspend", other.pid, "--wake")
    assert intact(app, buffers) and status(other)["state"] == "suspended"


def test_a_borrower_that_has_called_exec_no_longer_keeps_the_owner_on_the_gpu(start):
    owner, borrower = start(), start()
    buffer, _ = share(owner, borrower)
    assert f"with process {borrower.pid}" in complaint("suspend", owner.pid)
    call_exec(borrower)
    cycle(owner)
    assert intact(owner, [buffer])


@pytest.mark.sim
@pytest.mark.parametrize("when", ["running", "suspended"])
def test_a_process_that_loses_its_path_still_wakes(app, when):
    buffers = fill(app)
    if when == "running":
        app(lambda cu: os.environ.clear())
    gpuckpt("suspend", app.pid, "--wake")
    app(lambda cu: os.environ.update(PATH="/nowhere"))
    assert intact(app, buffers)


@pytest.mark.sim
def test_a_process_whose_nvidia_smi_is_gone_no_longer_leaves_to_wake(start, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    shutil.copy(SIMULATED_DRIVER / "nvidia-smi", tools)
    app = start(PATH=f"{tools}:/usr/bin:/bin")
    gpuckpt("suspend", app.pid, "--wake")
    app(Cuda.stream)
    await_state(app, "running")
    (tools / "nvidia-smi").unlink()
    assert "finds no nvidia-smi" in refusal(app, "--wake")

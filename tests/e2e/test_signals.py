"""Who gets the suspend and resume signals, beside libraries and applications with handlers."""

import ctypes
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import await_state, eventually, fill, intact, status
from tools.devkit import product
from tools.devkit.cuda import Cuda
from tools.devkit.product import gpuckpt

SIGNALS = {"GPUCKPT_SUSPEND_SIGNAL": "USR1", "GPUCKPT_RESUME_SIGNAL": "USR2"}
SETTINGS = "set GPUCKPT_SUSPEND_SIGNAL and GPUCKPT_RESUME_SIGNAL"
CHILD = "from tools.devkit.cuda import Cuda; Cuda().start(); print(flush=True); input()"


def load(cu, path, function):
    cu.handlers = ctypes.CDLL(path)
    cu.handlers[function]()


def calls(cu):
    return ctypes.c_int.in_dll(cu.handlers, "calls").value


def cycle_by_signals(app, pid=None):
    for number, state in ((signal.SIGUSR1, "suspended"), (signal.SIGUSR2, "running")):
        os.kill(pid or app.pid, number)
        await_state(app, state)


@pytest.mark.parametrize("before_cuda", [True, False])
@pytest.mark.parametrize("linked", [True, False], ids=["linked", "dlopen"])
def test_llvms_handlers_do_not_take_the_triggers(start, build, before_cuda, linked):
    library = build("handlers", shared=True)
    preload = {"LD_PRELOAD": f"{library}:{product.SHIM}"} if linked else {}
    app = start(cuda=not before_cuda, **preload)
    app(load, library, "as_llvm")
    app(Cuda.start)
    buffers = fill(app)
    cycle_by_signals(app)
    assert intact(app, buffers) and (app(calls), app.stderr()) == (0, "")
    app.process.send_signal(signal.SIGHUP)
    eventually(lambda: app(calls) == 1)


@pytest.mark.parametrize("function", ["by_sigaction", "by_signal"])
def test_a_plugins_handler_gets_only_the_signals_from_within(app, build, function):
    app(load, build("handlers", shared=True), function)
    app(lambda cu: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1))
    assert (app(calls), status(app)["state"], app.stderr()) == (1, "running", "")
    cycle_by_signals(app)
    (line,) = app.stderr().splitlines()
    assert app(calls) == 1 and "SIGUSR1 goes to gpuckpt, and not to handlers" in line


def test_a_plugins_handler_may_install_itself_again(app, build):
    app(load, build("handlers", shared=True), "rearm_under_malloc")
    assert (app(calls), status(app)["state"]) == (100, "running")


def test_a_plugins_signal_still_interrupts_a_system_call(app, build):
    def interrupt_a_read(cu):
        libc, results = ctypes.CDLL(None), []
        read = functools.partial(libc.read, os.pipe()[0], ctypes.create_string_buffer(1), 1)
        (thread := threading.Thread(target=lambda: results.append(read()), daemon=True)).start()
        for _ in range(200):
            if results:
                break
            signal.pthread_kill(thread.ident, signal.SIGUSR1)
            thread.join(0.02)
        return results

    app(load, build("handlers", shared=True), "install_and_save")
    assert app(interrupt_a_read) == [-1]


def test_a_plugin_that_puts_the_old_handler_back_gets_no_more_signals(app, build):
    for function in ("install_and_save", "put_back"):
        app(load, build("handlers", shared=True), function)
    app(lambda cu: os.kill(os.getpid(), signal.SIGUSR1))
    await_state(app, "suspended")
    assert app(calls) == 0


@pytest.mark.parametrize("kind", ["linked", "runtime"])
def test_a_library_that_is_the_application_keeps_its_signals(start, build, tmp_path, kind):
    library = shutil.copy(build("handlers", shared=True), tmp_path / "libjvm.so")
    app = start(**{"LD_PRELOAD": f"{library}:{product.SHIM}"} if kind == "linked" else {})
    app(load, str(library), "by_sigaction")
    app.process.send_signal(signal.SIGUSR1)
    eventually(lambda: app(calls) == 1)
    (line,) = app.stderr().splitlines()
    assert status(app)["state"] == "running" and SETTINGS in line


@pytest.mark.parametrize("before_cuda", [True, False])
def test_the_suspend_signal_is_ignored_while_the_application_has_the_other(start, before_cuda):
    app = start(cuda=not before_cuda)
    app(lambda cu: signal.signal(signal.SIGUSR2, lambda *_: None) and None)
    app(Cuda.start)
    app.process.send_signal(signal.SIGUSR1)
    eventually(lambda: "the program uses SIGUSR2" in (status(app)["last_error"] or ""))
    (line,) = app.stderr().splitlines()
    assert status(app)["state"] == "running" and "uses SIGUSR2 itself" in line and SETTINGS in line


def test_with_the_resume_signal_off_the_suspend_signal_still_works(start):
    app = start(GPUCKPT_RESUME_SIGNAL="off")
    app(lambda cu: signal.signal(signal.SIGUSR2, lambda *_: None) and None)
    app.process.send_signal(signal.SIGUSR1)
    await_state(app, "suspended")
    assert app.stderr() == ""


def logged(log, *words):
    """A command whose stderr goes to `log`."""
    return "sh", "-c", 'exec "$@" 2>"$0"', log, *words


def test_a_jvm_keeps_its_signal_and_is_told_once(spawn, tmp_path):
    if not shutil.which("javac"):
        pytest.skip("this needs a JDK")
    source, log = Path(__file__).parents[1] / "programs/Waits.java", tmp_path / "log"
    jvm = spawn(*logged(log, product.COMMAND, "run", "--", "java", source), preload=False)
    for number in "12":
        print(file=jvm.stdin, flush=True)
        assert jvm.stdout.readline() == f"{number}\n"
        jvm.send_signal(signal.SIGUSR1)
        time.sleep(0.1)
    (line,) = log.read_text().splitlines()
    assert "uses SIGUSR2 itself" in line and SETTINGS in line


def test_gunicorn_keeps_its_signal_and_is_told_once(spawn, tmp_path):
    pytest.importorskip("gunicorn")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    log, access = tmp_path / "log", tmp_path / "access"
    words = "-m", "gunicorn", "-b", address, "--access-logfile", access, "--no-control-socket"
    command = product.COMMAND, "run", "--", sys.executable, *words
    server = spawn(*logged(log, *command, "wsgiref.simple_server:demo_app"), preload=False)
    eventually(lambda: log.exists() and "Booting worker" in log.read_text())
    assert urllib.request.urlopen(f"http://{address}").status == 200
    access.unlink()
    server.send_signal(signal.SIGUSR1)
    eventually(access.exists)
    assert log.read_text().count(SETTINGS) == 1


def test_under_a_bare_preload_a_signal_to_the_top_process_reaches_its_descendants(start):
    def fork_out(cu):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        cu.shell = subprocess.Popen(
            ["sh", "-c", '"$@"; :', "-", sys.executable, "-c", CHILD], **pipes
        )
        cu.shell.stdout.readline()
        return cu.shell.pid

    top = start(cuda=False, **SIGNALS)
    shell = top(fork_out)
    worker = SimpleNamespace(pid=product.descendants(shell)[1])
    cycle_by_signals(worker, top.pid)
    assert os.listdir(f"/proc/{shell}/task") == [str(shell)], "only the top one has a thread"


def test_a_job_of_a_preloaded_shell_is_a_top_process_too(start):
    def start_job(cu):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
        code = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
        cu.job = subprocess.Popen([sys.executable, "-c", code, CHILD], **pipes)
        cu.job.stdout.readline()
        return cu.job.pid

    job = start(cuda=False, **SIGNALS)(start_job)
    cycle_by_signals(SimpleNamespace(pid=product.descendants(job)[1]), job)
    assert gpuckpt("status", "--tree", job)[0]["cycles"] == 1

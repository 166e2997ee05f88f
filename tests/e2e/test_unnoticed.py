"""A program finds no thread, child or signal handler of ours in its way."""

import faulthandler
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import NOBODY, await_state, eventually, status
from tools.devkit import product
from tools.devkit.cuda import Cuda
from tools.devkit.product import COMMAND, gpuckpt

RUN = [COMMAND, "run", "--"]
WORKER = "from tools.devkit.cuda import Cuda; Cuda().start(); print(flush=True); input()"


@pytest.mark.root
@pytest.mark.parametrize(
    "words",
    [
        ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"],
        ["unshare", "--user"],
        ["unshare", "--map-root-user", "--pid", "--fork", "--mount"],
        ["nsenter", "--mount=/proc/self/ns/mnt"],
    ],
    ids=lambda words: " ".join(words[:2]),
)
def test_a_program_under_run_can_change_its_user_and_its_namespaces(words):
    assert product.run("run", "--", *words, "true").returncode == 0


def test_the_top_process_has_no_thread_of_ours_and_passes_signals_on_with_a_full_table(start):
    def start_worker(cu):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        cu.worker = subprocess.Popen([sys.executable, "-c", WORKER], **pipes)
        cu.worker.stdout.readline()
        return cu.worker.pid

    top = start(preload=False, cuda=False, launcher=RUN, GPUCKPT_KEEP_CONTEXT=1)
    worker = SimpleNamespace(pid=top(start_worker))
    subprocess.run(["prlimit", f"--pid={top.pid}", "--nofile=8"], check=True)
    top.process.send_signal(signal.SIGUSR1)
    await_state(worker, "suspended")
    assert status(worker)["context_kept"]
    top.process.send_signal(signal.SIGUSR2)
    await_state(worker, "running")
    eventually(lambda: product.descendants(top.pid) == [top.pid, worker.pid])
    assert os.listdir(f"/proc/{top.pid}/task") == [str(top.pid)]


@pytest.mark.root
@pytest.mark.parametrize("namespaces", [["--user"], ["--pid", "--fork", "--mount-proc"]])
def test_the_top_process_reaches_a_worker_in_other_namespaces(spawn, namespaces):
    words = "sh", "-c", '"$@"; :', "-", "unshare", *namespaces, sys.executable, "-c", WORKER
    top = spawn(*RUN, *words, preload=False)
    top.stdout.readline()
    worker = SimpleNamespace(pid=product.descendants(top.pid)[-1])
    for number, state in ((signal.SIGUSR1, "suspended"), (signal.SIGUSR2, "running")):
        top.send_signal(number)
        await_state(worker, state)


@pytest.mark.root
def test_the_top_process_reaches_workers_of_several_users(start):
    def start_workers(cu):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        codes = (
            WORKER.replace("Cuda().", f"import os; os.setuid({it}); Cuda().") for it in (NOBODY, 0)
        )
        cu.workers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for code in codes]
        return [it.stdout.readline() and SimpleNamespace(pid=it.pid) for it in cu.workers]

    top = start(preload=False, cuda=False, launcher=RUN, GPUCKPT_KEEP_CONTEXT=1)
    workers = top(start_workers)
    top.process.send_signal(signal.SIGUSR1)
    for worker in workers:
        await_state(worker, "suspended")


@pytest.mark.sim
def test_the_program_neither_waits_for_our_nvidia_smi_nor_hears_of_its_end(start, tmp_path):
    def wait_for_any_child(cu):
        try:
            return os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return None

    def count_ends(cu):
        cu.ends = []
        signal.signal(signal.SIGCHLD, lambda *_: cu.ends.append(1))

    os.mkfifo(pipe := tmp_path / "pipe")
    real = product.SIMULATED_DRIVER / "nvidia-smi"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nread go <{pipe}\nexec {real}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    app = start(PATH=f"{tmp_path}:{os.environ['PATH']}")
    app(count_ends)
    gpuckpt("suspend", app.pid)
    app.process.send_signal(signal.SIGUSR2)
    with pipe.open("w"):
        assert app(wait_for_any_child) is None
    await_state(app, "running")
    assert (app(wait_for_any_child), app(lambda cu: cu.ends)) == (None, [])


@pytest.mark.parametrize("between", [signal.SIG_DFL, print], ids=["at once", "after its own"])
def test_python_can_put_back_the_handler_that_it_has_found(start, between):
    def save_and_restore(cu):
        found = signal.getsignal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, between)
        signal.signal(signal.SIGUSR1, found)
        return found

    app = start(preload=False, cuda=False, launcher=RUN)
    app(Cuda.start)
    assert app(save_and_restore) == signal.SIG_DFL
    app.process.send_signal(signal.SIGUSR1)
    await_state(app, "suspended")


def test_a_handler_that_chains_to_the_one_before_reaches_the_trigger(app):
    app(lambda cu: faulthandler.register(signal.SIGUSR1, chain=True))
    app.process.send_signal(signal.SIGUSR1)
    eventually(lambda: "most recent call first" in app.stderr())
    await_state(app, "suspended")

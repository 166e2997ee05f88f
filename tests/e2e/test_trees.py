"""Finding the processes of a server, and reaching into a container."""

import mmap
import os
import signal
import subprocess
import sys

import pytest

from tests.support import cycle, eventually, fill, intact
from tools.devkit import product
from tools.devkit.product import COMMAND, gpuckpt

SERVER = """
import os, subprocess, sys
from tools.devkit.cuda import Cuda, MiB

def work():
    cu = Cuda()
    cu.start()
    buffers = cu.filled(4 * MiB)
    os.write(1, b"%d\\n" % os.getpid())
    os.read(0, 1)
    os.write(1, b"%d\\n" % cu.wrong_words(buffers))

if sys.argv[1] == "worker":
    work()
elif os.fork() == 0:
    work()
else:
    subprocess.Popen(["sleep", "100"], env={}, stdout=subprocess.DEVNULL)
    subprocess.run(["sh", "-c", '"$@"; true', "-", sys.executable, sys.argv[0], "worker"])
"""


@pytest.fixture
def server(spawn, tmp_path):
    """Five processes: a launcher, a forked worker, a helper, a shell and the shell's worker."""
    (script := tmp_path / "server.py").write_text(SERVER)
    launcher = spawn(COMMAND, "run", sys.executable, script, "launcher", preload=False)
    launcher.workers = sorted(int(launcher.stdout.readline()) for _ in range(2))
    yield launcher
    launcher.stdin.close()
    assert launcher.stdout.read().split() == ["0", "0"]


def states(server, command="status"):
    statuses = gpuckpt(command, "--tree", server.pid)
    assert [status["pid"] for status in statuses] == server.workers
    return {status["state"] for status in statuses}


def test_one_command_handles_a_server_of_five_processes(server):
    seen = [states(server, command) for command in ("status", "suspend", "status", "resume")]
    assert seen == [{"running"}, {"suspended"}, {"suspended"}, {"running"}]
    listed = gpuckpt("status", server.pid, "{},{}".format(*server.workers), server.workers[0])
    assert [status["pid"] for status in listed] == server.workers


def test_one_signal_to_the_launcher_does(server):
    for how, state in ((signal.SIGUSR1, "suspended"), (signal.SIGUSR2, "running")):
        server.send_signal(how)
        eventually(lambda state=state: states(server) == {state})
    os.kill(server.workers[0], signal.SIGUSR1)
    eventually(lambda: states(server) == {"suspended", "running"})
    assert states(server, "resume") == {"running"}


def test_a_tree_without_cuda_and_a_wrong_pid_in_a_list_are_errors(app, start):
    assert "has not started CUDA" in product.run("suspend", "--tree", start(cuda=False).pid).stderr
    assert "no such process" in product.run("suspend", app.pid, 2**22 + 1).stderr


def test_a_member_that_uses_the_gpu_without_the_library_is_not_left_behind(app, start, tmp_path):
    def map_the_device(cu):
        with device.open("rb") as file:
            cu.device = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    (device := tmp_path / "dev/nvidia-uvm").parent.mkdir()
    device.write_text("stands for the device on the simulated driver")
    plain = start(preload=False)
    plain(map_the_device)
    refused = product.run("suspend", app.pid, plain.pid).stderr
    assert f"process {plain.pid}: it was started without libgpuckpt.so" in refused


def in_container(start, *namespaces):
    """A program in new namespaces, under the pid that the host knows it by."""
    launcher = ["unshare", "--pid", "--kill-child", "--mount-proc", *namespaces]
    if subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    app = start(launcher=launcher)
    app.pid = int(subprocess.check_output(["pgrep", "-P", str(app.pid)]))
    assert app(lambda cu: os.getpid()) == 1
    return app


def test_a_process_in_its_own_pid_namespace_is_controlled_from_the_host(start):
    app = in_container(start)
    buffers = fill(app)
    cycle(app)
    assert [status["pid"] for status in gpuckpt("suspend", "--tree", app.process.pid)] == [app.pid]
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_a_process_in_its_own_network_namespace_gets_the_reason(start):
    refused = product.run("suspend", in_container(start, "--net").pid, timeout=10)
    assert refused.returncode == 1 and "nsenter" in refused.stderr

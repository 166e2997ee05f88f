"""The gpuckpt command and the control socket, as users and scripts meet them."""

import os
import pty
import shutil
import signal
import socket
import subprocess

import pytest

from tests.support import (
    TRACKED,
    complaint,
    cycle,
    exchange,
    fill,
    intact,
    sim,
    socket_name,
    status,
)
from tools.devkit import product
from tools.devkit.product import COMMAND, SHIM, gpuckpt


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    if product.run("run", "true").stderr == "" and shutil.which("nvidia-smi"):
        pytest.skip("this machine has a driver")


@pytest.mark.parametrize("command", ["suspend", "resume", "status", "inspect"])
def test_each_wrong_target_gets_one_line_that_says_what_to_do(start, command):
    plain, early = start(preload=False), start(cuda=False)
    assert "no such process; `gpuckpt list`" in complaint(command, 2**22 + 1)
    assert "restart it with `gpuckpt run" in complaint(command, plain.pid)
    assert "has not started CUDA; try again" in complaint(command, early.pid)


def test_a_wrapper_is_pointed_to_its_descendant(start):
    wrapper = start(launcher=["sh", "-c", '"$@"; true', "-"])
    below = wrapper(lambda cu: os.getpid())
    assert f"descendant {below} does; name that, or add --tree" in complaint("suspend", wrapper.pid)


def test_a_pid_and_a_snapshot_in_each_others_place_name_the_right_command(tmp_path):
    (tmp_path / "snapshot.json").touch()
    assert "`gpuckpt restore` starts" in product.run("resume", tmp_path).stderr
    assert "`gpuckpt resume` brings" in product.run("restore", 4242).stderr


def test_what_follows_wait_is_a_time_unless_it_is_a_process(start):
    first, second = start(), start()
    for time in ("30s", 1):
        assert gpuckpt("resume", first.pid, "--wait", time)["pid"] == first.pid
    assert gpuckpt("resume", "--wait", first.pid)["pid"] == first.pid
    assert len(gpuckpt("resume", first.pid, "--wait", second.pid)) == 2
    assert product.run("run", "echo", "--wait", "30s").stdout == "--wait 30s\n"


def test_a_missing_driver_gets_one_line_that_says_what_to_do(no_driver, spawn, build):
    line = "the NVIDIA driver (libcuda.so.1) was not found; install it"
    started = product.run("run", "echo", "hello")
    assert (started.returncode, started.stdout) == (0, "hello\n")
    assert line in started.stderr and started.stderr.count("\n") == 1

    shell = spawn("sh", "-c", "echo; read line")
    shell.stdout.readline()
    assert line in complaint("suspend", shell.pid)

    env = product.environment(True)
    called = subprocess.run([build("weak")], env=env, capture_output=True, text=True)
    assert called.stdout == "100 100\n" and called.stderr.count(line) == 1


@pytest.mark.sim
def test_a_driver_without_the_checkpoint_api_names_the_way_out(start, tmp_path):
    library = (product.SIMULATED_DRIVER / "libcuda.so.1").read_bytes()
    (tmp_path / "libcuda.so.1").write_bytes(library.replace(b"\0cuCheckpoint", b"\0xxCheckpoint"))
    app = start(LD_LIBRARY_PATH=tmp_path)
    buffers = fill(app)
    assert "older than 570" in (line := complaint("suspend", app.pid))
    assert "--keep-context" in line
    cycle(app, "--keep-context")
    assert intact(app, buffers)


@pytest.mark.parametrize(
    "words", ["", "suspend", "status abc", "resume 0", "suspend 1 --timeout x", "run"]
)
def test_wrong_usage_exits_with_2(words):
    assert product.run(*words.split()).returncode == 2


def test_a_pid_may_be_untidy_or_a_threads(app):
    thread = max(map(int, os.listdir(f"/proc/{app.pid}/task")))
    assert [gpuckpt("status", pid)["pid"] for pid in (f" {app.pid}\r", thread)] == [app.pid] * 2


def test_a_stopped_process_is_reported_and_not_suspended_later(app):
    app.process.send_signal(signal.SIGSTOP)
    os.waitpid(app.pid, os.WUNTRACED)
    assert "kill -CONT" in complaint("suspend", app.pid)
    app.process.send_signal(signal.SIGCONT)
    assert intact(app, fill(app))
    assert status(app)["last_suspend"] is None


def test_list_shows_the_processes_that_use_cuda_and_keeps_their_text_harmless(start):
    app, early = start(launcher=["bash", "-c", 'exec "$@" "\x1b[2J\n"', "-"]), start(cuda=False)
    fill(app)
    listed = {entry["pid"]: entry for entry in gpuckpt("list")}
    assert early.pid not in listed
    assert (listed[app.pid]["state"], listed[app.pid]["tracked_bytes"]) == ("running", TRACKED)
    (row,) = (row for row in product.run("list").stdout.splitlines() if f" {app.pid} " in row)
    assert "30.00 MiB" in row and row.endswith(r"\u{1b}[2J\n")


def test_run_keeps_arguments_other_preloads_and_the_exit_code():
    script = 'echo "$LD_PRELOAD|$GPUCKPT_RESUME_SIGNAL|$1|$2"; exit 7'
    env = product.environment(False, LD_PRELOAD="libm.so.6", GPUCKPT_RESUME_SIGNAL="hup")
    done = product.run("run", "sh", "-c", script, "-", "$(a b)", "--json", env=env)
    assert (done.returncode, done.stdout) == (7, f"libm.so.6:{SHIM}|hup|$(a b)|--json\n")
    assert 'cannot run "no-such-program"' in complaint("run", "no-such-program")


def test_run_finds_a_library_in_a_folder_with_spaces(start, tmp_path):
    (folder := tmp_path / "my tools").mkdir()
    app = start(preload=False, launcher=[COMMAND, "run"], GPUCKPT_LIB=shutil.copy(SHIM, folder))
    assert status(app)["state"] == "running"


@pytest.mark.sim
def test_a_terminal_gets_a_progress_bar(app):
    fill(app)
    app(sim, "Pause", "cuMemUnmap", True)
    screen, terminal = pty.openpty()
    env = product.environment(False, TERM="xterm")
    with subprocess.Popen([COMMAND, "suspend", str(app.pid)], stderr=terminal, env=env) as command:
        shown = b""
        while b"30.00 MiB/30.00 MiB" not in shown:
            shown += os.read(screen, 4096)
        app(sim, "Pause", "cuMemUnmap", False)
    assert command.returncode == 0


def test_the_documented_messages_work_beside_a_stalled_client(app):
    name = socket_name(app.pid)
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(name)
        stalled.send(b'{"version"')
        reply = exchange(name, b'{"version": 1, ', b'"command": "suspend"}\r\n')
        assert (reply["version"], reply["status"]["state"]) == (1, "suspended")
        assert "version 1, not 9" in exchange(name, b'{"version": 9}\n')["error"]["message"]
        assert "at most 4096 bytes" in exchange(name, b"x" * 5000)["error"]["message"]


@pytest.mark.root
def test_another_user_is_refused(app, start):
    def ask_as_nobody(cu, name):
        os.setresuid(65534, 65534, 65534)
        return exchange(name)

    reply = start(preload=False, cuda=False)(ask_as_nobody, socket_name(app.pid))
    assert "another user" in reply["error"]["message"]


def test_a_process_that_squats_on_the_name_is_not_believed(start):
    app = start(cuda=False)
    with socket.socket(socket.AF_UNIX) as squatter:
        squatter.bind(socket_name(app.pid))
        squatter.listen()
        assert "another process holds its name" in complaint("status", app.pid)


def test_the_demo_checks_its_memory_and_says_which_driver_it_uses(on_gpu, monkeypatch):
    if not on_gpu:
        monkeypatch.setenv("LD_LIBRARY_PATH", "")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shown = subprocess.check_output([product.COMMAND, "demo"], text=True)
    assert ("on the GPU" if on_gpu else "on the simulated driver") in shown
    assert "resumed" in shown and "every byte is right" in shown


@pytest.mark.sim
def test_the_demo_has_a_json_form_and_outlives_its_reader():
    assert list(gpuckpt("demo")) == ["simulated"]
    with subprocess.Popen([COMMAND, "demo"], stdout=subprocess.PIPE) as demo:
        demo.stdout.close()
    assert demo.returncode == 0

"""A server is saved with the real CRIU, and started again."""

import json
import os
import pty
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.servers import CRIU, Server, await_end, crius_turn
from tests.support import eventually, socket_name
from tools.devkit import product
from tools.devkit.cuda import MiB
from tools.devkit.product import descendants, gpuckpt

IO_URING = (
    "import ctypes, os; ctypes.CDLL(None).syscall(425, 1, bytes(120)); os.set_inheritable(3, True)"
)
REOPEN_STREAMS = """for fd in range(3):
    os.dup2(os.open(os.readlink(f"/proc/self/fd/{fd}"), os.O_RDWR | os.O_APPEND), fd)"""
SHELL = ["sh", "-c", '"$@"; exit', "shell"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a snapshot"


def after(code):
    """A launcher that runs some Python first."""
    return [sys.executable, "-c", f"import os, sys\n{code}\nos.execv(sys.argv[1], sys.argv[1:])"]


def snapshot_and_end(server, folder):
    tree = descendants(server.pid)
    gpuckpt("snapshot", server.pid, "--to", folder)
    await_end(tree)


def start_in_container(servers, *launcher):
    """The server is pid 2 there, under an init that ends with it."""
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    outer = servers.start(launcher=[*unshare, *SHELL, *launcher])
    return Server(descendants(outer.pid)[2], outer.log)


def snapshot_from_inside(server, folder):
    enter = ["nsenter", "--target", str(server.pid), "--pid", "--mount", "--root", "--wd"]
    command = [*enter, product.COMMAND, "snapshot", "2", "--to", folder]
    return subprocess.run(command, capture_output=True, text=True)


def crius_links():
    """Those that are there while no dump or restore is under way."""
    with crius_turn():
        return list(Path("/dev/shm").glob("link_remap.*"))


def test_a_server_is_restored_many_times_and_from_a_moved_folder(servers, folder, tmp_path, on_gpu):
    undisturbed, server = servers.start(128), servers.start(128)
    expected = [undisturbed.ask() for _ in range(3)]
    assert server.ask() == expected[0] != expected[1]
    snapshot_and_end(server, folder)
    sizes = {part.name: sum(f.stat().st_size for f in part.glob("*")) for part in folder.iterdir()}
    assert sizes["gpu"] > 128 * MiB and (on_gpu or sizes["criu"] < 128 * MiB)
    for place in ("moved", "moved again"):
        folder = folder.rename(tmp_path / place)
        copy = servers.restore(folder)
        assert [copy.ask(), copy.ask()] == expected[1:] and copy.pid == server.pid
        await_end(copy.kill())
    assert gpuckpt("image", "verify", folder)[0]["bytes"] == 132 * MiB


def test_copies_run_beside_the_original_that_has_their_pids(servers, folder):
    server = servers.start()
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    expected = [server.ask(), server.ask()]
    copies = [servers.restore(folder) for _ in range(2)]
    assert all(copy.report["new_pid_namespace"] for copy in copies)
    assert [copy.ask() for copy in copies] == expected[:1] * 2
    for command in (["suspend", "--to", folder / "later"], ["resume"]):
        gpuckpt(*command, "--tree", *(each.pid for each in (server, *copies)))
    assert len(list((folder / "later").iterdir())) == 3
    assert [copy.ask() for copy in copies] == expected[1:] * 2
    assert server.ask() not in expected


def test_a_suspended_server_is_saved_without_the_gpu_and_stays_suspended(servers, folder):
    server = servers.start()
    gpuckpt("suspend", "--tree", server.pid)
    saved = product.run("snapshot", server.pid, "--to", folder, "--leave-running")
    assert "needs that folder to resume" in saved.stdout
    assert [(now["state"], now["cycles"]) for now in gpuckpt("status", "--tree", server.pid)] == [
        ("suspended", 0)
    ]
    answer = servers.restore(folder).ask()
    gpuckpt("resume", "--tree", server.pid)
    assert server.ask() == answer


@pytest.mark.parametrize("are_pids_taken", [False, True])
def test_an_attached_restore_passes_signals_on_and_exits_as_the_server(
    servers, folder, are_pids_taken
):
    gpuckpt(
        "snapshot",
        (server := servers.start()).pid,
        "--to",
        folder,
        *["--leave-running"] * are_pids_taken,
    )
    are_pids_taken or server.process.wait()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [product.COMMAND, "restore", folder, "--attach", "--json"], **pipes
    ) as command:
        copy = servers.adopt(json.loads(command.stdout.readline())["pid"], None)
        command.send_signal(signal.SIGHUP)
        assert len(command.stderr.readline()) == 25
        command.terminate()
        assert command.wait(20) == 42
        assert not Path(f"/proc/{copy.pid}").exists()


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal", "shell's terminal"])
def test_output_that_led_out_of_the_tree_goes_to_the_new_log(servers, folder, kind):
    ends = {
        "pipe": os.pipe,
        "socket": lambda: [s.detach() for s in socket.socketpair()],
    }
    ours, theirs = ends.get(kind, pty.openpty)()
    command = [product.COMMAND, "run", "--", sys.executable, "-m", "tests.programs.server", "2"]
    streams = {
        "stdin": subprocess.DEVNULL if kind == "pipe" else theirs,
        "stdout": theirs,
        "stderr": theirs,
    }
    # Each has a new session, since CRIU may be unable to save the one that the tests run in.
    shells = {"terminal": [], "shell's terminal": ["sh", "-mc", '"$@" & wait', "shell"]}
    shell = shells.get(kind, SHELL)
    command = ["setsid", *["--ctty"] * ("terminal" in kind), *shell, *command]
    with subprocess.Popen(command, env=product.environment(False), **streams) as process:
        original = servers.adopt(process.pid, None)
        os.close(theirs)
        assert os.read(ours, 100).startswith(b"ready")
        root = descendants(process.pid)[bool(shell)]
        try:
            gpuckpt("snapshot", root, "--to", folder)
        finally:
            original.kill()
    os.close(ours)
    assert len(servers.restore(folder).ask()) == 24


def test_an_io_uring_is_named_first_and_its_remedy_works(servers, folder):
    server = servers.start(launcher=after(IO_URING))
    refused = product.run("snapshot", server.pid, "--to", folder)
    assert refused.returncode == 1 and not folder.exists()
    assert (
        f"process {server.pid} has an io_uring" in refused.stderr
        and "--no-io-uring" in refused.stderr
    )
    assert gpuckpt("status", "--tree", server.pid)[0]["cycles"] == 0

    denied = product.run("run", "--no-io-uring", "--", sys.executable, "-c", IO_URING)
    assert "Bad file descriptor" in denied.stderr
    snapshot_and_end(server := servers.start(options=["--no-io-uring"]), folder)
    assert len(servers.restore(folder).ask()) == 24


def test_a_session_from_another_pid_namespace_is_named_first(servers, folder):
    server = start_in_container(servers)
    refusals = {
        server.pid: product.run("snapshot", server.pid, "--to", folder),
        2: snapshot_from_inside(server, folder),
    }
    for pid, refused in refusals.items():
        assert refused.returncode == 1 and not folder.exists()
        assert f"session of process {pid} began" in refused.stderr and "`setsid`" in refused.stderr
    assert gpuckpt("status", "--tree", server.pid)[0]["cycles"] == 0


def test_a_snapshot_is_whole_when_the_container_ends_with_the_server(servers, folder):
    server = start_in_container(servers, "setsid", *after(REOPEN_STREAMS))
    saved = snapshot_from_inside(server, folder)
    assert saved.returncode in (0, -signal.SIGKILL), saved.stderr
    assert crius_links() == []
    assert servers.restore(folder).ask() == servers.start().ask()


def test_a_killed_criu_leaves_nothing_in_the_way_of_the_next_snapshot(servers, folder, tmp_path):
    scripts = {
        "criu": f'VICTIM=$$ exec {shlex.quote(CRIU)} "$@" --action-script "${{0%/*}}/killer"',
        "killer": '[ "$CRTOOLS_SCRIPT_ACTION" != post-dump ] || kill -9 "$VICTIM"',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o700)
    server, env = servers.start(), {**os.environ, "GPUCKPT_CRIU": str(tmp_path / "criu")}
    failed = product.run("snapshot", server.pid, "--to", folder, env=env)
    assert "SIGKILL" in failed.stderr and failed.stderr.endswith("The server runs on\n")
    assert crius_links() == []
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    assert servers.restore(folder).ask() == server.ask()


def test_a_restore_that_fails_early_leaves_nothing_in_the_way_of_the_next_snapshot(servers, folder):
    snapshot_and_end(servers.start(), folder)
    failed = product.run("restore", folder, env={**os.environ, "TMPDIR": "/none"})
    assert 'cannot make a folder in "/none"' in failed.stderr
    assert crius_links() == []


@pytest.mark.sim
def test_a_leftover_gpu_descriptor_is_named_first(servers, folder):
    hold = "os.set_inheritable(os.open(n := '/dev/nvidia-test', os.O_CREAT), 1); os.unlink(n)"
    server = servers.start(launcher=after(hold))
    refused = product.run("snapshot", server.pid, "--to", folder)
    assert f"process {server.pid} holds /dev/nvidia-test" in refused.stderr and not folder.exists()
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    refused = product.run("snapshot", server.pid, "--to", folder)
    assert f"process {server.pid} holds a GPU and is stopped" in refused.stderr
    server.process.send_signal(signal.SIGCONT)


def test_a_failed_dump_leaves_the_server_running_and_shows_crius_reason(servers, folder):
    outside = servers.enter_context(
        socket.create_server(name := f"\0{folder}"[:100], family=socket.AF_UNIX)
    )
    connect = f"import socket; (s := socket.socket(1)).connect({name!r}); s.set_inheritable(True)"
    server = servers.start(launcher=after(connect))
    servers.enter_context(outside.accept()[0])
    worker = gpuckpt("status", "--tree", server.pid)[0]["pid"]
    first, failed = server.ask(), product.run("snapshot", server.pid, "--to", folder)
    assert failed.returncode == 1 and failed.stderr.endswith("The server runs on\n")
    assert (
        "CRIU failed: Error (" in failed.stderr
        and "half of stream unix connection" in failed.stderr
    )
    assert list(folder.iterdir()) == [] and server.ask() != first
    assert socket_name(worker)[1:] + "\n" in Path("/proc/net/unix").read_text()


def test_a_snapshot_that_does_not_fit_is_refused_before_anything_starts(servers, folder):
    def refusal(change):
        manifest = json.loads(original)
        change(manifest)
        (folder / "snapshot.json").write_text(json.dumps(manifest))
        refused = product.run("restore", folder, env={**os.environ, "GPUCKPT_CRIU": "/none"})
        assert refused.returncode == 1
        return refused.stderr

    def of_another_type(manifest):
        manifest["machine"]["gpus"][0].update(name="Voodoo", uuid="GPU-1")
        manifest["used_gpus"] = ["GPU-1"]

    gpuckpt("snapshot", (server := servers.start()).pid, "--to", folder, "--leave-running")
    assert "is not empty" in product.run("snapshot", server.pid, "--to", folder).stderr
    original = (folder / "snapshot.json").read_text()
    assert "under driver 1.2, and this" in refusal(lambda m: m["machine"].update(driver="1.2"))
    assert "taken on GPU 0 (Voodoo" in refusal(of_another_type)
    assert "use a newer gpuckpt" in refusal(lambda m: m.update(version=2))
    assert "not the name of a file" in refusal(lambda m: m.update(images=["../x"]))
    assert "install CRIU 4" in refusal(lambda m: None)
    os.truncate(next(folder.glob("gpu/*")), 5000)
    assert "cut short" in refusal(lambda m: None)
    (folder / "snapshot.json").unlink()
    assert "not a finished snapshot" in product.run("restore", folder).stderr


def copies(folder):
    return [now for now in gpuckpt("list") if str(folder) in "".join(now["image_files"])]


def test_a_restore_that_fails_late_leaves_no_process(servers, folder, tmp_path):
    snapshot_and_end(servers.start(), folder)
    shutil.copytree(folder, damaged := tmp_path / "damaged")
    with next(damaged.glob("gpu/*")).open("r+b") as image:
        image.seek(MiB)
        image.write(bytes(8))
    failed = product.run("restore", damaged, "--log", tmp_path / "log")
    assert failed.returncode == 1 and "are damaged" in failed.stderr
    assert failed.stderr.endswith("Nothing was started, and the snapshot is unchanged\n")
    eventually(lambda: not copies(tmp_path))
    assert len(servers.restore(folder).ask()) == 24


@pytest.mark.sim
def test_a_snapshot_is_restored_on_another_gpu(servers, folder):
    snapshot_and_end(servers.start(), folder)
    copy = servers.restore(folder, "--device-map", "0=2")
    assert len(copy.ask()) == 24
    assert gpuckpt("suspend", "--tree", copy.pid)[0]["gpus"][0].startswith("GPU-a2")


def test_a_snapshot_in_shared_memory_is_restored_beside_the_original(servers):
    folder = Path(servers.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    gpuckpt("snapshot", (server := servers.start()).pid, "--to", folder, "--leave-running")
    assert servers.restore(folder).ask() == server.ask()


def test_a_connection_inside_the_tree_is_saved_and_one_to_outside_is_closed(servers, folder):
    listener = servers.enter_context(socket.create_server(("127.0.0.1", 0)))
    connect = f"import socket; s = socket.create_connection({listener.getsockname()})"
    connect += "; s.set_inheritable(True)"
    both = servers.start(launcher=after(connect), OVER_TCP=1)
    refused, answer = product.run("snapshot", both.pid, "--to", folder).stderr, both.ask()
    assert f"also connected to port {listener.getsockname()[1]}" in refused
    for name, options in {
        "inside": {"OVER_TCP": 1},
        "outside": {"launcher": after(connect)},
    }.items():
        snapshot_and_end(servers.start(**options), folder / name)
        assert servers.restore(folder / name).ask() == answer


@pytest.mark.sim
def test_an_interrupted_restore_leaves_no_process(fill_gpu, servers, folder):
    snapshot_and_end(servers.start(), folder)
    empty_gpu = fill_gpu()
    with subprocess.Popen([product.COMMAND, "restore", folder, "--wait"]) as command:
        eventually(lambda: copies(folder))
        command.terminate()
    eventually(lambda: not copies(folder))
    empty_gpu()
    assert len(servers.restore(folder).ask()) == 24


def test_a_snapshot_discards_only_when_asked(servers, tmp_path):
    server, filled = servers.start(DISCARDABLE=1), []
    for name, flags in (("whole", []), ("without", ["--discard"])):
        gpuckpt("snapshot", server.pid, "--to", tmp_path / name, "--leave-running", *flags)
        filled.append(gpuckpt("image", "info", tmp_path / name)[0]["filled_bytes"])
    assert filled[1] - filled[0] == 8 << 20
    assert servers.restore(tmp_path / "without").ask() == server.ask()


def test_a_criu_that_dies_after_it_has_ended_the_server_leaves_the_snapshot(
    servers, folder, tmp_path
):
    script = f'#!/bin/sh\n{shlex.quote(CRIU)} "$@" || exit\n[ "$1" != dump ] || kill -9 $$\n'
    (tmp_path / "criu").write_text(script)
    (tmp_path / "criu").chmod(0o700)
    server, env = servers.start(), {**os.environ, "GPUCKPT_CRIU": str(tmp_path / "criu")}
    tree = descendants(server.pid)
    failed = product.run("snapshot", server.pid, "--to", folder, env=env)
    assert failed.returncode == 3
    assert failed.stderr.endswith("The server has ended. The snapshot is whole\n")
    server.process.wait()
    await_end(tree)
    assert servers.restore(folder).ask() == servers.start().ask()


def test_a_snapshot_waits_for_another_ones_lock_aloud_and_with_the_server_running(servers, folder):
    server = servers.start()
    words = product.COMMAND, "snapshot", str(server.pid), "--to", folder
    with crius_turn(), subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as command:
        said = command.stderr.readline()
        command.terminate()
        assert command.wait() == -signal.SIGTERM
    assert 'waiting up to 120s for the lock on "/dev/shm", which ' in said
    assert server.ask() and not folder.exists()

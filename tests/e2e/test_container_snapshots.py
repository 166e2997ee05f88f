"""The daemon's snapshots for unprivileged containers, and each thing that it refuses them."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.containers import DOCKERS_CAPABILITIES, PORT, PYTHON, USER, output_of, server
from tests.servers import await_steps, criu_works, hold, undisturbed_losses
from tests.support import complaint, eventually, flip_a_bit
from tools.devkit import job, namespaces
from tools.devkit.product import descendants, gpuckpt
from tools.devkit.services import Daemon

pytestmark = pytest.mark.sim
RUN = ["gpuckpt", "run", "--repo=daemon", "--name=model"]
SERVE = [*RUN, f"--snapshot-when-ready=http://127.0.0.1:{PORT}/health", "--", *server()]
JOB = [PYTHON, "-m", "tools.devkit.job", "/data/losses", 20, 20, 40]
TRAIN = [*RUN, "--snapshot-every=1h", "--keep=1", "--", *JOB]
RIGHTS = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp:")
# Talks to the broker as `gpuckpt run` does. `ask` returns the answer, and any descriptor.
CLIENT = """
import json, os, socket, subprocess, sys
def ask(descriptors=(), **fields):
    socket.send_fds(daemon, [json.dumps({"version": 1, **fields}).encode() + b"\\n"], descriptors)
    line, received, *_ = socket.recv_fds(daemon, 1 << 16, 1)
    return json.loads(line), *received
daemon = socket.socket(socket.AF_UNIX)
daemon.connect("/run/gpuckpt/protected/daemon-0.sock")
assert "granted" in ask(call="snapshots")[0]
"""


@pytest.fixture
def broker(runtimes):
    if not criu_works():
        pytest.skip("this needs CRIU 4")
    flags = [f"--{name}={runtimes.folder / name}" for name in ("repo", "cache")]
    with Daemon("--no-keeper", *flags) as daemon:
        yield daemon


@pytest.fixture
def snapshots(runtimes):
    return lambda: gpuckpt("repo", "list", runtimes.folder / "repo")


def saved(runtimes, **options):
    """Has a first container take a snapshot, and removes it."""
    first = runtimes.runc(*SERVE, **options)
    first.await_line("the daemon has saved")
    assert first.ask() == "right"
    first.remove()


def rights(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    kinds = ("pid", "mnt", "net", "ipc", "uts", "user", "cgroup")
    return (
        [line for line in lines if line.startswith(RIGHTS)],
        [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in kinds],
        [Path(f"/proc/{pid}/{name}").read_text() for name in ("cgroup", "oom_score_adj")],
        os.stat(f"/proc/{pid}/root")[1:3],
    )


@pytest.mark.parametrize("user", [USER, 0])
def test_a_server_comes_back_in_a_new_container_with_that_containers_rights(
    runtimes, broker, snapshots, user
):
    def tighter(config):
        config["process"]["oomScoreAdj"] = 500
        config["process"]["rlimits"] = [{"type": "RLIMIT_CORE", "hard": 4096, "soft": 0}]

    options = {"user": user, "capabilities": DOCKERS_CAPABILITIES}
    saved(runtimes, **options)
    assert [it["name"] for it in snapshots()] == [f"user:{user}/model"]
    second = runtimes.runc(*SERVE, change=tighter, **options)
    second.await_line("restored snapshot")
    assert second.ask() == "right"
    (restored,) = eventually(lambda: gpuckpt("top")["workloads"])
    for thread in os.listdir(f"/proc/{restored['pid']}/task"):
        assert rights(thread) == rights(second.pid)
    limits = Path(f"/proc/{restored['pid']}/limits").read_text()
    assert limits.split("Max core file size")[1].split()[1] == "4096"
    parent = int(Path(f"/proc/{restored['pid']}/stat").read_text().split()[3])
    assert "CapPrm:\t0000000000000000" in rights(parent)[0]
    inside = Path(f"/proc/{parent}/status").read_text().split("NSpid:")[1].split()[1]
    assert "Permission denied" in second.exec("ls", f"/proc/{inside}/root/").stderr
    broker.kill()
    os.kill(second.pid, signal.SIGTERM)
    assert second.process.wait(30) == 128 + signal.SIGTERM


def test_a_job_goes_on_in_each_new_container_and_gives_the_undisturbed_losses(
    runtimes, broker, snapshots, tmp_path
):
    losses = runtimes.data / "losses"
    for step in (5, 11):
        hold(losses, step)
        container = runtimes.runc(*TRAIN)
        await_steps(losses, step)
        if step > 5:
            container.await_line("restored snapshot")
        os.kill(container.pid, signal.SIGTERM)
        assert container.process.wait(60) == 143, container.said()
        broker.kill()
        broker.start()
    hold(losses, 99)
    assert "finished" in output_of(runtimes.runc("sh", "-c", '"$@"; exit', "sh", *TRAIN))
    assert losses.read_text() == undisturbed_losses(tmp_path, host_mib=40)
    assert len(snapshots()) == 1


def test_a_tree_with_semaphores_and_inner_connections_comes_back_with_its_exit_code(
    runtimes, broker
):
    line = [*RUN, "--snapshot-every=1h", "--pid-file=/data/pid", "--", PYTHON, "/app/server.py", 8]
    first = runtimes.runc(*line, OVER_TCP=1)
    first.await_line("ready")
    os.kill(first.pid, signal.SIGTERM)
    assert first.process.wait(60) == 143, first.said()
    (runtimes.data / "pid").unlink()
    second = runtimes.runc(*line, OVER_TCP=1)
    root = eventually(
        lambda: (runtimes.data / "pid").exists() and (runtimes.data / "pid").read_text()
    )
    os.kill(second.pid, signal.SIGHUP)
    eventually(lambda: len(second.said().splitlines()) == 2)
    assert len(second.said().splitlines()[1]) == 24
    second.exec("sh", "-c", f"kill {root}")
    assert second.process.wait(30) == 42


def test_a_log_that_the_runtime_has_opened_is_new_in_each_copy(
    runtimes, broker, servers, tmp_path, monkeypatch
):
    """runc gives a container pipes, unless it is detached."""
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    options = {"launcher": namespaces.LAUNCHER, "options": [*RUN[2:], "--snapshot-every=1h"]}
    first = servers.start_job(losses := tmp_path / "losses", 3, **options)
    os.kill(descendants(first.pid)[1], signal.SIGTERM)
    assert first.process.wait(60) == 143, first.lines()
    hold(losses, 99)
    second = servers.launch(job.command(losses, 20), **options)
    assert second.process.wait(60) == 0 and "restored" in second.lines()[0], second.lines()
    assert second.lines()[1:] == ["finished"] and not [*empty.iterdir()]


def test_a_damaged_cache_is_repaired(runtimes, broker):
    saved(runtimes)
    for _ in range(2):
        (container := runtimes.runc(*SERVE)).await_line("restored snapshot")
        assert container.ask() == "right"
        container.remove()
        flip_a_bit(max(runtimes.folder.glob("cache/**/pages-*.img"), key=os.path.getsize))
    assert "has been repaired" in container.said()


def with_a_group(config):
    config["process"]["user"]["additionalGids"] = [44]


@pytest.mark.parametrize(
    "old, new, excess",
    [
        ({"user": 0}, {}, "another user"),
        ({"change": with_a_group}, {}, "other groups"),
        ({"capabilities": ["NET_RAW"]}, {}, "other capabilities"),
    ],
)
def test_a_snapshot_with_more_rights_than_the_container_is_neither_restored_nor_shown(
    runtimes, broker, snapshots, old, new, excess
):
    saved(runtimes, devices=["scope-a"], **old)
    second = runtimes.runc(*SERVE, devices=["scope-a"], **new)
    second.await_line(f"the server has {excess}")
    assert "starting the command" in second.said()
    asks = f"""
ask(ask="name", name="model"), ask(ask="history", is_strict=True)
print(len(ask(ask="open", id={snapshots()[0]["id"]!r})))
print(ask(ask="fetch", repair=False), ask([1], ask="restore"))
"""
    said = output_of(runtimes.runc(PYTHON, "-c", CLIENT + asks, devices=["scope-a"], **new))
    assert said.startswith("1\n") and said.count("'failed'") == 2


def test_a_server_keeps_its_own_seccomp_filter_and_has_each_new_containers(runtimes, broker):
    script = """
import ctypes, os, threading, time
from tools.devkit.cuda import Cuda
def report():
    libc = ctypes.CDLL(None)
    while not time.sleep(0.05):
        results = libc.getsid(0), libc.getpriority(0, 0), libc.syscall(425, 1, bytes(120))
        os.write(1, f"getsid, getpriority, io_uring: {[it >= 0 for it in results]}\\n".encode())
Cuda().start()
threading.Thread(target=report).start()
"""
    line = [*RUN, "--snapshot-every=1h", "--", PYTHON, "-c", script]
    for turn, denied in enumerate(["getsid", "getpriority", "getsid"]):
        container = runtimes.runc(*line, denied=[denied])
        container.await_line("restored snapshot" if turn else "starting the command")
        container.await_line(str([denied != "getsid", denied != "getpriority", False]))
        os.kill(container.pid, signal.SIGTERM)
        assert container.process.wait(60) == 143, container.said()


def test_a_name_counts_only_in_the_containers_scope(runtimes, broker, snapshots):
    saved(runtimes, devices=["scope-a"])
    (snapshot,) = snapshots()
    assert snapshot["name"] == "scope:a/model"
    for device in ("scope-b", "library"):
        for name in ("model", "scope:a/model", "../scope:a/model"):
            asks = f"""
ask(ask="name", name={name!r})
print(ask(ask="history", is_strict=True)[0]["history"], ask(ask="open", id={snapshot["id"]!r}))
"""
            said = output_of(runtimes.runc(PYTHON, "-c", CLIENT + asks, devices=[device]))
            assert said.startswith("[] ") and "has no snapshot" in said
    doctor = json.loads(
        runtimes.runc("sleep", 60, devices=["scope-b"]).exec("gpuckpt", "doctor", "--json").stdout
    )
    assert any(it["found"].endswith("in the scope scope:b") for it in doctor["findings"])


def test_a_repository_that_the_container_can_write_is_never_used(runtimes, broker):
    saved(runtimes)
    shutil.copytree(runtimes.folder / "repo", runtimes.data / "repo")
    line = [word.replace("=daemon", "=/data/repo") for word in SERVE]
    runtimes.runc(*line).await_line(
        "starting the command; the daemon uses no repository but its own"
    )
    words = ["restore", f"--repo={runtimes.folder}/repo", f"--name=user:{USER}/model"]
    assert "it is a container's" in complaint(*words, f"--cache={runtimes.folder}/cache")


def test_a_containers_root_can_change_neither_a_lent_snapshot_nor_crius_images(
    runtimes, broker, snapshots
):
    options = {"user": 0, "capabilities": DOCKERS_CAPABILITIES}
    saved(runtimes, **options)
    asks = f"""
ask(ask="name", name="model"), ask(ask="history", is_strict=True)
_, lent = ask(ask="open", id={snapshots()[0]["id"]!r})
os.fchdir(lent)
assert os.listdir("../..") == os.listdir(".")
assert os.system("echo >criu/files.img") and os.system("chmod 666 snapshot.json")
manifest = open("snapshot.json").read()

nowhere = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
child = subprocess.Popen(["sleep", "60"], start_new_session=True, cwd="/", **nowhere)
_, staged = ask(ask="stage")
os.fchdir(staged)
os.system("mkdir criu gpu shm files")
dump = dict(ask="dump", root=child.pid, saves_tcp=False)
assert "no standard stream" in str(ask(**dump, externals=["mnt[/]:x"]))
assert "has no process" in str(ask(**dump | dict(root=99999), externals=[]))
print(ask(**dump, externals=[]))
os.system("for file in criu/*; do echo forged >$file; done; echo forged >criu/more.img")
with open("snapshot.json.partial", "w") as draft:
    json.dump(json.loads(manifest) | dict(images=[]), draft)
print(ask(ask="store"))
"""
    said = output_of(runtimes.runc(PYTHON, "-c", CLIENT + asks, **options))
    assert said.count("Read-only file system") == 2 and "'stored'" in said, said
    words = ["repo", "fetch", runtimes.folder / "repo", "user:0/model"]
    images = [*Path(gpuckpt(*words, "--cache", runtimes.folder / "own")["folder"]).glob("criu/*")]
    assert images and not any(b"forged" in it.read_bytes()[:9] for it in images)


def test_a_link_in_a_files_place_opens_nothing_that_the_container_could_not(runtimes, broker):
    for name in ("own", "roots"):
        (runtimes.data / name).write_text("the same")
    line = [*SERVE[: -len(server())], "sh", "-c", 'exec 7</data/own; exec "$@"', "sh", *server()]
    (first := runtimes.runc(*line)).await_line("the daemon has saved")
    first.remove()
    (hidden := runtimes.data / "hidden").mkdir(0o700)
    (runtimes.data / "roots").rename(hidden / "roots")
    (runtimes.data / "own").unlink()
    (runtimes.data / "own").symlink_to("hidden/roots")
    asks = """
ask(ask="name", name="model")
(newest, _), = ask(ask="history", is_strict=True)[0]["history"]
ask(ask="open", id=newest), ask(ask="fetch", repair=False)
print(ask([os.pipe()[1]], ask="restore"))
"""
    said = output_of(runtimes.runc(PYTHON, "-c", CLIENT + asks))
    assert "data/own" in said and "Permission denied" in said


def test_whoever_could_take_crius_rights_is_refused(runtimes, broker):
    strong = runtimes.runc(*TRAIN, capabilities=["SYS_PTRACE"])
    rootless = runtimes.podman(*map(str, TRAIN))
    for container, why in ((strong, "CAP_SYS_PTRACE"), (rootless, "has a user namespace")):
        assert container.process.wait(60) == 1 and why in container.said(), container.said()
    assert "namespaces of its own" in complaint(*TRAIN[1:])

"""The daemon takes and restores snapshots for unprivileged containers."""

import os
import signal
import socket
from pathlib import Path

import pytest

from tests.containers import (
    DOCKERS_CAPABILITIES,
    JOB,
    PORT,
    PYTHON,
    RUN,
    SERVE,
    TRAIN,
    USER,
    output_of,
    saved,
    server,
)
from tests.servers import CRIU, await_steps, hold, undisturbed_losses
from tests.support import eventually, flip_a_bit
from tools.devkit import job, namespaces, stand_in
from tools.devkit.cuda import GiB, MiB
from tools.devkit.product import descendants, gpuckpt
from tools.devkit.services import toml

pytestmark = pytest.mark.sim
RIGHTS = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp:")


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


def test_the_routers_servers_all_come_back_in_a_new_container(runtimes, broker):
    words = [PYTHON, "-m", stand_in.__name__, "{port}", "8", "0"]
    models = toml({name: {"command": words} for name in "abc"})
    (runtimes.data / "a.toml").write_text(f'listen = {PORT}\nrepo = "daemon"\nmodels = {models}')
    for outcome in ("the daemon has saved", "restored snapshot"):
        container = runtimes.runc("gpuckpt", "serve", "/data/a.toml")
        assert [container.ask(name) for name in "abc"] == ["right"] * 3
        assert container.said().count(outcome) == 3, container.said()
        container.remove()


@pytest.fixture
def held_criu(runtimes, monkeypatch):
    """CRIU waits at its start while the returned file exists, and writes its action there."""
    gate, script = runtimes.folder / "gate", runtimes.folder / "criu"
    waits = f"[ ! -e {gate} ] || echo $1 >{gate}; while [ -e {gate} ]; do sleep 0.02; done"
    script.write_text(f'#!/bin/sh\ncase $1 in dump|restore) {waits};; esac\nexec {CRIU} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("GPUCKPT_CRIU", str(script))
    return gate


def test_a_job_outlasts_a_daemon_that_is_replaced_during_its_last_snapshot_and_its_restore(
    runtimes, held_criu, broker, tmp_path
):
    def replace_the_daemon_at(action):
        eventually(lambda: held_criu.read_text() == f"{action}\n")
        # CRIU is in the container's cgroup, and so outlives the daemon's.
        for pid in descendants(broker.process.pid)[:2]:
            os.kill(pid, signal.SIGKILL)
        held_criu.unlink()
        broker.process.wait()
        broker.start()

    hold(losses := runtimes.data / "losses", 5)
    first = runtimes.runc(*TRAIN)
    await_steps(losses, 5)
    held_criu.touch()
    os.kill(first.pid, signal.SIGTERM)
    replace_the_daemon_at("dump")
    assert first.process.wait(60) == 143 and "gone away" in first.said(), first.said()
    held_criu.touch()
    second = runtimes.runc(*TRAIN)
    replace_the_daemon_at("restore")
    second.await_line("restored snapshot")
    hold(losses, 99)
    assert "trying again" in output_of(second)
    assert losses.read_text() == undisturbed_losses(tmp_path, host_mib=40)


def test_a_snapshot_is_stored_although_its_server_finds_the_gpu_full_afterwards(
    runtimes, held_criu, broker, snapshots
):
    held_criu.touch()
    container = runtimes.runc(*SERVE)
    eventually(held_criu.read_text)
    (filler := runtimes.folder / "cards/0").write_text(f"{4 * GiB}\n")
    held_criu.unlink()
    container.await_line("the snapshot is whole, but")
    assert len(snapshots()) == 1
    filler.unlink()
    container.await_line("the server has been resumed")
    assert container.ask() == "right"


def test_sigterm_ends_a_container_that_is_being_restored(runtimes, held_criu, broker):
    saved(runtimes)
    held_criu.touch()
    container = runtimes.runc(*SERVE)
    eventually(held_criu.read_text)
    os.kill(container.pid, signal.SIGTERM)
    assert container.process.wait(30) == 143


def test_a_snapshot_that_the_containers_memory_cannot_hold_fails_and_harms_nothing(
    runtimes, broker
):
    (files := runtimes.folder / "cgroup").mkdir()
    for name, text in {"max": 64 << 20, "current": 0, "high": "max", "stat": ""}.items():
        (files / f"memory.{name}").write_text(f"{text}\n")
    runtimes.volumes.append((files, "/sys/fs/cgroup", "ro"))
    hold(losses := runtimes.data / "losses", 5)
    line = [*RUN, "--snapshot-every=1s", "--", *JOB]
    # The suspend's own check is of the GPU images alone.
    container = runtimes.runc(*line, GPUCKPT_CHECK_ROOM=0)
    container.await_line("that the container's memory has left; raise its limit")
    hold(losses, 99)
    assert "finished" in output_of(container)


def test_a_restore_gets_its_pids_after_probes_have_used_up_those_below(runtimes, broker):
    script = 'while [ "$(sh -c "echo \\$\\$")" -lt "$UNTIL" ]; do :; done; exec "$@"'
    saved(runtimes)
    container = runtimes.runc("sh", "-c", script, "sh", *SERVE, UNTIL=1020)
    container.await_line("restored snapshot")


def test_a_damaged_cache_is_repaired(runtimes, broker):
    saved(runtimes)
    for _ in range(2):
        (container := runtimes.runc(*SERVE)).await_line("restored snapshot")
        assert container.ask() == "right"
        container.remove()
        flip_a_bit(max(runtimes.folder.glob("cache/**/pages-*.img"), key=os.path.getsize))
    assert "has been repaired" in container.said()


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


def test_an_idle_server_that_a_neighbour_has_evicted_is_saved(runtimes, broker):
    (runtimes.folder / "cards/0").write_text(f"{4 * GiB - 400 * MiB}\n")
    idle = runtimes.runc(*RUN, "--snapshot-every=1h", "--", *server(200), devices=["share"])
    assert idle.ask() == runtimes.runc(*server(200), devices=["share"]).ask() == "right"
    os.kill(idle.pid, signal.SIGTERM)
    assert idle.process.wait(60) == 143, idle.said()
    again = runtimes.runc(*RUN, "--snapshot-every=1s", "--", *server(200), devices=["share"])
    again.await_line("the daemon has saved")
    assert "restored snapshot" in again.said() and again.ask() == "right"


def test_a_job_that_is_suspended_by_hand_is_saved_and_stays_so(runtimes, broker, tmp_path):
    hold(losses := runtimes.data / "losses", 5)
    container = runtimes.runc(*RUN, "--snapshot-when-ready=http://127.0.0.1:9000/", "--", *JOB)
    await_steps(losses, 5)
    gpuckpt("suspend", "--tree", container.pid)
    with namespaces.network_of(container.pid), socket.create_server(("127.0.0.1", 9000)) as ready:
        probe, _ = ready.accept()
    with probe:
        probe.recv(4096)
        probe.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        container.await_line("the daemon has saved")
    assert gpuckpt("status", "--tree", container.pid)[0]["state"] == "suspended"
    hold(losses, 99)
    gpuckpt("resume", "--tree", container.pid)
    output_of(container)
    assert losses.read_text() == undisturbed_losses(tmp_path, host_mib=40)


def test_a_job_goes_on_under_another_name_and_beside_a_new_service(runtimes, broker):
    hold(losses := runtimes.data / "losses", 5)
    first = runtimes.runc(*TRAIN, GPUCKPT_NAME="pod-a")
    await_steps(losses, 5)
    os.kill(first.pid, signal.SIGTERM)
    assert first.process.wait(60) == 143, first.said()
    hold(losses, 99)
    links = {"GPUCKPT_ROUTER_SERVICE_HOST": "10.0.0.1", "GPUCKPT_ROUTER_PORT": "tcp://10.0.0.1:80"}
    said = output_of(runtimes.runc(*TRAIN, GPUCKPT_NAME="pod-b", **links))
    assert "restored snapshot" in said and "ROUTER" not in said


def test_a_job_does_not_start_if_the_daemon_could_never_store_it(runtimes, gateway, start_broker):
    gateway.meddle = lambda request, ask: (404, {}, b"<Error><Code>NoSuchBucket</Code></Error>")
    start_broker("s3://misspelt/a")
    container = runtimes.runc(*TRAIN)
    assert container.process.wait(60) == 1 and "s3://misspelt/a" in container.said()
    assert not (runtimes.data / "losses").exists()
    assert "s3://misspelt/a" in runtimes.runc("sleep", "60").exec("gpuckpt", "doctor").stdout


def test_a_server_that_the_keeper_has_served_is_saved_and_restored(runtimes, start_broker):
    def is_served_by_the_keeper():
        gpuckpt("suspend", "--tree", container.pid)
        return gpuckpt("resume", "--tree", container.pid)[0]["keeper"]["in_use"]

    start_broker(keeper=True)
    for outcome in ("starting the command", "restored snapshot"):
        container = runtimes.runc(*RUN, "--snapshot-every=1h", "--", *server(32), devices=["share"])
        container.await_line(outcome)
        assert container.ask() == "right"
        eventually(is_served_by_the_keeper)
        os.kill(container.pid, signal.SIGTERM)
        assert container.process.wait(60) == 143, container.said()

"""Whom the daemon reaches, whom it shows what, and its metrics."""

import json
import os
import re
import shutil
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import NOBODY, become, eventually, fill, intact, set_dumpable
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt
from tools.devkit.services import workloads

CONTAINER = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ROOTLESS = [*CONTAINER, "--map-root-user"]


def inner_pid(app):
    return product.descendants(app.pid)[1]


@pytest.mark.root
@pytest.mark.parametrize("launcher", [CONTAINER, ROOTLESS], ids=["container", "rootless"])
def test_commands_reach_into_containers_also_after_a_restart(start_daemon, start, launcher):
    words = [*launcher, product.COMMAND, "run", "--"]
    apps = [start(preload=False, launcher=words) for _ in range(2)]
    (one, other), buffers = map(inner_pid, apps), [fill(app) for app in apps]
    assert "run `gpuckpt daemon`" in product.run("status", one).stderr
    daemon = start_daemon()
    assert gpuckpt("suspend", one)["state"] == "suspended"
    daemon.kill()
    daemon.start()
    swapped = gpuckpt("swap", other, one)
    assert (swapped["out"]["state"], swapped["in"]["state"]) == ("suspended", "running")
    listed = {it["pid"]: it["state"] for it in gpuckpt("list")}
    assert (listed[one], listed[other]) == ("running", "suspended")
    assert f'gpuckpt_cycles_total{{pid="{one}"}} 1' in product.run("metrics").stdout
    gpuckpt("resume", "--tree", apps[1].pid)
    assert all(map(intact, apps, buffers))


@pytest.mark.root
@pytest.mark.sim
def test_containers_share_a_gpu(daemon, sharer, fill_gpu):
    fill_gpu(leave=300 * MiB)
    apps = [sharer(name, CONTAINER) for name in "ab"]
    buffers = [app(Cuda.filled, 128 * MiB) for app in apps]
    assert all(map(intact, apps, buffers))
    assert [it["tier"] == "running" for _, it in sorted(workloads().items())] == [False, True]


@pytest.mark.root
@pytest.mark.parametrize("launcher", [CONTAINER, ROOTLESS], ids=["container", "rootless"])
def test_a_container_is_woken_by_the_daemon(daemon, sharer, launcher):
    buffers = fill(app := sharer("inside", launcher))
    gpuckpt("suspend", inner_pid(app), "--wake")
    assert intact(app, buffers)
    (move,) = gpuckpt("top")["moves"]
    assert (move["pid"], move["from"], move["to"]) == (inner_pid(app), "on_host", "running")


@pytest.fixture
def public_runtime(public, monkeypatch):
    monkeypatch.setenv("GPUCKPT_RUNTIME_DIR", str(public / "runtime"))
    return public / "runtime"


def call(folder, message, with_socket=False, user=0):
    """A function that makes a call as `user`, and returns the daemon's answer."""

    def as_user(cu):
        become(cu, user)
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(str(folder / "daemon-0.sock"))
            ends = socket.socketpair() if with_socket else ()
            socket.send_fds(daemon, [message], [end.fileno() for end in ends[:1]])
            return json.loads(daemon.makefile().readline())

    return as_user


@pytest.mark.root
def test_each_user_sees_and_reaches_only_their_own(public_runtime, start_daemon, start, as_user):
    start_daemon()
    roots = start(GPUCKPT_NAME="root's", GPUCKPT_SHARE=1)
    theirs = start(cuda=False, launcher=["unshare", "--net"], GPUCKPT_NAME="theirs")
    theirs(become, NOBODY)
    theirs(set_dumpable, True)
    theirs(Cuda.start)
    eventually(lambda: sorted(workloads()) == ["root's", "theirs"])
    shown = json.loads(as_user(NOBODY, "top", "--json").stdout)["workloads"]
    assert [it["name"] for it in shown] == ["theirs"]
    assert "root's" not in as_user(NOBODY, "metrics").stdout
    assert as_user(NOBODY, "suspend", theirs.pid, "--keep-context").returncode == 0
    assert as_user(4242, "resume", theirs.pid).returncode == 1
    name = [os.stat(f"/proc/{roots.pid}/ns/pid").st_ino, roots.pid]
    line = json.dumps({"version": 1, "call": "connect", "process": name}).encode() + b"\n"
    for user, answer in ((0, "granted"), (NOBODY, "refused")):
        assert answer in start(preload=False, cuda=False)(call(public_runtime, line, True, user))


@pytest.mark.root
@pytest.mark.sim
def test_a_users_daemon_gives_way_to_roots(public_runtime, public, start_daemon, as_user):
    public_runtime.mkdir()
    public_runtime.chmod(0o1777)
    shutil.copy(product.SIMULATED_DRIVER / "libnvidia-ml.so.1", public)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setenv("LD_LIBRARY_PATH", str(public))
        patch.delenv("SIMCUDA_CARDS")
        theirs = pool.submit(as_user, NOBODY, "daemon", "--no-keeper")
        eventually(lambda: theirs.done() or as_user(NOBODY, "top").returncode == 0)
        assert not theirs.done(), theirs.result()
        start_daemon()
        assert "root's daemon runs" in theirs.result(30).stderr


@pytest.mark.root
@pytest.mark.parametrize(
    "line",
    [b"hello\n", b'{"version": 1, "call": "x"}\n', b" " * 20_000],
    ids=["no JSON", "unknown", "too long"],
)
def test_a_bad_call_is_refused(public_runtime, start_daemon, start, line):
    daemon = start_daemon()
    assert "refused" in start(preload=False, cuda=False)(call(public_runtime, line))
    assert daemon.answers()


@pytest.mark.sim
def test_prometheus_scrapes_the_waits_and_moves_of_a_model(start_daemon, sharer, fill_gpu):
    fill_gpu(leave=300 * MiB)
    daemon = start_daemon("--metrics", "127.0.0.1:0")
    app = sharer('a"} 1\x1b[2J\\')
    buffers = app(Cuda.filled, 128 * MiB)
    sharer("b")(Cuda.filled, 128 * MiB)
    app(lambda cu: [cu.fill(it.address, it.size, it.seed) for it in buffers])
    assert "\x1b" not in product.run("top").stdout
    text = urllib.request.urlopen(re.search(r"http://\S+", daemon.log())[0]).read().decode()
    samples = dict(line.rsplit(" ", 1) for line in text.split("\n")[:-1] if line[0] != "#")
    labels = f'model="a\\"}} 1\x1b[2J\\\\",pid="{app.pid}"'
    for name, value in {
        f'moves_total{{{labels},tier="running"}}': 1,
        f"switch_seconds_count{{{labels}}}": 1,
        f'workload_tier{{{labels},tier="running"}}': 1,
        f"workload_waiting_calls{{{labels}}}": 0,
        "daemon_up": 1,
    }.items():
        assert float(samples[f"gpuckpt_{name}"]) == value
    assert float(samples[f"gpuckpt_wait_seconds_sum{{{labels}}}"]) > 0
    assert intact(app, buffers)
    manual = (product.ROOT / "docs/guides/monitoring.md").read_text()
    names = set(re.findall(r"^# TYPE (\S+)", text, re.M))
    assert {name for name in names if f"`{name}`" not in manual} == set()
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_a_server_that_the_daemon_knows_can_be_snapshotted(daemon, servers, tmp_path):
    server = servers.start(GPUCKPT_SHARE=1, GPUCKPT_NAME="saved")
    gpuckpt("snapshot", server.pid, "--to", tmp_path / "snapshot", "--leave-running")
    copy = servers.restore(tmp_path / "snapshot")
    assert copy.ask() == server.ask()
    eventually(lambda: [it["name"] for it in gpuckpt("top")["workloads"]] == ["saved"] * 2)

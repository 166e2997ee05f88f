"""A container asks the daemon for what the security page says that it can never have."""

import json
import shutil
from pathlib import Path

import pytest

from tests.containers import (
    DOCKERS_CAPABILITIES,
    PYTHON,
    SERVE,
    TRAIN,
    USER,
    output_of,
    saved,
    server,
)
from tests.support import complaint
from tools.devkit.product import gpuckpt

pytestmark = pytest.mark.sim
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
_, staged = ask(ask="stage", bytes=1 << 30)
os.fchdir(staged)
os.system("mkdir criu gpu shm files")
dump = dict(ask="dump", root=child.pid, saves_tcp=False)
assert "no standard stream" in str(ask([1], **dump, externals=["mnt[/]:x"]))
assert "has no process" in str(ask([1], **dump | dict(root=99999), externals=[]))
print(ask([1], **dump, externals=[]))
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

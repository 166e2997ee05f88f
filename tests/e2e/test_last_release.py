"""A fleet is upgraded piece by piece, so each part works with the last release's other parts."""

import json
import os
import shutil
import subprocess

import pytest

from tests.sharing import Pair
from tests.support import complaint, fill, intact, paused
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB

RELEASED = product.ROOT / "target/released/debug"
COMMANDS = {"old": RELEASED / "gpuckpt", "new": product.COMMAND}
LIBRARIES = {"old": RELEASED / "libgpuckpt.so", "new": product.SHIM}
pytestmark = [
    pytest.mark.sim,
    pytest.mark.skipif(not COMMANDS["old"].exists(), reason="`make test` builds the last release"),
]
mixed = pytest.mark.parametrize(("command", "library"), [("old", "new"), ("new", "old")])


def gpuckpt(release, *words):
    return json.loads(subprocess.check_output([COMMANDS[release], *map(str, words), "--json"]))


@mixed
def test_one_releases_command_controls_the_others_library(start, tmp_path, command, library):
    app, other = (start(LD_PRELOAD=LIBRARIES[library]) for _ in range(2))
    buffers = fill(app)
    for flags in ([], ["--keep-context"], ["--to", tmp_path], ["--wake"]):
        assert gpuckpt(command, "suspend", app.pid, *flags)["state"] == "suspended"
        assert gpuckpt(command, "swap", other.pid, app.pid)["in"]["state"] == "running"
        assert gpuckpt(command, "resume", other.pid)["state"] == "running"
        assert intact(app, buffers)
    assert gpuckpt(command, "inspect", app.pid)["tracked_bytes"] == 30 * MiB


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")], ids="-".join)
def test_processes_of_both_releases_share_memory_and_move_as_one(start, command, order):
    pair = Pair(*(start(LD_PRELOAD=LIBRARIES[release]) for release in order))
    for step in ("suspend", "resume"):
        gpuckpt(command, step, *pair.pids, "--timeout=5s")
    pair.check()


def test_an_allocation_waits_for_the_last_releases_resume(start, begin):
    old, new = start(LD_PRELOAD=LIBRARIES["old"]), start()
    gpuckpt("old", "suspend", old.pid)
    with paused(old, "cuCheckpointProcessRestore") as await_call:
        resume = begin("resume", old.pid)
        await_call()
        new.send(Cuda.create, 8 * MiB)
        assert not new.is_done(wait=0.2)
    assert resume.wait() == 0 and new.result()


@pytest.mark.parametrize(("taker", "restorer"), [("old", "new"), ("new", "old")])
def test_one_releases_snapshot_is_restored_by_the_other(servers, tmp_path, taker, restorer):
    server, folder = servers.start(GPUCKPT_LIB=LIBRARIES[taker]), tmp_path / "snapshot"
    gpuckpt(taker, "snapshot", server.pid, "--to", folder, "--leave-running")
    copy = gpuckpt(restorer, "restore", folder, "--log", log := tmp_path / "log")
    assert servers.adopt(copy["pid"], log).ask() == server.ask()


def test_the_last_releases_snapshot_is_restored_after_an_upgrade_when_its_library_is_named(
    servers, tmp_path
):
    library, folder = shutil.copy(LIBRARIES["old"], tmp_path), tmp_path / "snapshot"
    server = servers.start(GPUCKPT_LIB=library)
    gpuckpt("old", "snapshot", server.pid, "--to", folder, "--leave-running")
    os.unlink(library)
    shutil.copy(LIBRARIES["new"], library)
    assert "by --library" in complaint("restore", folder)
    assert f'"{LIBRARIES["new"]}" has ' in complaint(
        "restore", folder, "--library", LIBRARIES["new"]
    )
    gpuckpt("new", "repo", "copy", folder, tmp_path / "repo", "old")
    places = [f"--{it}={tmp_path / it}" for it in ("repo", "cache")]
    answer = server.ask()
    for source in ([folder], [*places, "--name=old"]):
        assert servers.restore(*source, "--library", LIBRARIES["old"]).ask() == answer
    assert "cannot take --env" in complaint(
        "restore", folder, "--library", LIBRARIES["old"], "--env=A=1"
    )

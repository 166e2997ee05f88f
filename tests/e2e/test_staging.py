"""The keeper holds image files in pinned memory, and uploads them while CRIU restores."""

import functools
import shutil
from pathlib import Path

import pytest

from tests.servers import await_end, crius_turn
from tests.support import TRACKED, complaint, eventually, fill, intact, leave_free
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import descendants, gpuckpt


def suspended_to(start, folder, **variables):
    app = start(**{"GPUCKPT_KEEPER": 1, **variables})
    buffers = fill(app)
    gpuckpt("suspend", app.pid, "--to", folder)
    return app, buffers


def staged(keeper):
    return [Path(image["file"]).parent.name for image in keeper.status()["images"]]


def test_the_least_recently_used_image_makes_way(start_keeper, start, tmp_path):
    keeper = start_keeper("--budget", "70 MiB")
    programs = {name: suspended_to(start, tmp_path / name) for name in "abc"}
    for name in "aba":
        report = gpuckpt("keeper", "stage", tmp_path / name)
    assert all(image["pinned_bytes"] == image["bytes"] > 0 for image in report["images"])
    assert staged(keeper) == ["b", "a"]
    assert gpuckpt("resume", programs["b"][0].pid)["last_resume"]["keeper_bytes"] == TRACKED
    gpuckpt("keeper", "stage", tmp_path / "c")
    assert staged(keeper) == ["b", "c"]
    assert "keeper stage" in gpuckpt("resume", programs["a"][0].pid)["keeper"]["error"]
    gpuckpt("keeper", "unstage", tmp_path / "b")
    assert staged(keeper) == ["c"]
    assert gpuckpt("resume", programs["c"][0].pid)["keeper"]["in_use"]
    assert all(intact(*program) for program in programs.values())


def test_a_staged_image_does_not_stand_in_for_a_later_one(keeper, start, tmp_path):
    app, buffers = suspended_to(start, tmp_path)
    gpuckpt("keeper", "stage", tmp_path)
    gpuckpt("resume", app.pid)
    buffers = [app(Cuda.fill, address, size, 50 + seed) for address, size, seed in buffers]
    for stage in (False, True):
        gpuckpt("suspend", app.pid, "--to", tmp_path)
        if stage:
            assert len(gpuckpt("keeper", "stage", tmp_path)["images"]) == 1
        assert gpuckpt("resume", app.pid)["keeper"]["in_use"] == stage and intact(app, buffers)


def test_what_cannot_be_staged_is_refused_with_its_cause(start_keeper, start, tmp_path):
    refusal = functools.partial(complaint, "keeper")
    suspended_to(start, good := tmp_path / "good")
    suspended_to(start, plain := tmp_path / "plain", GPUCKPT_KEEPER=0)
    assert "start `gpuckpt keeper`" in refusal("stage", good)
    assert "No such file" in refusal("stage", tmp_path / "nowhere")
    with start_keeper("--budget=20M"):
        assert "takes 29.70 MiB, and the keeper's --budget is 20.00 MiB" in refusal("stage", good)
    keeper = start_keeper()
    assert "GPUCKPT_KEEPER=1" in refusal("stage", plain)
    assert "has no *.gpuckpt file" in refusal("stage", tmp_path)
    assert "nothing in" in refusal("unstage", good)
    with next(good.glob("*.gpuckpt")).open("r+b") as file:
        file.seek(MiB)
        file.write(b"damage")
    assert "are damaged" in refusal("stage", good)
    assert staged(keeper) == []


@pytest.fixture
def snapshot(keeper, servers, tmp_path):
    """A staged snapshot, and the answer that its server owes."""
    server = servers.start(200, GPUCKPT_KEEPER=1)
    gpuckpt("suspend", "--tree", server.pid)
    gpuckpt("resume", "--tree", server.pid)
    gpuckpt("snapshot", server.pid, "--to", tmp_path / "first", "--leave-running")
    expected, tree = server.ask(), descendants(server.pid)
    server.kill()
    await_end(tree)
    folder = shutil.move(tmp_path / "first", tmp_path / "moved")
    gpuckpt("keeper", "stage", folder)
    return folder, expected


def test_a_staged_snapshot_is_restored_with_the_keeper_and_without(keeper, servers, snapshot):
    folder, expected = snapshot
    for uses_it in (True, True, False):
        if not uses_it:
            keeper.kill()
        server = servers.restore(folder)
        (worker,) = server.report["processes"]
        assert worker["last_resume"]["keeper_bytes"] == 204 * MiB * uses_it
        assert server.ask() == expected


@pytest.mark.sim
def test_the_upload_runs_while_criu_does_and_ends_with_a_failed_restore(
    start, servers, snapshot, begin, fill_gpu
):
    (folder, expected), watcher = snapshot, start(preload=False)
    leave_free(fill_gpu, watcher, 900 * MiB)
    free = watcher(Cuda.free_bytes)
    with crius_turn():
        command = begin("restore", folder)
        eventually(lambda: watcher(Cuda.free_bytes) == free - 204 * MiB)
        command.kill()
        eventually(lambda: watcher(Cuda.free_bytes) == free)
    assert servers.restore(folder).ask() == expected


@pytest.mark.sim
def test_staging_ends_when_the_keeper_stops_answering(start_keeper, start, tmp_path):
    start_keeper(SIMCUDA_TRAP=(trap := tmp_path / "trap"))
    suspended_to(start, tmp_path / "images")
    trap.write_text("cuMemHostRegister_v2 1 stop")
    assert "the keeper does not answer" in complaint("keeper", "stage", tmp_path / "images")

"""A snapshot's files are never replaced, are all checked, and give no other user root's rights."""

import json
import os
import shutil

import pytest

from tests.servers import CRIU
from tests.sharing import Pair
from tests.support import NOBODY, UNKNOWN, complaint, exchange, flip_a_bit, sim, socket_name
from tools.devkit import product
from tools.devkit.product import gpuckpt


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshot"


@pytest.fixture
def server(servers, folder):
    """It runs on after its snapshot."""
    gpuckpt("snapshot", (server := servers.start()).pid, "--to", folder, "--leave-running")
    return server


def identities(folder):
    return {it: (it.stat().st_ino, it.stat().st_mtime_ns) for it in folder.glob("*/*")}


def test_a_later_suspend_into_the_snapshot_replaces_nothing(keeper, servers, folder):
    server = servers.start(GPUCKPT_KEEPER=1)
    gpuckpt("suspend", "--tree", server.pid)
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    before = identities(folder)
    for _ in range(2):
        gpuckpt("suspend", "--tree", server.pid, "--to", folder / "gpu")
        gpuckpt("resume", "--tree", server.pid)
    assert before.items() <= identities(folder).items()
    assert servers.restore(folder).ask() == server.ask()


@pytest.mark.sim
def test_a_resume_that_is_undone_does_not_write_over_the_snapshots_images(start, folder):
    pair = Pair(start(), start())
    gpuckpt("suspend", *pair.pids, "--to", folder / "gpu")
    for pid in pair.pids:
        assert "status" in exchange(socket_name(pid), b'{"version": 1, "command": "step_aside"}\n')
    before = identities(folder)
    pair.programs[1](sim, "Fail", "cuMemImportFromShareableHandle", 1, UNKNOWN)
    assert "attach failed" in complaint("resume", *pair.pids)
    assert before.items() < identities(folder).items(), "a new image has a new name"
    gpuckpt("resume", *pair.pids)
    pair.check()


def test_damage_to_any_file_is_found_by_verify_and_before_a_restore(servers, server, folder):
    damages = {
        "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
        "has grown": lambda path: os.truncate(path, path.stat().st_size + 1),
        "checksum is wrong": flip_a_bit,
        "No such file": os.unlink,
    }
    files = [it for it in folder.glob("*/*") if it.parent.name != "gpu"]
    assert {"pages-1.img", "inventory.img", "0"} <= {it.name for it in files}
    for path in files:
        whole = path.read_bytes()
        for cause, damage in damages.items() if whole else ():
            damage(path)
            for command in (["image", "verify"], ["restore"]):
                said = complaint(*command, folder)
                assert f'{path}"' in said and cause in said
            path.write_bytes(whole)
    assert f"all {len(files) + 1} files" in product.run("image", "verify", folder).stdout
    assert servers.restore(folder).ask() == server.ask()


def test_a_whole_image_of_another_snapshot_is_found(server, folder, tmp_path):
    gpuckpt("snapshot", server.pid, "--to", tmp_path / "other", "--leave-running")
    shutil.copy(*tmp_path.glob("other/gpu/*"), *folder.glob("gpu/*"))
    assert "is damaged" in complaint("image", "verify", folder)


def test_a_snapshot_without_checksums_is_restored(servers, server, folder):
    manifest = json.loads((folder / "snapshot.json").read_text())
    del manifest["files"]
    (folder / "snapshot.json").write_text(json.dumps(manifest))
    assert "not checked" in product.run("image", "verify", folder).stdout
    assert servers.restore(folder).ask() == server.ask()


def test_a_restore_warns_of_whoever_else_can_change_the_snapshot(server, folder, tmp_path):
    def warning():
        said = product.run("restore", folder, env={**os.environ, "GPUCKPT_CRIU": "/none"}).stderr
        return said.partition("warning: ")[2].partition(", and so")[0]

    assert warning() == ""
    for path in (folder / "criu/pages-1.img", folder / "snapshot.json", folder, tmp_path):
        os.chown(path, NOBODY, -1)
        assert warning() == f'user nobody ({NOBODY}) can change "{path}"'
        os.chown(path, 0, -1)
    (folder / "criu").chmod(0o777)
    assert warning() == f'every user can change "{folder}/criu"'


@pytest.mark.parametrize("planted", ["gpu", "image", "second name"])
def test_a_restore_gives_no_file_away_through_a_link(server, folder, tmp_path, planted):
    manifest = json.loads((folder / "snapshot.json").read_text())
    (folder / "snapshot.json").write_text(json.dumps({**manifest, "owner": [NOBODY, NOBODY]}))
    (image,) = folder.glob("gpu/*")
    victim = shutil.copytree(folder / "gpu", tmp_path / "root's") / image.name
    if planted == "gpu":
        shutil.rmtree(folder / "gpu")
        (folder / "gpu").symlink_to(victim.parent)
    else:
        image.unlink()
        (image.symlink_to if planted == "image" else image.hardlink_to)(victim)
    (folder / "criu/inventory.img").unlink()
    assert product.run("restore", folder).returncode == 1
    assert victim.stat().st_uid == victim.parent.stat().st_uid == 0


def test_root_writes_through_no_link_that_another_user_has_made(server, folder, app, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (victim := tmp_path / "victim").write_text("kept")
    (empty := tmp_path / "empty").mkdir()
    for name, target in {"file": victim, "folder": empty}.items():
        (theirs / name).symlink_to(target)
        os.lchown(theirs / name, NOBODY, NOBODY)
    os.chown(theirs, NOBODY, NOBODY)
    assert "is a link" in complaint("snapshot", server.pid, "--to", theirs / "folder")
    assert "is a link" in complaint("restore", folder, "--log", theirs / "file")
    assert "is a link" in complaint("suspend", app.pid, "--trace", theirs / "file")
    assert victim.read_text() == "kept" and not list(empty.iterdir())


def test_a_snapshot_stays_in_its_folders_when_their_names_are_swapped(servers, folder, tmp_path):
    swap = f'mv "{folder}/criu" "{folder}/moved"; ln -s "{tmp_path}/victim" "{folder}/criu"'
    script = f'#!/bin/sh\n[ "$1" != dump ] || {{ {swap}; }}\nexec {CRIU} "$@"\n'
    (tmp_path / "criu").write_text(script)
    (tmp_path / "criu").chmod(0o700)
    (tmp_path / "victim").mkdir()
    (tmp_path / "victim/inventory.img").write_text("kept")
    server, env = servers.start(), {**os.environ, "GPUCKPT_CRIU": str(tmp_path / "criu")}
    assert product.run("snapshot", server.pid, "--to", folder, env=env).returncode == 1
    assert [it.read_text() for it in tmp_path.glob("victim/*")] == ["kept"] and server.ask()

"""What a restored copy finds around it: its files, its library, its ports and its own variables."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.servers import CRIU, await_end, await_steps, hold, undisturbed_losses
from tests.support import NOBODY, complaint, eventually
from tools.devkit import product, stand_in
from tools.devkit.product import descendants, gpuckpt


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshot"


def after(code):
    """A launcher that runs some Python first. What that keeps in `kept` stays open."""
    inherit = "[os.set_inheritable(it.fileno(), True) for it in kept]"
    program = (
        f"import os, socket, sys\nkept = [{code}]\n{inherit}\nos.execv(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-c", program]


def finish(losses):
    hold(losses, 1000)
    await_steps(losses, 21)
    return losses.read_text()


@pytest.mark.parametrize("fate", ["grown", "missing", "rewritten", "grown, and no copy"])
def test_a_log_is_put_back_and_no_line_of_it_is_lost(servers, folder, tmp_path, fate):
    (logs := tmp_path / "logs").mkdir()
    started = servers.start_job(losses := logs / "losses", 3)
    gpuckpt("snapshot", started.pid, "--to", folder, "--leave-running")
    whole = finish(losses)
    started.process.wait()
    if fate == "missing":
        shutil.rmtree(logs)
    elif fate == "rewritten":
        losses.write_text("x" * len(whole))
    elif fate != "grown":
        manifest = json.loads((folder / "snapshot.json").read_text())
        (folder / "snapshot.json").write_text(json.dumps({**manifest, "outer_files": []}))
    before = [it.read_text() for it in logs.glob("losses")]
    servers.restore(folder)
    assert finish(losses) == whole
    assert [it.read_text() for it in logs.glob("losses.before-restore-1")] == before


def test_a_copy_beside_its_original_gets_a_log_of_its_own(servers, folder, tmp_path):
    started = servers.start_job(losses := tmp_path / "losses", 3)
    gpuckpt("snapshot", started.pid, "--to", folder, "--leave-running")
    servers.restore(folder)
    whole = finish(losses)
    await_steps(own := tmp_path / "losses.copy-1", 21)
    assert own.read_text() == whole == undisturbed_losses(tmp_path)


def test_a_log_is_put_back_with_the_rights_of_the_servers_user(servers, folder, tmp_path):
    started = servers.start_job(tmp_path / "losses", 3)
    gpuckpt("snapshot", started.pid, "--to", folder)
    manifest = json.loads((folder / "snapshot.json").read_text())
    (folder / "snapshot.json").write_text(json.dumps({**manifest, "owner": [NOBODY, NOBODY]}))
    (tmp_path / "losses").unlink()
    assert (
        "Permission denied" in complaint("restore", folder) and not (tmp_path / "losses").exists()
    )


def test_files_that_cannot_be_put_back_are_named_when_taken_and_before_criu_runs(
    servers, folder, tmp_path
):
    database, large, data, lock, appended = (
        tmp_path / it for it in ("database", "large", "data", "lock", "appended")
    )
    for path in (database, data, appended):
        path.write_text("12345")
    opened = {database: "r+", large: "w", data: "r", lock: "w+", appended: "a"}
    code = ", ".join(f"open({str(path)!r}, {mode!r})" for path, mode in opened.items())
    server = servers.start(launcher=after(code))
    os.truncate(large, 65 << 20)
    tree = descendants(server.pid)
    updated, uncopied = gpuckpt("snapshot", server.pid, "--to", folder)["warnings"]
    await_end(tree)
    assert f'reads and writes "{database}";' in updated and f'no copy of "{large}",' in uncopied

    database.write_text("123456")
    data.write_text("54321")
    for path in (large, lock, appended):
        path.unlink()
    said = complaint("restore", folder)
    assert f'"{database}" has 6 bytes, and had 5' in said and f'"{data}" has other contents' in said
    assert f'"{large}" is missing' in said and "CRIU" not in said and not lock.exists()
    for path in (database, data, large):
        path.write_text("12345")
    os.truncate(large, 0)
    os.truncate(large, 65 << 20)
    assert len(servers.restore(folder).ask()) == 24 and appended.read_text() == "12345"


def test_a_file_that_is_appended_to_gets_back_the_lines_that_it_lacks(servers, folder, tmp_path):
    (results := tmp_path / "results").write_text("1\n2\n")
    tree = descendants(
        (server := servers.start(launcher=after(f"open({str(results)!r}, 'a')"))).pid
    )
    gpuckpt("snapshot", server.pid, "--to", folder)
    for found, expected in (("1\n", "1\n2\n"), ("1\n2\n3\n", "1\n2\n3\n")):
        await_end(tree)
        results.write_text(found)
        tree = servers.restore(folder).kill()
        assert results.read_text() == expected


@pytest.mark.parametrize("fate", ["replaced", "removed"])
def test_a_snapshot_brings_its_own_library(servers, folder, tmp_path, fate):
    library = shutil.copy(product.SHIM, tmp_path)
    server = servers.start(GPUCKPT_LIB=library)
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    os.unlink(library)
    fate == "replaced" and shutil.copy("/bin/sh", library)
    copy = servers.restore(folder)
    shutil.rmtree(folder)
    assert copy.ask() == server.ask()
    gpuckpt("snapshot", copy.pid, "--to", folder)
    assert not product.is_alive(copy.pid) and servers.restore(folder).ask() == server.ask()


def test_a_port_that_is_in_use_is_refused_until_it_is_free(servers, folder):
    port = product.free_port()
    server = servers.launch([word.format(port=port) for word in stand_in.command()])
    eventually(lambda: stand_in.is_listening(port))
    assert gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")["warnings"] == []
    assert f"listens on 127.0.0.1:{port}, and that port is in use" in complaint("restore", folder)
    assert stand_in.ask(port) == "right"
    server.kill()
    server.process.wait()
    with socket.create_server(("", port), reuse_port=True):
        assert "that port is in use" in complaint("restore", folder)
    servers.restore(folder)
    assert stand_in.ask(port) == "right"


def end_under_a_connection(servers, folder, reuse):
    port = product.free_port()
    words = [word.format(port=port) for word in stand_in.command()]
    server = servers.launch(words, STAND_IN_REUSE=reuse)
    eventually(lambda: stand_in.is_listening(port))
    with stand_in.connected(port):
        gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
        server.kill()
        server.process.wait()
    return port


@pytest.mark.parametrize("reuse", ["address", "port"])
def test_a_servers_ended_connections_do_not_bar_its_restore(servers, folder, reuse):
    port = end_under_a_connection(servers, folder, reuse)
    servers.restore(folder)
    assert stand_in.ask(port) == "right"


def test_an_ended_connection_that_does_bar_a_restore_is_named(servers, folder):
    end_under_a_connection(servers, folder, "none")
    assert "a connection has that port; try again a minute after" in complaint("restore", folder)


@pytest.mark.parametrize("name", ["api.sock", "{}/api.sock"])
def test_a_unix_socket_that_is_in_use_is_refused_until_it_is_free(servers, folder, tmp_path, name):
    listen = f"socket.create_server({name.format(tmp_path)!r}, family=socket.AF_UNIX)"
    server = servers.start(launcher=["env", "-C", tmp_path, *after(listen)])
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    assert 'api.sock", and that socket is in use' in complaint("restore", folder)
    tree = server.kill()
    server.process.wait()
    await_end(tree)
    assert len(servers.restore(folder).ask()) == 24


def test_a_unix_socket_between_a_servers_own_parts_bars_no_copy(servers, folder, tmp_path):
    path = str(tmp_path / "inner.sock")
    ends = (
        f"a := socket.create_server({path!r}, family=socket.AF_UNIX)",
        f"(b := socket.socket(socket.AF_UNIX)).connect({path!r}) or b",
    )
    server = servers.start(launcher=after(f"({ends[0]}), {ends[1]}, a.accept()[0]"))
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    assert servers.restore(folder).ask() == server.ask()


@pytest.mark.parametrize("flags", [["--to"], ["--name=a", "--repo"]])
def test_a_copy_is_not_saved_to_a_folder_that_would_end_with_it(servers, folder, flags):
    gpuckpt("snapshot", (server := servers.start()).pid, "--to", folder, "--leave-running")
    copy, place = servers.restore(folder), f"/dev/shm/gpuckpt-test-{os.getpid()}"
    assert 'sees another "/dev/shm"' in complaint("snapshot", copy.pid, *flags, place)
    assert copy.ask() == server.ask()


@pytest.mark.skipif(not shutil.which("ip"), reason="this needs iproute2")
def test_a_socket_on_the_machines_own_address_is_named(servers, folder):
    script = 'ip link set lo up && ip address add 192.0.2.7/32 dev lo && exec "$@"'
    listen = after('socket.create_server(("192.0.2.7", 5000))')
    server = servers.start(launcher=["unshare", "--net", "sh", "-c", script, "sh", *listen])
    words = [
        "nsenter",
        f"--target={server.pid}",
        "--net",
        product.COMMAND,
        "snapshot",
        str(server.pid),
    ]
    taken = subprocess.run([*words, "--to", folder], capture_output=True, text=True, check=True)
    assert "sockets on 192.0.2.7" in taken.stderr and "GLOO_SOCKET_IFNAME=lo" in taken.stderr
    assert "192.0.2.7:5000, and this machine lacks that address" in complaint("restore", folder)


def test_replicas_get_their_own_variables_and_seeds_when_asked(servers, folder):
    server = servers.launch(
        [sys.executable, "-m", "tests.programs.replica"], KEY="old", KEPT="kept"
    )
    eventually(server.lines)
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    text = 'it\'s "new"; \\n=é'
    flags = [[], ["--env", f"KEY={text}"], ["--reseed"], ["--reseed"]]
    copies = [server, *(servers.restore(folder, *it) for it in flags)]
    seen, draws, numpy_draws, calls = zip(*(json.loads(it.ask()) for it in copies), strict=True)
    assert seen[1:3] == (["old", "old", "kept"], [text, text, "kept"])
    for them in (draws, numpy_draws):
        assert them[0] == them[1] == them[2] and len(set(them)) == 3
    assert calls[:3] == (["resumed"], *([f"restored with {it}", "resumed"] for it in ("old", text)))
    for step in ("suspend", "resume"):
        gpuckpt(step, copies[1].pid)
    assert json.loads(copies[1].ask())[3][2:] == ["resumed"]
    assert "may have 3800 bytes" in complaint("restore", folder, "--env", f"KEY={'x' * 4000}")


@pytest.mark.parametrize("fills", [True, False])
def test_host_memory_comes_back_whole_with_the_fill_and_after_its_failure(
    servers, folder, tmp_path, monkeypatch, fills
):
    started = servers.start_job(losses := tmp_path / "losses", 3, host_mib=100)
    gpuckpt("snapshot", started.pid, "--to", folder)
    # CRIU gets a copy of its images, and the fill finds one of its own missing.
    copy = shutil.copytree(folder / "criu", tmp_path / "copy")
    script = f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\n[ "$1" = restore ] || exec {CRIU} "$@"\n'
    script += "" if fills else f"rm -f {folder}/criu/pages-*.img\n"
    (criu := tmp_path / "criu").write_text(f'{script}exec {CRIU} "$@" --images-dir {copy}\n')
    criu.chmod(0o700)
    monkeypatch.setenv("GPUCKPT_CRIU", str(criu))
    servers.restore(folder)
    assert ("--lazy-pages" in (tmp_path / "calls").read_text().splitlines()[-1]) == fills
    assert finish(losses) == undisturbed_losses(tmp_path, host_mib=100)

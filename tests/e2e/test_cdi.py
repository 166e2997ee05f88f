"""gpuckpt in unchanged images, by CDI, under real runc and rootless podman."""

import json
import shutil
import subprocess
import time
import tomllib
from pathlib import Path

import pytest

from tests.containers import PORT, PYTHON, output_of, server
from tests.support import complaint, eventually
from tools.devkit import product
from tools.devkit.cuda import GiB, MiB
from tools.devkit.product import gpuckpt
from tools.devkit.services import Daemon, toml, workloads

pytestmark = pytest.mark.sim
LIBRARY = "/usr/local/libexec/gpuckpt/libgpuckpt.so"
REPORT = """
import importlib.metadata, json, os, gpuckpt
print(json.dumps({
    "maps": sorted({line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}),
    "variables": dict(os.environ),
    "plugins": [[it.group, it.value] for it in importlib.metadata.entry_points(name="gpuckpt")],
}))
"""


@pytest.fixture(params=["runc", "podman"])
def engine(request):
    return request.param


def start(runtimes, engine, *command, device="library", **variables):
    if engine == "runc":
        return runtimes.runc(*command, devices=[device], **variables)
    return runtimes.podman(*command, device=device, **variables)


def test_an_image_gets_the_library_and_the_plugins_and_keeps_its_own_preloads(runtimes, engine):
    for name in ("by_variable.so", "by_file.so"):
        source = b"int nothing;"
        words = ["cc", "-shared", "-xc", "-", "-o", runtimes.image / name]
        subprocess.run(words, input=source, check=True)
    (own := runtimes.image / "etc/ld.so.preload").write_text("/by_file.so")
    container = start(runtimes, engine, PYTHON, "-c", REPORT, LD_PRELOAD="/by_variable.so")
    seen = json.loads(output_of(container).splitlines()[-1])
    assert {LIBRARY, "/by_variable.so", "/by_file.so"} <= set(seen["maps"])
    assert seen["variables"]["LD_PRELOAD"] == "/by_variable.so"
    assert seen["variables"]["PYTHONPATH"] == "/app:/usr/local/libexec/gpuckpt/python"
    groups = tomllib.loads((product.ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert sorted(seen["plugins"]) == sorted([name, it["gpuckpt"]] for name, it in groups.items())
    assert own.read_text() == "/by_file.so"


@pytest.mark.parametrize("libc", ["none", "old"])
def test_an_image_that_cannot_load_the_library_runs_without_it(runtimes, tmp_path, libc):
    """With a glibc that lacks a version, a preload would end every program."""
    program = b'#include <stdio.h>\nint main() { puts("ran"); }'
    flags = ["-static"] if libc == "none" else []
    subprocess.run(
        ["cc", "-xc", "-", *flags, "-o", runtimes.image / "program"], input=program, check=True
    )
    runtimes.volumes.clear()
    if libc == "old":
        needs = subprocess.check_output(["ldd", product.SHIM], text=True).split()
        for path in (word for word in needs if word.startswith("/")):
            (
                folder := runtimes.image / "usr" / path.split("/", 2)[1 + path.startswith("/usr/")]
            ).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
        (file,) = runtimes.image.glob("usr/*/libc.so.6")
        file.write_bytes(file.read_bytes().replace(b"GLIBC_2.28\0", b"GLIBC_2.2x\0"))
    assert output_of(runtimes.runc("/program")) == "ran\n"


@pytest.mark.parametrize("keeper", [False, True], ids=["alone", "with its keeper"])
def test_two_containers_share_a_card_that_fits_one_and_the_host_swaps_them(
    runtimes, engine, keeper
):
    (runtimes.folder / "cards/0").write_text(f"{4 * GiB - (300 + 128 * keeper) * MiB}\n")
    with Daemon("--turn=500ms", *["--no-keeper"] * (not keeper)) as daemon:
        both = {
            name: start(runtimes, engine, *server(128), device="share", GPUCKPT_NAME=name)
            for name in "ab"
        }
        assert [it.ask() for it in both.values()] == ["right"] * 2
        for name in "abab":
            assert both[name].ask() == "right"
            assert [it for it, shown in workloads().items() if shown["tier"] == "running"] == [name]
        a, b = (both[name].pid for name in "ab")
        if keeper:
            eventually(lambda: both["a"].ask() and both["b"].ask() and uses_the_keeper(b))
            daemon.kill()
            daemon.start()
            assert [both[name].ask() for name in "ab"] == ["right"] * 2
        listed = {it["pid"]: it["state"] for it in gpuckpt("list")}
        assert (listed[a], listed[b]) == ("suspended", "running")
        swapped = gpuckpt("swap", b, a)
        assert (swapped["out"]["state"], swapped["in"]["state"]) == ("suspended", "running")
        assert both["a"].ask() == "right"


def uses_the_keeper(pid):
    return gpuckpt("status", pid)["keeper"]["in_use"]


def test_a_containers_router_leaves_the_daemons_place_to_the_hosts_next_one(runtimes):
    models = toml({"a": {"command": [*server()[:3], "{port}", "8", "0"]}})
    (runtimes.data / "a.toml").write_text(f"listen = {PORT}\nmodels = {models}")
    with Daemon("--no-keeper") as daemon:
        container = runtimes.runc("gpuckpt", "serve", "/data/a.toml", user=0)
        assert container.ask("a") == "right"
        daemon.kill()
        assert "run the daemon on the host" in container.exec("gpuckpt", "daemon").stderr
        assert container.ask("a") == "right"
        time.sleep(1)
        daemon.start()
        assert "a" in eventually(workloads) and "[daemon]" not in container.said()


def test_a_probe_of_the_entrypoint_passes_while_it_is_suspended_and_doctor_sees_the_set_up(
    runtimes,
):
    container = runtimes.runc("sh", "-c", '"$@"; exit', "sh", *server())
    assert container.ask() == "right"

    def findings():
        found = json.loads(container.exec("gpuckpt", "doctor", "--json").stdout)["findings"]
        return {it["check"]: it for it in found}

    assert (
        findings()["preload"]["level"] == "ok" and "gpuckpt daemon" in findings()["daemon"]["fix"]
    )
    with Daemon("--no-keeper"):
        assert findings()["daemon"]["level"] == "ok" and "--repo" in findings()["snapshots"]["fix"]
        eventually(workloads)
        gpuckpt("suspend", "--tree", container.pid, "--wake")
        probe = container.exec("gpuckpt", "status", "--tree", "1")
        assert probe.returncode == 0 and "suspended" in probe.stdout
        assert container.ask() == "right"
    assert runtimes.runc("sleep", "60").exec("gpuckpt", "status", "--tree", "1").returncode == 1


def test_a_containers_root_reaches_no_other_container_and_cannot_replace_the_daemon(runtimes):
    with Daemon("--no-keeper"):
        (other := runtimes.runc(*server())).ask()
        eventually(workloads)
        name = [(Path(f"/proc/{other.pid}/ns/pid")).stat().st_ino, 1]
        script = f"""
import os, socket
with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect("/run/gpuckpt/daemon-0.sock")
    ends = socket.socketpair()
    line = b'{{"version": 1, "call": "connect", "process": {name}}}\\n'
    socket.send_fds(daemon, [line], [ends[0].fileno()])
    print(daemon.makefile().readline())
print(os.system("rm /run/gpuckpt/daemon-0.sock /run/gpuckpt/protected/daemon-0.sock"))
"""
        said = output_of(runtimes.runc(PYTHON, "-c", script, user=0))
        assert "refused" in said and "Read-only file system" in said
        assert other.exec("gpuckpt", "top", "--once").returncode == 0


def test_an_upgrade_makes_a_new_copy_and_the_same_release_none(tmp_path, monkeypatch):
    words = ["cdi", "--output", tmp_path / "cdi/a.json", "--dir", tmp_path / "copies"]
    first = gpuckpt(*words, "--scope", "team-a")
    assert "gpuckpt.io/runtime=scope-team-a" in first["devices"]
    assert gpuckpt(*words) == first
    (newer := tmp_path / "libgpuckpt.so").write_bytes(product.SHIM.read_bytes() + b"1")
    monkeypatch.setenv("GPUCKPT_LIB", str(newer))
    second = gpuckpt(*words)
    assert {*map(str, (it.parent for it in tmp_path.glob("copies/*/bin")))} == {
        first["copy"],
        second["copy"],
    }
    assert second["copy"] in (tmp_path / "cdi/a.json").read_text() and second != first


def test_what_no_runtime_would_take_is_refused(tmp_path):
    copies = f"--dir={tmp_path}/copies"
    assert "ends in .json" in complaint("cdi", copies, f"--output={tmp_path}/spec")
    for scope in ("../a", "a b", "-", "a" * 64):
        assert "letters and digits" in product.run("cdi", copies, f"--scope={scope}").stderr
    (tmp_path / "copies").mkdir()
    (tmp_path / "copies").chmod(0o777)
    assert "every user can change" in complaint("cdi", copies, f"--output={tmp_path}/a.json")

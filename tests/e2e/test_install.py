"""Each way of installing gives a product that works outside the checkout."""

import json
import os
import re
import subprocess
import sys

import pytest

from tools.devkit.product import ROOT

# These need cargo, which a machine that only lends its GPU lacks.
pytestmark = [pytest.mark.sim, pytest.mark.timeout(1800)]
USE_THE_PACKAGE = """
import ctypes, gpuckpt, os, subprocess, sys
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
with gpuckpt.suspended() as away:
    ask = f"import gpuckpt; print(gpuckpt.status({os.getpid()}).state)"
    subprocess.run([sys.executable, "-c", ask], env={}, check=True)
"""
LOAD_THE_PLUGINS = """
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    print(entry_points(group=group)["gpuckpt"].load()())
"""


@pytest.fixture
def wheel():
    (wheel,) = (ROOT / "dist").glob("gpuckpt-*.whl")
    return wheel


def output(*words, cwd="/", **variables):
    """Runs with nothing of the checkout in its environment, and with no GPU."""
    environment = {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.check_output(words, env=environment, cwd=cwd, text=True)


def check_command(prefix):
    command = prefix / "bin/gpuckpt"
    assert "every byte is right" in output(command, "demo")
    library = prefix / "libexec/gpuckpt/libgpuckpt.so"
    assert str(library) in output(command, "run", "--", "cat", "/proc/self/maps")
    assert "--action" in output(prefix / "libexec/gpuckpt/dropin/cuda-checkpoint", "-h")
    assert (prefix / "include/gpuckpt.h").read_text() == (ROOT / "include/gpuckpt.h").read_text()
    complete = 'source "$0"; COMP_WORDS=(gpuckpt "$1") COMP_CWORD=1; _gpuckpt gpuckpt "$1" gpuckpt'
    script = prefix / "share/bash-completion/completions/gpuckpt"
    offered = output("bash", "-c", complete + '; echo "${COMPREPLY[@]}"', script, "d")
    assert offered.split() == ["daemon", "device-plugin", "doctor", "demo"]
    assert (prefix / "share/zsh/site-functions/_gpuckpt").read_text().startswith("#compdef gpuckpt")


def check_pip_install(prefix, source, **variables):
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    install = [prefix / "bin/pip", "install", "--quiet", source]
    subprocess.run(install, env={**os.environ, **variables}, cwd="/", check=True)
    check_command(prefix)
    preload = output(prefix / "bin/gpuckpt", "lib-path").strip()
    driver = str(prefix / "libexec/gpuckpt/sim")
    variables = {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": driver, "PATH": f"{driver}:{os.defpath}"}
    assert output(prefix / "bin/python", "-c", USE_THE_PACKAGE, **variables) == "suspended\n"
    assert output(prefix / "bin/python", "-c", LOAD_THE_PLUGINS) == "None\nNone\n"
    assert len(list(prefix.glob("lib/python*/site-packages/gpuckpt/py.typed"))) == 1


def test_the_wheel_loads_on_glibc_2_28(wheel):
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    tag = re.search(r'platform tag: "manylinux_2_(\d+)_x86_64"', " ".join(shown.split()))
    assert int(tag[1]) <= 28 and wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")


def test_pip_installs_the_wheel(wheel, tmp_path):
    check_pip_install(tmp_path / "environment", wheel)


def test_pip_installs_the_wheel_into_a_plain_folder(wheel, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, wheel], check=True
    )
    check_command(tmp_path)


@pytest.mark.serial
def test_pip_installs_from_a_git_url(tmp_path):
    # The other ways test optimised builds. This one is about what the commit holds.
    check_pip_install(
        tmp_path / "environment",
        f"git+{ROOT.as_uri()}",
        CARGO_TARGET_DIR=str(ROOT / "target/from-git"),
        CARGO_PROFILE_RELEASE_OPT_LEVEL="0",
        CARGO_PROFILE_RELEASE_LTO="off",
    )


def test_make_installs_without_python(tmp_path):
    prefix = tmp_path / "it's mine"
    install = ["make", "install", "PREFIX=~/it's mine", "PYTHON=false"]
    homes = {
        name: os.environ.get(name, os.path.expanduser(f"~/.{name[:-5].lower()}"))
        for name in ("CARGO_HOME", "RUSTUP_HOME")
    }
    subprocess.run(
        install, cwd=ROOT, env={**os.environ, **homes, "HOME": str(tmp_path)}, check=True
    )
    check_command(prefix)
    assert (prefix / "lib/libgpuckpt.so").is_file()
    unit = (prefix / "lib/systemd/system/gpuckpt-daemon.service").read_text()
    assert f'\nExecStart="{prefix}/bin/gpuckpt" daemon\nRestart=always\n' in unit
    refused = subprocess.run([prefix / "bin/gpuckpt", "lib-path", "--json"], capture_output=True)
    assert "without spaces" in json.loads(refused.stdout)["error"]["message"]

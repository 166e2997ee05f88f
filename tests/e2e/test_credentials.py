"""A process is controlled by its own user and by root, and by nobody else."""

import ctypes
import json
import os

import pytest

from tests.support import (
    NOBODY,
    become,
    cycle,
    eventually,
    exchange,
    fill,
    intact,
    set_dumpable,
    socket_name,
)
from tools.devkit.cuda import Cuda

pytestmark = pytest.mark.root
NEW_USER_NAMESPACE, STRANGER = 0x10000000, 4242


@pytest.fixture
def start_as(start, public):
    """Starts a program that becomes a user, and then does `first` before it starts CUDA."""

    def start_as(user, first=lambda cu: None):
        app = start(cuda=False, GPUCKPT_RUNTIME_DIR=public / "runtime")
        app(lambda cu: cu._kernels and None)
        app(become, user)
        app(set_dumpable, True)
        app(first)
        app(Cuda.start)
        return app

    return start_as


@pytest.mark.parametrize("child_user", [NOBODY, 0], ids=["not dumpable", "another user's"])
def test_a_child_that_the_caller_cannot_look_into_does_not_bar_the_tree(start, as_user, child_user):
    def fork_agent(cu):
        if (pid := os.fork()) == 0:
            become(cu, child_user)
            set_dumpable(cu, False)
            os.read(cu.pipe[0], 1)
            os._exit(0)
        return pid

    app = start(cuda=False)
    app(lambda cu: setattr(cu, "pipe", os.pipe()))
    child = app(fork_agent)
    eventually(lambda: os.stat(f"/proc/{child}").st_uid == child_user)
    app(become, NOBODY)
    app(set_dumpable, True)
    app(Cuda.start)
    done = as_user(NOBODY, "suspend", "--tree", app.pid, "--keep-context")
    app(lambda cu: os.write(cu.pipe[1], b"."))
    assert done.returncode == 0, done.stderr


def test_a_process_that_is_not_dumpable_is_its_users_all_the_same(start_as, as_user):
    app = start_as(NOBODY)
    app(set_dumpable, False)
    assert [it["pid"] for it in json.loads(as_user(NOBODY, "list", "--json").stdout)].count(app.pid)
    assert as_user(NOBODY, "status", app.pid).returncode == 0
    assert "belongs to another user" in as_user(STRANGER, "status", app.pid).stderr


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_user_namespace_lets_in_root_and_the_owner_and_no_stranger(
    start, start_as, as_user, is_mapped
):
    def enter_namespace(cu):
        if ctypes.CDLL(None).unshare(NEW_USER_NAMESPACE):
            raise OSError("cannot make a user namespace")
        if is_mapped:
            with open("/proc/self/uid_map", "w") as ids:
                ids.write(f"0 {owner} 1")

    def ask(cu, name, key):
        return exchange(
            name, json.dumps({"version": 1, "command": "status", **key}).encode(), b"\n"
        )

    owner = STRANGER + 1
    app, stranger = start_as(owner, enter_namespace), start(preload=False, cuda=False)
    buffers = fill(app)
    cycle(app)
    assert intact(app, buffers) and as_user(owner, "status", app.pid).returncode == 0
    assert "belongs to another user" in as_user(STRANGER, "status", app.pid).stderr
    stranger(become, STRANGER)
    for key in ({}, {"key": ""}, {"key": "0" * 32}):
        assert "another user" in stranger(ask, socket_name(app.pid), key)["error"]["message"]

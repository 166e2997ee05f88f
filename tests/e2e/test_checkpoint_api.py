"""cuCheckpointProcess* takes the fast path, with the driver's states and codes."""

import os

import pytest

from tests import support
from tests.support import ILLEGAL_STATE, TRACKED, fill, intact, status
from tools.devkit.cuda import Cuda, MiB, ints
from tools.devkit.product import gpuckpt

RUNNING, LOCKED, CHECKPOINTED = range(3)
# An action, its result, and the state after it.
SCRIPT = [
    ("Checkpoint", ILLEGAL_STATE, RUNNING),
    ("Unlock", ILLEGAL_STATE, RUNNING),
    ("Lock", 0, LOCKED),
    ("Lock", ILLEGAL_STATE, LOCKED),
    ("Checkpoint", 0, CHECKPOINTED),
    ("Lock", ILLEGAL_STATE, CHECKPOINTED),
    ("Checkpoint", ILLEGAL_STATE, CHECKPOINTED),
    ("Unlock", ILLEGAL_STATE, CHECKPOINTED),
    ("Restore", 0, LOCKED),
    ("Checkpoint", 0, CHECKPOINTED),
    ("Restore", 0, LOCKED),
    ("Unlock", 0, RUNNING),
]


@pytest.mark.parametrize(
    ("caller", "target", "fast"),
    [
        ("itself", "plain", False),
        ("itself", "preloaded", True),
        ("preloaded", "preloaded", True),
        ("preloaded", "plain", False),
        ("plain", "preloaded", False),
    ],
)
def test_states_and_codes_are_the_drivers(start, caller, target, fast):
    app = start(preload=target == "preloaded")
    controller = app if caller == "itself" else start(preload=caller == "preloaded")
    buffers = fill(app)
    for action, result, state in SCRIPT:
        assert controller(Cuda.checkpoint, action, app.pid) == result, action
        assert controller(Cuda.checkpoint_state, app.pid) == (0, state), action
    assert intact(app, buffers)
    if target == "preloaded":
        assert (status(app)["image_bytes"] > TRACKED - MiB) == fast


def test_targets_without_cuda_get_the_drivers_codes(either, start):
    assert either(Cuda.checkpoint, "Lock", start(cuda=False).pid) == support.NOT_INITIALIZED
    assert either(Cuda.checkpoint, "Lock", 2**22 + 1) == 304
    assert (
        either(lambda cu, pid: cu.code("cuCheckpointProcessGetState", pid, None), either.pid) == 1
    )


def test_the_api_and_the_command_share_one_state(app):
    buffers = fill(app)
    assert app(Cuda.checkpoint, "Lock", app.pid) == 0
    assert status(app)["state"] == "locked"
    gpuckpt("suspend", app.pid)
    assert app(Cuda.checkpoint, "Restore", app.pid) == 0
    assert gpuckpt("resume", app.pid)["state"] == "running"
    assert app(Cuda.checkpoint, "Restore", app.pid) == ILLEGAL_STATE
    assert intact(app, buffers)


def test_a_lock_that_times_out_leaves_the_process_running(app):
    app(Cuda.spin, 1.0)
    assert app(Cuda.checkpoint, "Lock", app.pid, 50) == support.NOT_READY
    assert app(Cuda.checkpoint_state, app.pid) == (0, RUNNING)


def test_arguments_that_the_fast_path_lacks_are_refused(app):
    gpuckpt("suspend", app.pid, "--keep-context")
    custom = [0, 0, 0, 0, 8, *[0] * 11]
    code = app(lambda cu: cu.code("cuCheckpointProcessRestore", os.getpid(), ints(*custom)))
    assert code == support.NOT_SUPPORTED
    assert status(app)["state"] == "suspended"

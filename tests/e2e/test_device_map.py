"""Coming back on another GPU."""

import ctypes

import pytest

from tests.support import INVALID_VALUE, cycle, fill, intact, sim
from tools.devkit import product
from tools.devkit.cuda import Cuda
from tools.devkit.product import gpuckpt

pytestmark = pytest.mark.sim


def card(cu):
    uuid = ctypes.create_string_buffer(16)
    cu.cuDeviceGetUuid_v2(uuid, 0)
    return uuid.raw[0] - 0xA0


def test_wrong_maps_can_be_retried_and_a_right_one_gets_past_a_full_gpu(fill_gpu, app):
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    fill_gpu()
    for pairs, cause in [
        ("0=9", "no GPU"),
        ("0=3", "different types"),
        ("1=2", "GPU 0"),
        ("0=0", "are free"),
    ]:
        refused = product.run("resume", app.pid, "--device-map", pairs)
        assert (
            refused.returncode == 1
            and cause in refused.stderr
            and "can be resumed" in refused.stderr
        )
    assert product.run("resume", app.pid, "--device-map", "0:2").returncode == 2
    assert app(sim, "Calls", "cuCheckpointProcessRestore") == 0
    gpuckpt("resume", app.pid, "--device-map", " 0 = GPU-A2A2A2A2-A2A2-A2A2-A2A2-A2A2A2A2A2A2\r")
    cycle(app)
    assert app(card) == 2 and intact(app, buffers)


def test_a_map_that_the_driver_turns_down_harms_nothing(app):
    gpuckpt("suspend", app.pid)
    app(sim, "Fail", "cuCheckpointProcessRestore", 1, INVALID_VALUE)
    assert product.run("resume", app.pid, "--device-map=0=1").returncode == 1
    gpuckpt("resume", app.pid, "--device-map=0=1")
    assert app(card) == 1


def test_a_context_that_was_kept_cannot_move(app):
    gpuckpt("suspend", app.pid, "--keep-context")
    assert "not with --keep-context" in product.run("resume", app.pid, "--device-map=0=1").stderr


def test_the_drivers_api_takes_a_map(either):
    def restore(cu, places):
        pairs = bytes(0xA0 + card for pair in enumerate(places) for card in pair for _ in range(16))
        address = ctypes.cast(pairs, ctypes.c_void_p).value
        return cu.code(
            "cuCheckpointProcessRestore", pid, (ctypes.c_uint64 * 8)(address, len(places))
        )

    pid, buffers = either.pid, fill(either)
    assert [either(Cuda.checkpoint, action, pid) for action in ("Lock", "Checkpoint")] == [0, 0]
    assert [either(restore, places) for places in ([3, 1, 2, 0], [2, 1, 0, 3])] == [
        INVALID_VALUE,
        0,
    ]
    assert either(Cuda.checkpoint, "Unlock", pid) == 0
    assert either(card) == 2 and intact(either, buffers)

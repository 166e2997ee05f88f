"""A step that fails is undone."""

import json

import pytest

from tests.support import (
    ILLEGAL_ADDRESS,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    UNKNOWN,
    cycle,
    fill,
    intact,
    sim,
    status,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

pytestmark = pytest.mark.sim


@pytest.mark.parametrize(
    ("call", "nth", "phase"),
    [
        ("cuCtxSynchronize", 1, "drain"),
        ("cuMemHostRegister_v2", 1, "copy_out"),
        ("cuStreamCreate", 1, "copy_out"),
        ("cuMemcpyDtoHAsync_v2", 3, "copy_out"),
        ("cuEventRecord", 2, "copy_out"),
        ("cuEventSynchronize", 2, "copy_out"),
        ("cuMemUnmap", 2, "unmap"),
        ("cuCheckpointProcessLock", 1, "driver_lock"),
        ("cuCheckpointProcessCheckpoint", 1, "driver_checkpoint"),
    ],
)
def test_a_failed_suspend_leaves_the_process_running(app, call, nth, phase):
    buffers = fill(app)
    app(sim, "Fail", call, nth, UNKNOWN)
    failed = product.run("suspend", app.pid)
    line = f"{phase} failed: {call} returned CUDA_ERROR_UNKNOWN (999). The process runs on"
    assert (failed.returncode, failed.stderr) == (1, f"gpuckpt: process {app.pid}: {line}\n")
    assert status(app)["last_error"] == line
    assert intact(app, buffers)
    cycle(app)
    assert intact(app, buffers)


@pytest.mark.parametrize(
    ("call", "nth"),
    [
        ("cuCheckpointProcessUnlock", 1),
        ("cuCtxSetLimit", 1),
        ("cuMemHostRegister_v2", 1),
        ("cuMemCreate", 2),
        ("cuMemMap", 3),
        ("cuMemSetAccess", 2),
        ("cuMemcpyHtoDAsync_v2", 5),
        ("cuStreamSynchronize", 1),
    ],
)
def test_a_failed_resume_holds_nothing_and_can_be_repeated(app, call, nth):
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    objects = app(sim, "Objects")
    app(sim, "Fail", call, nth, OUT_OF_MEMORY)
    failed = product.run("resume", app.pid)
    assert failed.returncode == 1 and "can be resumed" in failed.stderr
    assert (status(app)["state"], app(sim, "UsedBytes")) == ("suspended", 0)
    assert app(sim, "Objects") == objects
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_a_gpu_without_room_for_a_stream_is_copied_on_the_legacy_one(app):
    buffers = fill(app)
    for command in ("suspend", "resume"):
        app(sim, "Fail", "cuStreamCreate", 1, OUT_OF_MEMORY)
        gpuckpt(command, app.pid)
    assert intact(app, buffers)


def test_a_copy_across_neighbours_that_the_driver_refuses_goes_in_pieces(app):
    buffers = app(Cuda.filled, 2 * MiB, 2 * MiB)
    for copy in ("cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2"):
        app(sim, "Fail", copy, 1, INVALID_VALUE)
    cycle(app)
    assert app(sim, "Calls", "cuMemcpyHtoDAsync_v2") == 1 + 2
    assert intact(app, buffers)


def test_a_failed_undo_leaves_the_process_resumable(app):
    buffers = fill(app)
    app(sim, "Fail", "cuCheckpointProcessCheckpoint", 1, UNKNOWN)
    app(sim, "Fail", "cuMemCreate", 2, OUT_OF_MEMORY)
    assert "is suspended, and can be resumed" in product.run("suspend", app.pid).stderr
    cycle(app)
    assert intact(app, buffers)


def test_a_failure_of_the_drivers_restore_is_reported_as_harm(app):
    gpuckpt("suspend", app.pid)
    app(sim, "Fail", "cuCheckpointProcessRestore", 1, OUT_OF_MEMORY)
    failed = product.run("resume", app.pid, "--json")
    error = json.loads(failed.stdout)["error"]
    assert (failed.returncode, error["harmed"], error["cuda_error"]) == (3, True, OUT_OF_MEMORY)
    assert app(Cuda.checkpoint_state, app.pid) == (0, 3)


def test_the_simulated_driver_poisons_memory_and_faults_on_unmapped_ranges(start):
    def misuse(cu):
        (old,) = cu.filled(2 * MiB)
        cu.cuMemFree_v2(old.address)
        fresh = cu.read(cu.get("cuMemAlloc_v2", 2 * MiB), 8)
        cu.fill(old.address, 4 * MiB, 1)
        return fresh, cu.code("cuCtxSynchronize")

    assert start(preload=False)(misuse) == (b"\xdb" * 8, ILLEGAL_ADDRESS)

"""What the driver's checkpoint cannot handle is refused before any memory moves."""

import ctypes
import shutil

import pytest

from tests.support import (
    NOT_SUPPORTED,
    UNKNOWN,
    complaint,
    cycle,
    fill,
    intact,
    refusal,
    sim,
    status,
)
from tools.devkit.cuda import MiB, ints
from tools.devkit.product import gpuckpt

pytestmark = pytest.mark.sim
MANAGED, NOWHERE, ON_A_DEVICE = 2, 0, 1


def from_a_managed_pool(cu, size, location):
    pool = cu.get("cuMemPoolCreate", ints(MANAGED, 0, location, 0, *[0] * 18))
    return cu.get("cuMemAllocFromPoolAsync", size, pool, 0)


def assert_refused_unless_it_keeps_its_context(app, cause):
    buffers = fill(app)
    said = refusal(app)
    assert cause in said and "--keep-context" in said and said.endswith("The process runs on\n")
    assert app(sim, "Calls", "cuMemcpyDtoHAsync_v2") == 0
    cycle(app, "--keep-context")
    assert intact(app, buffers)


@pytest.mark.parametrize("mode", ["mig", "mps"])
def test_a_gpu_that_is_shared_by_mig_or_mps(start, mode):
    assert_refused_unless_it_keeps_its_context(start(SIMCUDA_MODE=mode), mode.upper())


@pytest.mark.parametrize("size", [512, 4 * MiB])
@pytest.mark.parametrize("location", [NOWHERE, ON_A_DEVICE])
def test_memory_from_a_managed_pool(app, size, location):
    address = app(from_a_managed_pool, size, location)
    assert_refused_unless_it_keeps_its_context(app, "managed memory")
    app(lambda cu: cu.cuMemFree_v2(address))
    cycle(app)


@pytest.mark.parametrize("function", ["cuLibraryGetManaged", "cuModuleGetGlobal_v2"])
def test_a_managed_variable_until_its_module_is_gone(app, function):
    app(lambda cu: cu.get("cuModuleGetGlobal_v2", 0, 1, b"plain"))
    app(lambda cu: cu.get(function, 0, 1, b"managed"))
    assert_refused_unless_it_keeps_its_context(app, "__managed__")
    app(lambda cu: cu.cuDevicePrimaryCtxReset_v2(0) or cu._modules.clear() or cu.start())
    app(lambda cu: cu.get("cuModuleGetGlobal_v2", 0, 1, b"plain"))
    cycle(app)


@pytest.fixture
def with_cupti(app, build, tmp_path):
    library = shutil.copy(build("plugin", shared=True), tmp_path / "libcupti.so.13")
    app(lambda cu: ctypes.CDLL(library) and None)
    return app


def test_an_active_profiler_and_not_one_that_is_only_loaded(with_cupti):
    with_cupti(sim, "Fail", "cuCheckpointProcessLock", 1, NOT_SUPPORTED)
    assert_refused_unless_it_keeps_its_context(with_cupti, "CUPTI profiler")
    cycle(with_cupti)


def test_a_profiler_that_is_linked_in_is_named_after_the_copy(app):
    app(sim, "Fail", "cuCheckpointProcessLock", 1, NOT_SUPPORTED)
    assert "CUPTI profiler" in complaint("suspend", app.pid)


def test_a_trial_lock_that_cannot_be_lifted_leaves_the_process_to_a_resume(with_cupti):
    buffers = fill(app := with_cupti)
    app(sim, "FailFrom", "cuCheckpointProcessUnlock", 1, UNKNOWN)
    assert "is locked" in complaint("suspend", app.pid)
    app(sim, "Fail", "cuCheckpointProcessUnlock", 0, 0)
    assert gpuckpt("resume", app.pid)["state"] == "running" and intact(app, buffers)


def test_a_device_map_on_a_driver_that_would_ignore_it(start):
    app = start(SIMCUDA_MODE=570)
    gpuckpt("suspend", app.pid)
    assert "older than 580" in complaint("resume", app.pid, "--device-map", "0=2")
    assert status(app)["cuda_state"] == 2 and gpuckpt("resume", app.pid)["state"] == "running"

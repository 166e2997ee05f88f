"""The application's own virtual memory is on the fast path, behind handles that stay valid."""

import ctypes

import pytest

from tests import support
from tests.support import cycle, failing, intact, left_to_driver, sim, status
from tools.devkit import product
from tools.devkit.cuda import Buffer, Cuda, MiB, ints
from tools.devkit.product import gpuckpt

SIZE = 6 * MiB


def mapped_and_filled(cu, seed=1, **options):
    handle = cu.create(SIZE, **options)
    buffer = cu.fill(cu.map(cu.reserve(SIZE), SIZE, handle), SIZE, seed)
    cu.cuCtxSynchronize()
    return handle, buffer


def access(cu, address, device=0):
    return cu.get("cuMemGetAccess", ints(1, device), address)


def test_aliases_still_share_their_bytes_and_are_saved_once(app):
    handle, first = app(mapped_and_filled)
    second = first._replace(address=app(lambda cu: cu.map(cu.reserve(SIZE), SIZE, handle)))
    cycle(app)
    assert status(app)["last_suspend"]["bytes"] == SIZE
    assert intact(app, [first, second])
    app(Cuda.fill, second.address, SIZE, 2)
    assert intact(app, [first._replace(seed=2)])


def test_an_unmapped_handle_keeps_its_bytes(app):
    handle, buffer = app(mapped_and_filled)
    app(lambda cu: cu.cuMemUnmap(buffer.address, SIZE))
    cycle(app)
    (seen,) = gpuckpt("inspect", app.pid)["allocations"]
    assert (seen["kind"], seen["address"], seen["size"]) == ("handle", 0, SIZE)
    app(Cuda.map, buffer.address, SIZE, handle)
    assert intact(app, [buffer])


def test_a_released_handle_lives_as_long_as_its_mapping_and_can_be_retained(app):
    handle, buffer = app(mapped_and_filled)
    app(lambda cu: cu.cuMemRelease(handle))
    cycle(app)
    assert app(Cuda.get, "cuMemRetainAllocationHandle", buffer.address + 8) == handle
    app(lambda cu: cu.cuMemUnmap(buffer.address, SIZE))
    app(Cuda.map, buffer.address, SIZE, handle)
    assert intact(app, [buffer])
    app(lambda cu: (cu.cuMemRelease(handle), cu.cuMemUnmap(buffer.address, SIZE)))
    assert status(app)["tracked_bytes"] == 0
    assert app(Cuda.code, "cuMemRelease", handle) == support.INVALID_VALUE


@pytest.mark.parametrize("flags", [0, 1])
def test_read_only_and_inaccessible_ranges_stay_so(app, flags):
    _, buffer = app(mapped_and_filled)
    app(lambda cu: cu.cuMemSetAccess(buffer.address, SIZE, ints(1, 0, flags), 1))
    cycle(app)
    assert app(access, buffer.address) == flags
    app(lambda cu: cu.cuMemSetAccess(buffer.address, SIZE, ints(1, 0, 1), 1))
    assert intact(app, [buffer])


def test_an_application_that_sleeps_by_itself_can_be_cycled_awake_or_asleep(app):
    def wake(cu, base, seed):
        handles = [cu.create(SIZE) for _ in range(3)]
        for index, handle in enumerate(handles):
            cu.cuMemMap(base + index * SIZE, SIZE, 0, handle, 0)
        cu.cuMemSetAccess(base, 3 * SIZE, ints(1, 0, 3), 1)
        return handles, cu.fill(base, 3 * SIZE, seed)

    def sleep(cu, base, handles):
        cu.cuMemUnmap(base, 3 * SIZE)
        for handle in handles:
            cu.cuMemRelease(handle)

    base = app(Cuda.reserve, 8 * SIZE)
    for seed in (1, 2):
        handles, buffer = app(wake, base, seed)
        cycle(app)
        assert intact(app, [buffer])
        app(sleep, base, handles)
        cycle(app)
        assert status(app)["last_suspend"]["bytes"] == 0


def test_a_handle_keeps_its_properties_and_can_be_exported_after_a_cycle(app):
    def properties(cu, handle):
        prop = ints(*[0] * 8)
        cu.cuMemGetAllocationPropertiesFromHandle(prop, handle)
        return list(prop)

    handle, buffer = app(lambda cu: mapped_and_filled(cu, handle_types=1))
    before = app(properties, handle)
    cycle(app)
    assert app(properties, handle) == before and before[:4] == [1, 1, 1, 0]
    assert left_to_driver(app) == {}

    descriptor = app(Cuda.get, "cuMemExportToShareableHandle", handle, 1, 0)
    assert left_to_driver(app) == {"exported": SIZE}
    assert "shares GPU memory" in support.refusal(app)
    cycle(app, "--keep-context")
    imported = app(Cuda.get, "cuMemImportFromShareableHandle", descriptor, 1)
    alias = app(lambda cu: cu.map(cu.reserve(SIZE), SIZE, imported))
    assert left_to_driver(app) == {}
    cycle(app)
    app(Cuda.fill, alias, SIZE, 5)
    assert intact(app, [buffer._replace(seed=5)])


def test_memory_outlives_its_context_and_is_still_moved(app):
    _, buffer = app(mapped_and_filled)
    app(lambda cu: cu.cuDevicePrimaryCtxRelease_v2(0))
    cycle(app, "--keep-context")
    active = ctypes.c_int()
    assert (
        app(
            lambda cu: (
                cu.cuDevicePrimaryCtxGetState(0, ints(0), ctypes.byref(active)) or active.value
            )
        )
        == 0
    )
    app(lambda cu: cu._modules.clear() or cu.start())
    assert intact(app, [buffer])


@pytest.mark.sim
def test_a_handle_on_the_host_stays_where_it_is(app):
    handle = app(lambda cu: cu.get("cuMemCreate", SIZE, ints(1, 0, 3, 0, 0, 0, 0, 0), 0))
    buffer = app(lambda cu: cu.fill(cu.map(cu.reserve(SIZE), SIZE, handle), SIZE, 1))
    cycle(app)
    assert status(app)["last_suspend"]["bytes"] == 0
    assert intact(app, [buffer])


@pytest.mark.sim
def test_another_devices_access_comes_back(app):
    _, buffer = app(mapped_and_filled)
    app(lambda cu: cu.cuMemSetAccess(buffer.address, SIZE, ints(1, 1, 1), 1))
    cycle(app)
    app(Cuda.start, 1)
    assert app(access, buffer.address, 1) == 1 and intact(app, [buffer])


@pytest.mark.sim
def test_a_handle_that_backs_an_array_stays_with_the_driver(app):
    handle = app(Cuda.create, SIZE)
    cycle(app)
    app(lambda cu: cu.cuMemMapArrayAsync((ctypes.c_uint64 * 12)(*[0] * 7, 1, handle), 1, 0))
    assert left_to_driver(app) == {"array": SIZE}


@pytest.mark.sim
@pytest.mark.parametrize(
    ("command", "call"),
    [
        *(("suspend", call) for call in ("Map", "SetAccess", "Unmap", "Release")),
        *(("resume", call) for call in ("Map", "SetAccess", "Unmap", "Create")),
    ],
)
def test_a_failure_among_aliases_and_windows_loses_and_leaks_nothing(app, command, call):
    def build(cu):
        (aliased, first), (_, second) = mapped_and_filled(cu), mapped_and_filled(cu, 2)
        cu.cuMemSetAccess(second.address, SIZE, ints(1, 0, 1), 1)
        return [first, second, Buffer(cu.map(cu.reserve(SIZE), SIZE, aliased, 1), SIZE, 1)]

    buffers = app(build)
    assert intact(app, buffers)
    before = app(sim, "Objects"), app(sim, "UsedBytes")
    if command == "resume":
        gpuckpt("suspend", app.pid)
    # A suspend's first unmap would leave nothing half done.
    nth = 2 if (command, call) == ("suspend", "Unmap") else 1
    assert failing(app, nth, lambda: product.run(command, app.pid), f"cuMem{call}")[1]
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)
    assert (app(sim, "Objects"), app(sim, "UsedBytes")) == before

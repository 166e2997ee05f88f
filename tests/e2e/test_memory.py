"""Remappable memory behaves as the driver's own. Tests on `either` pin the driver's side too."""

import ctypes
import struct

import pytest

from tests import support
from tests.support import SIZES, TRACKED, cycle, end_capture, fill, in_thread, intact, sim, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, KiB, MiB
from tools.devkit.product import gpuckpt


def try_allocate(cu, size):
    return cu.code("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size)


def test_the_check_of_every_byte_sees_one_wrong_bit(either):
    buffers = fill(either)
    last = buffers[-1].address + buffers[-1].size - 1
    either(lambda cu: cu.cuMemcpyHtoD_v2(last, bytes([cu.read(last, 1)[0] ^ 1]), 1))
    assert either(Cuda.wrong_words, buffers) == 1


def test_wrong_calls_get_the_drivers_codes(either):
    def calls(cu):
        (buffer,) = cu.filled(4 * MiB)
        codes = [try_allocate(cu, size) for size in (0, 1 << 40, 2**64 - 1)]
        codes.append(cu.code("cuMemAlloc_v2", None, 4 * MiB))
        codes.append(cu.code("cuMemFree_v2", buffer.address + 512))
        cu.cuCtxSetCurrent(0)
        codes.append(try_allocate(cu, 4 * MiB))
        return codes + [cu.code("cuMemFree_v2", buffer.address) for _ in range(2)]

    assert either(calls) == [1, 2, 2, 1, 1, support.INVALID_CONTEXT, 0, 1]


def test_pitched_memory_has_the_drivers_pitch(either):
    def allocate(cu, width, element):
        address, pitch = ctypes.c_uint64(), ctypes.c_size_t()
        outputs = ctypes.byref(address), ctypes.byref(pitch)
        return cu.code("cuMemAllocPitch_v2", *outputs, width, 4096, element), pitch.value

    assert [either(allocate, width, 4) for width in (8, 1000, 1025)] == [
        (0, 512),
        (0, 1024),
        (0, 1536),
    ]
    assert either(allocate, 1000, 3)[0] == support.INVALID_VALUE


def test_pitched_memory_is_tracked(app):
    address = app(lambda cu: cu.get("cuMemAllocPitch_v2", (ctypes.c_size_t * 1)(), 1000, 4096, 4))
    buffer = app(Cuda.fill, address, 4 * MiB, 9)
    cycle(app)
    assert status(app)["last_resume"]["bytes"] == 4 * MiB
    assert intact(app, [buffer])


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_free_waits_for_the_work_that_uses_the_memory(either, asynchronous):
    def free_in_use(cu):
        (buffer,), stream = cu.filled(8 * MiB), cu.stream()
        cu.cuCtxSynchronize()
        cu.spin(0.1, stream)
        cu.fill(buffer.address, buffer.size, 2, stream)
        if asynchronous:
            cu.cuMemFreeAsync(buffer.address, stream)
        else:
            cu.cuMemFree_v2(buffer.address)
            cu.cuStreamQuery(stream)
        return cu.code("cuCtxSynchronize")

    assert either(free_in_use) == 0


@pytest.mark.parametrize("mode", [support.GLOBAL, support.THREAD_LOCAL, support.RELAXED])
@pytest.mark.parametrize("other_thread", [False, True])
def test_allocating_and_freeing_under_a_capture(either, mode, other_thread):
    def under_capture(cu):
        (buffer,), stream = cu.filled(4 * MiB), cu.stream()
        results = []
        for call in (
            lambda: try_allocate(cu, 4 * MiB),
            lambda: cu.code("cuMemFree_v2", buffer.address),
        ):
            cu.cuStreamBeginCapture_v2(stream, mode)
            results += [
                in_thread(cu, call)() if other_thread else call(),
                end_capture(cu, stream)[0],
            ]
        return results

    allowed = mode == support.RELAXED or (mode == support.THREAD_LOCAL and other_thread)
    refused = [support.CAPTURE_UNSUPPORTED, support.CAPTURE_INVALIDATED]
    assert either(under_capture) == ([0, 0] if allowed else refused) * 2


@pytest.mark.alone
def test_a_free_under_a_capture_still_waits_and_releases_by_its_end(either):
    def free_under_capture(cu):
        (buffer,), busy, captured = cu.filled(64 * MiB), cu.stream(), cu.stream()
        cu.spin(0.2, busy)
        before = cu.free_bytes()
        cu.cuStreamBeginCapture_v2(captured, support.RELAXED)
        cu.cuMemFree_v2(buffer.address)
        codes = cu.code("cuStreamQuery", busy), end_capture(cu, captured)[0]
        return codes, cu.free_bytes() - before

    assert either(free_under_capture) == ((0, 0), 64 * MiB)


@pytest.mark.parametrize("end", ["destroy", "reset", "release"])
def test_the_end_of_a_context_frees_its_memory_and_no_other(app, end):
    def two_contexts(cu):
        in_primary = cu.filled(*SIZES)
        created = cu.get("cuCtxCreate_v2", 0, 0)
        in_created = cu.filled(*SIZES, seed=20)
        if end == "destroy":
            cu.cuCtxDestroy_v2(created)
            return in_primary
        cu.cuDevicePrimaryCtxReset_v2(0) if end == "reset" else cu.cuDevicePrimaryCtxRelease_v2(0)
        return in_created

    survivors = app(two_contexts)
    now = status(app)
    assert (now["tracked_bytes"], now["driver_bytes"]) == (TRACKED, 64 * KiB)
    cycle(app)
    assert intact(app, survivors)


def test_a_release_that_is_not_the_last_frees_nothing(app):
    buffers = fill(app)
    app(lambda cu: (cu.start(), cu.cuDevicePrimaryCtxRelease_v2(0)))
    assert status(app)["tracked_bytes"] == TRACKED
    assert intact(app, buffers)


@pytest.mark.sim
def test_the_end_of_a_context_leaves_nothing_in_the_driver(app):
    fill(app)
    app(lambda cu: cu.cuDevicePrimaryCtxReset_v2(0))
    assert (app(sim, "UsedBytes"), app(sim, "Objects")) == (0, 0)


@pytest.mark.sim
def test_memory_that_cannot_be_remapped_stays_with_the_driver(app):
    app(sim, "Fail", "cuMemSetAccess", 1, support.NOT_SUPPORTED)
    buffers = app(Cuda.filled, 4 * MiB)
    left = {"device": 0, "reason": "not_remappable", "count": 1, "bytes": 4 * MiB}
    assert gpuckpt("inspect", app.pid)["left_to_driver"] == [left]
    cycle(app)
    assert intact(app, buffers)


def test_inspect_shows_the_layout_and_what_the_host_uploaded(app):
    def upload(cu):
        small, untouched, odd, large = cu.filled(*SIZES)
        host = ctypes.create_string_buffer(MiB)
        for _ in range(2):
            cu.cuMemcpyHtoD_v2(large.address, host, MiB)
        cu.cuMemcpyHtoDAsync_v2(large.address + MiB, host, 100, cu.stream())
        cu.cuMemcpyHtoDAsync_v2_ptsz(large.address + 4 * MiB, host, 7, 0)
        cu.cuMemcpy(large.address + 8 * MiB, host, 9)
        cu.cuMemcpyHtoD_v2(small.address, host, 9)
        cu.cuMemcpy(untouched.address, large.address, KiB)
        source = struct.pack("QQIQQQQ", 0, 0, 1, ctypes.addressof(host), 0, 0, 16)
        target = struct.pack("QQIQQQQ", 4, 1, 2, 0, odd.address, 0, 512)
        cu.cuMemcpy2D_v2(source + target + struct.pack("QQ", 16, 2))
        cu.cuCtxSynchronize()

    app(upload)
    seen = gpuckpt("inspect", app.pid)
    layout = {
        (a["size"], a["mapped_bytes"]): [(u["offset"], u["size"]) for u in a["uploads"]]
        for a in seen["allocations"]
    }
    assert layout == {
        (2 * MiB, 2 * MiB): [],
        (5 * MiB + 8, 6 * MiB): [(516, 16), (1028, 16)],
        (22 * MiB, 22 * MiB): [(0, MiB + 100), (4 * MiB, 7), (8 * MiB, 9)],
    }
    assert seen["left_to_driver"] == [
        {"device": 0, "reason": "small", "count": 1, "bytes": 64 * KiB}
    ]
    assert "32 B in 2 ranges" in product.run("inspect", app.pid).stdout


def test_a_new_allocation_at_an_old_address_has_its_own_uploads(app):
    def upload(cu, size):
        (buffer,) = cu.filled(4 * MiB)
        cu.cuMemcpyHtoD_v2(buffer.address, bytes(size), size)
        return buffer.address

    app(lambda cu: cu.cuMemFree_v2(upload(cu, 100)))
    app(upload, 10)
    assert gpuckpt("inspect", app.pid)["allocations"][0]["uploads"] == [{"offset": 0, "size": 10}]

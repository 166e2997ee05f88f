"""Marked memory is dropped by a suspend that asks for it."""

import ctypes
import gc

import pytest

import gpuckpt
from tests.sharing import share, share_handle
from tests.support import Array, cycle, intact, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB


class Packed:
    """What DLPack asks for, with 16-bit elements. It cannot be referred to weakly."""

    __slots__ = ("parts",)

    def __init__(self, address, offset, shape, strides):
        numbers = [(ctypes.c_int64 * len(shape))(*values) for values in (shape, strides)]
        words = [address, 2, len(shape) | 4 << 32 | 16 << 40 | 1 << 48]
        tensor = (ctypes.c_uint64 * 8)(*words, *map(ctypes.addressof, numbers), offset)
        self.parts = tensor, numbers, ctypes.c_char_p(b"dltensor")

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        new = ctypes.pythonapi.PyCapsule_New
        new.restype = ctypes.py_object
        return new(self.parts[0], self.parts[2], None)


def allocate(cu, kind, size):
    if kind == "handles":
        start = cu.reserve(size)
        for half in (0, size // 2):
            cu.map(start + half, size // 2, cu.create(size // 2))
        return start
    return cu.get("cuMemAllocAsync", size, 0) if kind == "pool" else cu.get("cuMemAlloc_v2", size)


@pytest.mark.parametrize(
    "settings", [{}, {"GPUCKPT_SKIP": 0, "GPUCKPT_COMPRESS": 0}, {"GPUCKPT_VERIFY": 1}]
)
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("plain", 12 * MiB),
        ("plain", 4096),
        ("pool", 12 * MiB),
        ("pool", 4096),
        ("handles", 12 * MiB),
    ],
)
def test_exactly_the_marked_bytes_come_back_as_zeros_and_only_when_asked(
    start, settings, kind, size
):
    app = start(**settings)
    address, first, end = app(allocate, kind, size), 1001, size - 7
    app(Cuda.fill, address, size, 3)
    before = app(Cuda.read, address, size)
    app(
        lambda cu: (
            gpuckpt.discardable(
                vars(cu).setdefault("cache", Array(address + first, (end - first,)))
            ).size
        )
    )
    assert status(app)["discardable_bytes"] == end - first
    app(lambda cu: (gpuckpt.suspend(), gpuckpt.resume()))
    assert app(Cuda.read, address, size) == before

    away = product.gpuckpt("suspend", app.pid, "--discard")["last_suspend"]
    back = product.gpuckpt("resume", app.pid)["last_resume"]
    assert app(Cuda.read, address, size) == before[:first] + bytes(end - first) + before[end:]
    assert away["discarded_bytes"] == end - first and back["skipped_bytes"] >= size - 4 * MiB


@pytest.mark.parametrize("settings", [{}, {"GPUCKPT_VERIFY": 1}])
def test_a_process_that_is_already_suspended_loses_what_is_marked_by_then(start, settings):
    def mark(cu, offset):
        gpuckpt.discardable(vars(cu).setdefault(offset, Array(buffer.address + offset, (9,))))

    app = start(**settings)
    (buffer,) = app(Cuda.filled, 4 * MiB)
    before = app(Cuda.read, buffer.address, buffer.size)
    app(mark, 3)
    product.gpuckpt("suspend", app.pid)
    product.gpuckpt("suspend", app.pid, "--discard")
    app(mark, 100)
    assert product.gpuckpt("resume", app.pid)["last_resume"]["discarded_bytes"] == 9
    assert app(Cuda.read, buffer.address, buffer.size) == before[:3] + bytes(9) + before[12:]
    app(Cuda.write, buffer.address, before)
    cycle(app)
    assert intact(app, [buffer])


def test_a_mark_ends_when_it_is_lifted_or_its_array_dies_or_its_memory_is_freed(app):
    def marked_after_each_step(cu):
        def marked():
            return gpuckpt.status().json["discardable_bytes"] >> 20

        arrays = [Array(buffer.address, (buffer.size,)) for buffer in buffers]
        marks = list(map(gpuckpt.discardable, arrays))
        seen = [marked()]
        with gpuckpt.discardable(arrays[0]):
            marks[0].lift()
            seen.append(marked())
        seen.append(marked())
        arrays[1].itself = arrays[1]
        del arrays[1]
        gc.collect()
        seen.append(marked())
        cu.cuMemFree_v2(buffers[2].address)
        reused = cu.filled(8 * MiB, seed=9)
        with gpuckpt.suspended(discard=True):
            seen.append(marked())
        return seen, reused

    buffers = app(Cuda.filled, 2 * MiB, 4 * MiB, 8 * MiB)
    seen, reused = app(marked_after_each_step)
    assert seen == [14, 14, 12, 8, 0] and intact(app, buffers[:2] + reused)


def test_the_bytes_of_an_array_are_found_in_any_dense_layout(app):
    def span(cu, make):
        array = make(buffer.address)
        with gpuckpt.discardable(array) as mark:
            return mark.address - buffer.address, mark.size

    (buffer,) = app(Cuda.filled, 4 * MiB)
    for make, expected in [
        (lambda at: Array(at + 8, (3, 5), typestr="<f4"), (8, 60)),
        (lambda at: Array(at, (3, 1, 5), (2, 999, 6), "<V2"), (0, 30)),
        (lambda at: Array(at + 100, (4,), (-8,), "<i8"), (76, 32)),
        (lambda at: Array(at, (), typestr="<c16"), (0, 16)),
        (lambda at: Array(at, (0, 5)), (0, 0)),
        (lambda at: Packed(at, 64, (3, 5), (1, 3)), (64, 30)),
    ]:
        assert app(span, make) == expected
    for make, cause in [
        (lambda at: Array(at, (4,), (2,)), "gaps or repeats"),
        (lambda at: Array(at, (4, 4), (0, 1)), "gaps or repeats"),
        (lambda at: Packed(at, 0, (3, 5), (6, 1)), "gaps or repeats"),
        (lambda at: Array(at + 1, (4 * MiB,)), "not writable GPU memory in one allocation"),
        (lambda at: Array(4096, (8,)), "not writable GPU memory"),
        (lambda at: [1, 2], "neither the CUDA array interface nor DLPack"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            app(span, make)
    with pytest.raises(RuntimeError, match="keep its array in a variable"):
        app(lambda cu: gpuckpt.discardable(Array(buffer.address, (8,))).__enter__())
    assert status(app)["discardable_bytes"] == 0


def test_memory_that_is_read_only_or_borrowed_cannot_be_marked(app, start):
    def try_to_mark(cu, address):
        try:
            return gpuckpt.discardable(vars(cu).setdefault(address, Array(address, (8,)))).size
        except gpuckpt.Error:
            return None

    owner = start()
    read_only = app(lambda cu: cu.map(cu.reserve(2 * MiB), 2 * MiB, cu.create(2 * MiB), access=1))
    for address in (read_only, share(owner, app)[1].address, share_handle(owner, app)[1].address):
        assert app(try_to_mark, address) is None

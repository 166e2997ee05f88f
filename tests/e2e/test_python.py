"""The Python package, and the C header whose functions it calls."""

import ctypes
import gc
import json
import os
import subprocess
import threading

import pytest

import gpuckpt
from tests.sharing import share, share_handle
from tests.support import TRACKED, cycle, fill, intact, sim, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB


def test_a_process_cycles_itself(app, tmp_path):
    def there_and_back(cu):
        away = gpuckpt.suspend(keep_context=True, to=tmp_path / "my images", timeout=5)
        return away, gpuckpt.status(os.getpid()), gpuckpt.resume()

    buffers = fill(app)
    away, asked, back = app(there_and_back)
    assert (away.state, away.pid, away.tracked_bytes) == ("suspended", app.pid, TRACKED)
    assert away.json["context_kept"] and "my images" in asked.json["image_files"][0]
    assert (back.state, back.cycles) == ("running", 1) and intact(app, buffers)


def test_a_process_without_the_library_cycles_another(app, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{product.COMMAND.parent}:{os.environ['PATH']}")
    buffers = fill(app)
    with pytest.raises(KeyError), gpuckpt.suspended(app.pid, to=tmp_path / "--force") as away:
        assert away.state == status(app)["state"] == "suspended"
        with gpuckpt.suspended(app.pid):
            pass
        assert gpuckpt.status(app.pid).state == "suspended"
        raise KeyError
    assert gpuckpt.status(app.pid).state == "running" and intact(app, buffers)
    assert gpuckpt.suspend(app.pid, wake=True, timeout=2.5).wakes and intact(app, buffers)


def test_each_failure_is_an_exception_with_its_cause(start, monkeypatch):
    monkeypatch.setenv("PATH", f"{product.COMMAND.parent}:{os.environ['PATH']}")
    plain = start(preload=False)
    with pytest.raises(
        gpuckpt.Error, match=f"process {plain.pid}: it was started without"
    ) as caught:
        gpuckpt.suspend(plain.pid)
    assert caught.value.pid == plain.pid
    with pytest.raises(gpuckpt.Error, match="expected a process id"):
        gpuckpt.status(-1)
    with pytest.raises(gpuckpt.Error, match="restart it with `gpuckpt run"):
        gpuckpt.suspend()
    with pytest.raises(ValueError, match="timeout"):
        gpuckpt.resume(plain.pid, timeout=0)
    with pytest.raises(RuntimeError, match="Error: process .* it has not started CUDA"):
        start(cuda=False)(lambda cu: gpuckpt.suspend())


def wait_in_python(cu):
    return gpuckpt.resume(wait=60).state


def wait_in_c(cu):
    options = gpuckpt._library.Options(wait_ms=60_000)
    return gpuckpt._library.call("resume", 0, ctypes.byref(options))["state"]


@pytest.mark.alone
@pytest.mark.parametrize("wait", [wait_in_python, wait_in_c])
def test_a_full_gpu_is_its_own_exception_and_can_be_waited_for(fill_gpu, start, wait):
    def refused(cu):
        try:
            gpuckpt.resume()
        except gpuckpt.NoRoomError as error:
            return str(error), error.cuda_error

    buffers = fill(app := start())
    app(lambda cu: gpuckpt.suspend())
    free_gpu = fill_gpu()
    message, code = app(refused)
    assert "coming back needs" in message and "can be resumed" in message and code == 2
    app.send(wait)
    assert not app.is_done(0.5)
    free_gpu()
    assert app.result() == "running" and intact(app, buffers)


def test_a_forked_child_is_pointed_to_its_parent(app):
    def ask_in_a_child(cu):
        if not (child := os.fork()):
            try:
                gpuckpt.status()
            except gpuckpt.Error as error:
                os._exit("give its parent's pid" in str(error))
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert app(ask_in_a_child) == 1


@pytest.mark.sim
def test_a_failed_restore_is_its_own_exception(app):
    app(lambda cu: gpuckpt.suspend())
    app(sim, "Fail", "cuCheckpointProcessRestore", 1, 999)
    with pytest.raises(RuntimeError, match="HarmedError"):
        app(lambda cu: gpuckpt.resume())


def synchronise_on_a_thread(cu, library):
    def work():
        cu.go.wait()
        library.cuCtxSynchronize()

    cu.go, cu.thread = threading.Event(), threading.Thread(target=work)
    cu.thread.start()


def test_a_thread_that_waits_with_the_gil_does_not_bar_the_resume(app):
    def block(cu):
        synchronise_on_a_thread(cu, ctypes.PyDLL("libcuda.so.1"))
        with gpuckpt.suspended():
            cu.go.set()
            cu.thread.join()
        return gpuckpt.status()

    buffers = fill(app)
    assert app(block).cycles == 1 and intact(app, buffers)


def test_a_thread_that_waits_without_the_gil_wakes_nothing(app):
    app(lambda cu: (synchronise_on_a_thread(cu, cu.library), gpuckpt.suspend(), cu.go.set()))
    assert app(lambda cu: (cu.thread.join(1), cu.thread.is_alive())[1])
    assert status(app)["state"] == "suspended"
    app(lambda cu: (gpuckpt.resume(), cu.thread.join()))


def test_the_command_resumes_a_process_whose_gil_is_held_at_the_gate(app):
    product.gpuckpt("suspend", app.pid)
    app.send(lambda cu: ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize())
    assert not app.is_done(0.5) and status(app)["state"] == "suspended"
    product.gpuckpt("resume", app.pid)
    assert app.result() == 0


@pytest.mark.parametrize("suspends_again", [False, True])
def test_a_block_that_uses_the_gpu_does_not_wait_for_itself(app, suspends_again):
    def use(cu):
        with gpuckpt.suspended():
            if suspends_again:
                gpuckpt.suspend()
            return cu.wrong_words(buffers)

    buffers = fill(app)
    assert app(use) == 0 and status(app)["cycles"] == 1


class Array:
    """What the CUDA array interface asks for."""

    def __init__(self, address, shape, strides=None, typestr="|u1"):
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
            "version": 3,
        }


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


def test_a_c_program_makes_the_same_calls(tmp_path):
    program, driver = tmp_path / "api", product.SIMULATED_DRIVER / "libcuda.so.1"
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-I", product.ROOT / "include"]
    source = product.ROOT / "tests/programs/api.c"
    subprocess.run(["cc", *flags, source, "-o", program, product.SHIM, driver], check=True)
    said = subprocess.check_output([program], env=product.environment(True), text=True)
    too_early, away, bad_flag, back, asked = map(json.loads, said.splitlines())
    assert "has not started CUDA" in too_early["error"]["message"]
    assert away["last_suspend"]["discarded_bytes"] == 3 and away["context_kept"]
    assert "does not apply" in bad_flag["error"]["message"]
    assert back["state"] == "running" and (asked["cycles"], asked["discardable_bytes"]) == (1, 0)

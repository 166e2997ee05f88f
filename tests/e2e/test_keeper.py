"""The keeper uploads for a process, which can always do without it."""

import ctypes
import os
import resource
import signal
import socket
import threading
from pathlib import Path

import pytest

from tests.floats import weights
from tests.sharing import (
    Pair,
    export_again,
    import_exported,
    make_exportable,
    try_open,
    write,
)
from tests.support import (
    TRACKED,
    cycle,
    eventually,
    fill,
    intact,
    leave_free,
    of_every_kind,
    sim,
    status,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, IpcHandle, MiB, ints
from tools.devkit.product import gpuckpt


@pytest.fixture
def app(keeper, start):
    return start(GPUCKPT_KEEPER=1)


def by_keeper(app):
    return status(app)["last_resume"]["keeper_bytes"]


def held(keeper):
    return [image["pid"] for image in keeper.status()["images"]]


@pytest.mark.parametrize("flags", [[], ["--keep-context"]])
@pytest.mark.parametrize("chunk", ["4M", "64K"])
def test_it_brings_back_every_kind_of_memory_in_every_form(keeper, start, flags, chunk):
    app = start(GPUCKPT_KEEPER=1, GPUCKPT_VERIFY=1, GPUCKPT_CHUNK_SIZE=chunk)
    buffers = app(of_every_kind) + app(Cuda.filled, 70 * MiB)
    saved = weights("bf16", 4 * MiB) + bytes(2 * MiB) + weights("fp32", 2 * MiB)
    address = app(Cuda.holding, saved)
    assert status(app)["keeper"] == {"enabled": True, "in_use": False, "error": None}
    for seed in range(10, 13):
        buffers[-1] = app(Cuda.fill, buffers[-1].address, 70 * MiB, seed)
        cycle(app, *flags)
        now = status(app)
        back = now["last_resume"]
        assert now["keeper"] == {"enabled": True, "in_use": True, "error": None}
        assert back["keeper_bytes"] == back["verified_bytes"] == now["tracked_bytes"]
        assert back["sent_bytes"] < back["bytes"] - back["skipped_bytes"]
        assert intact(app, buffers) and app(Cuda.read, address, len(saved)) == saved
    assert (
        not now["stock_safe"]
        and "keeper              in use" in product.run("status", app.pid).stdout
    )


def test_a_process_that_has_not_opted_in_is_left_alone(keeper, start):
    buffers = fill(app := start())
    gpuckpt("suspend", app.pid)
    assert held(keeper) == []
    now = gpuckpt("resume", app.pid)
    assert intact(app, buffers) and now["stock_safe"] and not now["keeper"]["enabled"]


def test_an_image_that_shrinks_and_grows_is_never_read_from_stale_pages(app):
    for seed, size in enumerate([200 * MiB, 8 * MiB, 200 * MiB, 260 * MiB]):
        buffers = app(lambda cu, size=size, seed=seed: cu.filled(size, seed=seed + 1))
        cycle(app)
        assert intact(app, buffers) and by_keeper(app) == size
        app(lambda cu, address=buffers[0].address: cu.cuMemFree_v2(address))


def test_without_a_keeper_the_status_says_how_to_get_one(start):
    buffers = fill(app := start(GPUCKPT_KEEPER=1))
    cycle(app)
    assert intact(app, buffers) and by_keeper(app) == 0
    assert "start `gpuckpt keeper`" in status(app)["keeper"]["error"]
    assert "start `gpuckpt keeper`" in product.run("keeper", "status").stderr


def test_a_new_keeper_gets_the_image_from_a_repeated_suspend(keeper, app):
    buffers = fill(app)
    for repeat in (False, True):
        gpuckpt("suspend", app.pid)
        keeper.kill()
        keeper.start()
        if repeat:
            gpuckpt("suspend", app.pid)
        gpuckpt("resume", app.pid)
        assert intact(app, buffers) and by_keeper(app) == TRACKED * repeat


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(b'{"version":"9.0+1","body":7}\n', 'version "9.0+1"'), (b"hello\n", "garbled")],
)
def test_a_keeper_of_another_version_is_done_without(start, runtime_dir, monkeypatch, reply, cause):
    def answer():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.makefile("rb").readline()
                connection.sendall(reply)

    buffers = fill(app := start(GPUCKPT_KEEPER=1))
    runtime_dir.mkdir()
    monkeypatch.chdir(runtime_dir)
    with socket.create_server(f"keeper-{os.geteuid()}.sock", family=socket.AF_UNIX) as listener:
        threading.Thread(target=answer, daemon=True).start()
        cycle(app)
    assert intact(app, buffers) and cause in status(app)["keeper"]["error"]


def test_a_second_keeper_is_refused(keeper):
    second = product.run("keeper")
    assert second.returncode == 1 and "already runs" in second.stderr
    assert keeper.status()["pid"] == keeper.process.pid


def test_a_keeper_that_inherits_the_library_works_without_it(start_keeper, start):
    start_keeper(LD_PRELOAD=product.SHIM)
    buffers = fill(app := start(GPUCKPT_KEEPER=1))
    cycle(app)
    assert intact(app, buffers) and by_keeper(app) == TRACKED


def test_it_drops_the_image_of_a_dead_process_whose_child_lives(keeper, app):
    fill(app)
    gpuckpt("suspend", app.pid)
    child = app(lambda cu: os.fork() or signal.pause())
    try:
        eventually(lambda: keeper.status()["images"][0]["pinned_bytes"] > 0)
        assert held(keeper) == [app.pid]
        app.process.kill()
        eventually(
            lambda: "gpuckpt-image" not in Path(f"/proc/{keeper.process.pid}/maps").read_text()
        )
        assert held(keeper) == []
    finally:
        os.kill(child, signal.SIGKILL)


def test_it_drops_an_image_that_is_given_back_or_written_to_a_file(keeper, start, tmp_path):
    giving, writing = start(GPUCKPT_KEEPER=1, GPUCKPT_KEEP_IMAGE=0), start(GPUCKPT_KEEPER=1)
    buffers = [fill(giving), fill(writing)]
    gpuckpt("suspend", giving.pid, writing.pid)
    assert sorted(held(keeper)) == sorted([giving.pid, writing.pid])
    gpuckpt("resume", giving.pid)
    gpuckpt("suspend", writing.pid, "--to", tmp_path)
    eventually(lambda: held(keeper) == [])
    gpuckpt("resume", writing.pid)
    assert intact(giving, buffers[0]) and intact(writing, buffers[1])


@pytest.mark.alone
def test_the_memory_outlives_the_keeper_and_is_really_released(keeper, start):
    app, watcher = start(GPUCKPT_KEEPER=1), start(preload=False)
    empty = watcher(Cuda.free_bytes)
    kept, freed = app(Cuda.filled, 128 * MiB, 256 * MiB)
    cycle(app)
    app(lambda cu: cu.cuMemFree_v2(freed.address))
    eventually(lambda: 128 * MiB <= empty - watcher(Cuda.free_bytes) < 160 * MiB)
    gpuckpt("suspend", app.pid, "--keep-context")
    assert empty - watcher(Cuda.free_bytes) < 32 * MiB
    gpuckpt("resume", app.pid)
    keeper.kill()
    assert by_keeper(app) == 128 * MiB and intact(app, [kept])
    cycle(app)
    assert intact(app, [kept]) and status(app)["stock_safe"]


def test_thousands_of_allocations_need_few_descriptors(keeper, start, on_gpu):
    count = 4000 if on_gpu else 300
    app = start(GPUCKPT_KEEPER=1)
    buffers = app(Cuda.filled, *[2 * MiB] * count)
    before = len(os.listdir(f"/proc/{app.pid}/fd"))
    resource.prlimit(app.pid, resource.RLIMIT_NOFILE, (before + 64,) * 2)
    # The simulated driver keeps a file for each block that it has exported.
    resource.prlimit(keeper.process.pid, resource.RLIMIT_NOFILE, (200 if on_gpu else 500,) * 2)
    cycle(app)
    assert by_keeper(app) == count * 2 * MiB and intact(app, buffers)
    assert len(os.listdir(f"/proc/{app.pid}/fd")) <= before + 3


def test_its_memory_can_be_shared_afterwards(app, start):
    def take_handle(cu):
        cu.cuIpcGetMemHandle(ctypes.byref(handle := IpcHandle()), allocation.address)
        return bytes(handle)

    (allocation, unshared), mapped = app(Cuda.filled, 4 * MiB, 8 * MiB), app(make_exportable, 3)
    cycle(app)
    assert by_keeper(app) == 18 * MiB
    borrower = start(GPUCKPT_KEEPER=1)
    code, address = borrower(try_open, app(take_handle))
    app(export_again)
    theirs = [allocation._replace(address=address), import_exported(app, borrower, mapped)]
    assert code == 0 and intact(borrower, theirs)

    gpuckpt("suspend", app.pid, borrower.pid)
    gpuckpt("resume", app.pid, borrower.pid)
    assert by_keeper(app) == unshared.size
    for buffer in theirs:
        borrower(write, buffer, 9)
    assert intact(app, [allocation._replace(seed=9), mapped._replace(seed=9), unshared])


def test_processes_that_share_memory_come_back_together(keeper, start):
    pair = Pair(start(GPUCKPT_KEEPER=1), start(GPUCKPT_KEEPER=1))
    for _ in range(2):
        gpuckpt("suspend", *pair.pids)
        assert [s["last_resume"]["keeper_bytes"] for s in gpuckpt("resume", *pair.pids)] == [
            2 * MiB
        ] * 2
        pair.check()


def test_its_memory_answers_as_the_processs_own_does(app):
    def describe(cu):
        answers = []
        for address in (buffer.address, mapped):
            for attribute in (2, 9, 10, 11, 12, 14, 15, 16, 21):
                value = ctypes.c_uint64()
                code = cu.code("cuPointerGetAttribute", ctypes.byref(value), attribute, address)
                answers.append((attribute, code, value.value))
        cu.cuMemGetAllocationPropertiesFromHandle(properties := ints(*[0] * 8), handle)
        return answers, list(properties)

    (buffer,) = app(Cuda.filled, 4 * MiB)
    handle = app(lambda cu: cu.get("cuMemCreate", 2 * MiB, ints(1, 1, 1, 0, 0, 0, 256, 0), 0))
    mapped = app(lambda cu: cu.map(cu.reserve(2 * MiB), 2 * MiB, handle))
    before = app(describe)
    cycle(app)
    assert by_keeper(app) == 6 * MiB and app(describe) == before


@pytest.mark.sim
def test_it_uploads_while_the_driver_restores_and_leaves_the_restore_its_room(
    keeper, start, begin, fill_gpu
):
    app, watcher = start(GPUCKPT_KEEPER=1), start(preload=False)
    buffers = app(Cuda.filled, *[100 * MiB] * 7)
    gpuckpt("suspend", app.pid)
    leave_free(fill_gpu, watcher, 840 * MiB)
    free, restores = watcher(Cuda.free_bytes), app(sim, "Calls", "cuCheckpointProcessRestore")
    app(sim, "Pause", "cuCheckpointProcessRestore", 1)
    command = begin("resume", app.pid)
    eventually(lambda: app(sim, "Calls", "cuCheckpointProcessRestore") > restores)
    eventually(lambda: watcher(Cuda.free_bytes) < free)
    assert watcher(Cuda.free_bytes) >= 512 * MiB
    app(sim, "Pause", "cuCheckpointProcessRestore", 0)
    assert command.wait() == 0 and by_keeper(app) == 700 * MiB and intact(app, buffers)


@pytest.mark.sim
def test_it_follows_a_device_map_and_serves_two_gpus(keeper, start):
    def on_both(cu):
        first = cu.filled(4 * MiB)
        cu.start(1)
        return first, cu.filled(6 * MiB, seed=5)

    app = start(GPUCKPT_KEEPER=1)
    first, second = app(on_both)
    for flags, expected in [([], 10), (["--device-map", "0=1,1=0"], 10), (["--device-map=0=2"], 4)]:
        gpuckpt("suspend", app.pid)
        assert gpuckpt("resume", app.pid, *flags)["last_resume"]["keeper_bytes"] == expected * MiB
    assert "no context on GPU-a2" in status(app)["keeper"]["error"]
    assert intact(app, second)
    app(Cuda.start)
    assert intact(app, first)

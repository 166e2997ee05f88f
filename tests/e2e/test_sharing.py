"""Memory that other processes and devices reach."""

import os

import pytest

from tests import support
from tests.sharing import SIZE, export, share, try_open, write
from tests.support import cycle, fill, intact, left_to_driver, refusal, status
from tools.devkit.cuda import Cuda, KiB, MiB, ints
from tools.devkit.product import gpuckpt


@pytest.mark.parametrize("preload", [True, False])
@pytest.mark.parametrize("size", [64 * KiB, SIZE])
def test_two_processes_see_each_others_writes(start, preload, size):
    owner, borrower = start(preload), start(preload)
    ours, theirs = share(owner, borrower, size)
    assert intact(borrower, [theirs])
    borrower(write, theirs, 7)
    assert intact(owner, [ours._replace(seed=7)])
    assert borrower(Cuda.code, "cuIpcCloseMemHandle", theirs.address) == 0
    assert borrower(Cuda.code, "cuIpcCloseMemHandle", theirs.address) != 0


def test_a_process_cannot_open_its_own_handle(either):
    assert either(try_open, either(export)[1])[0] == support.INVALID_CONTEXT


def test_opens_are_counted_and_a_handle_survives_the_owners_cycle(start):
    owner, borrower = start(), start()
    buffer, handle = owner(export)
    gpuckpt("suspend", owner.pid)
    borrower.send(try_open, handle)
    assert not borrower.is_done(wait=0.2)
    gpuckpt("resume", owner.pid)
    _, address = borrower.result()
    assert borrower(try_open, handle) == (0, address)
    assert borrower(Cuda.code, "cuMemFree_v2", address) == support.INVALID_VALUE
    borrower(lambda cu: cu.cuIpcCloseMemHandle(address))
    assert intact(borrower, [buffer._replace(address=address)])


def test_the_handle_of_freed_memory_does_not_open_its_successor(start):
    owner, borrower = start(), start()
    buffer, handle = owner(export)
    owner(lambda cu: cu.cuMemFree_v2(buffer.address))
    owner(export)
    assert borrower(try_open, handle)[0] == 400


@pytest.mark.parametrize("end", ["close", "exit", "context"])
def test_shared_memory_stays_on_the_gpu_until_the_sharing_ends(start, end):
    owner, borrower = start(), start()
    private, (ours, theirs) = fill(owner), share(owner, borrower)
    assert (left_to_driver(owner)["exported"], left_to_driver(borrower)) == (
        6 * MiB,
        {"imported": 6 * MiB},
    )
    for process in (owner, borrower):
        assert "--keep-context" in refusal(process)
    gpuckpt("suspend", owner.pid, "--keep-context")
    borrower(write, theirs, 7)
    gpuckpt("resume", owner.pid)

    if end == "exit":
        borrower.process.kill()
        borrower.process.wait()
    elif end == "close":
        borrower(lambda cu: cu.cuIpcCloseMemHandle(theirs.address))
    else:
        borrower(lambda cu: cu.cuDevicePrimaryCtxReset_v2(0))
    cycle(owner)
    assert intact(owner, [*private, ours._replace(seed=7)])


def test_with_remapping_off_a_plain_process_can_borrow(start):
    owner, borrower = start(GPUCKPT_REMAP="off"), start(preload=False)
    buffers = fill(owner)
    handle = owner(Cuda.create, 2 * MiB)
    cycle(owner)
    assert set(left_to_driver(owner)) == {"remap_off"} and status(owner)["tracked_bytes"] == 0
    owner(lambda cu: cu.cuMemRelease(handle))
    assert intact(owner, buffers) and intact(borrower, [share(owner, borrower)[1]])


def test_a_preloaded_process_borrows_from_a_plain_one_and_is_not_checkpointed(start):
    owner, borrower = start(preload=False), start()
    _, theirs = share(owner, borrower)
    assert intact(borrower, [theirs]) and "shares GPU memory" in refusal(borrower)
    borrower(lambda cu: cu.cuIpcCloseMemHandle(theirs.address))
    assert left_to_driver(borrower) == {}


def peer_flags(cu, buffer):
    return cu.get("cuPointerGetAttribute", 16, buffer.address)


@pytest.mark.sim
def test_peer_access_is_followed_and_comes_back(either):
    def filled_on_first_device(cu, owner):
        cu.cuCtxPushCurrent_v2(owner)
        (buffer,) = cu.filled(4 * MiB)
        cu.cuCtxSynchronize()
        cu.cuCtxPopCurrent_v2(None)
        return buffer

    owner = either(lambda cu: cu.context)
    before = either(filled_on_first_device, owner)
    either(Cuda.start, 1)
    assert either(peer_flags, before) == 0
    either(lambda cu: cu.cuCtxEnablePeerAccess(owner, 0))
    buffers = [before, either(filled_on_first_device, owner)]
    for action in ("Lock", "Checkpoint", "Restore", "Unlock"):
        assert either(Cuda.checkpoint, action, either.pid) == 0
    assert intact(either, buffers)
    either(lambda cu: cu.cuCtxDisablePeerAccess(owner))
    assert [either(peer_flags, buffer) for buffer in buffers] == [0, 0]


@pytest.mark.sim
@pytest.mark.parametrize("copy", ["cuMemcpy", "cuMemcpyAsync", "cuMemcpyDtoD_v2"])
def test_a_plain_copy_between_devices_needs_no_peer_access(either, copy):
    def across(cu):
        (source,) = cu.filled(4 * MiB, seed=3)
        cu.cuCtxSynchronize()
        cu.start(1)
        (target,) = cu.filled(4 * MiB)
        codes = [cu.code(copy, target.address, source.address, n * MiB, 0) for n in (4, 40)]
        return codes, cu.wrong_words([target._replace(seed=3)])

    assert either(across) == ([0, support.INVALID_VALUE], 0)


def test_sync_memops_reaches_the_context(app):
    (buffer,) = app(Cuda.filled, SIZE)
    app(lambda cu: cu.cuPointerSetAttribute(ints(1), 6, buffer.address))
    assert app(Cuda.get, "cuCtxGetFlags") & 0x80


def test_an_open_rdma_device_is_refused_unless_overridden(start, tmp_path):
    (device := tmp_path / "dev/infiniband/uverbs0").parent.mkdir(parents=True)
    app, told = start(), start(GPUCKPT_IGNORE_RDMA=1)
    for process in (app, told):
        process(lambda cu: os.open(device, os.O_CREAT))
    assert f"{device} open" in refusal(app, "--keep-context")
    cycle(app, "--keep-context", "--ignore-rdma")
    cycle(told, "--keep-context")


def multicast(cu):
    handles = cu.get("cuMulticastCreate", 0), cu.create(2 * MiB)
    cu.cuMulticastBindMem(handles[0], 0, handles[1], 0, 2 * MiB, 0)
    return [("cuMemRelease", handle) for handle in handles]


def fabric(cu):
    handle = cu.create(2 * MiB, handle_types=8)
    cu.get("cuMemExportToShareableHandle", handle, 8, 0)
    return [("cuMemRelease", handle)]


def dma_buf(cu):
    (buffer,) = cu.filled(SIZE)
    cu.get("cuMemGetHandleForAddressRange", buffer.address, 4096, 1, 0)
    return [("cuMemFree_v2", buffer.address)]


def graphics(cu):
    return [("cuGraphicsUnregisterResource", cu.get("cuGraphicsGLRegisterBuffer", 1, 0))]


def managed(cu):
    return [("cuMemFree_v2", cu.get("cuMemAllocManaged", SIZE, 1))]


@pytest.mark.sim
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (multicast, "NCCL_NVLS_ENABLE=0"),
        (fabric, "fabric handle"),
        (dma_buf, "exported GPU memory to another device"),
        (graphics, "graphics API"),
        (managed, "managed memory"),
    ],
)
def test_state_that_cannot_move_is_refused_until_it_is_gone(app, make, words):
    buffers, undo = fill(app), app(make)
    assert words in refusal(app)
    if make is managed:
        cycle(app, "--keep-context")
    else:
        assert words in refusal(app, "--keep-context")
    assert [app(Cuda.code, *call) for call in undo] == [0] * len(undo)
    cycle(app)
    assert intact(app, buffers)

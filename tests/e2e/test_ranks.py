"""What tensor-parallel ranks do: share host memory from cuMemCreate, and probe for multicast."""

import ctypes
import faulthandler
import itertools
import os
import signal
import socket
import threading
import time

import pytest

from tests.sharing import share, write
from tests.support import NOT_SUPPORTED, eventually, failing, intact, refusal, status, survived
from tools.devkit.cuda import Buffer, Cuda, KiB, MiB, ints
from tools.devkit.product import gpuckpt

SIZE, HOST_NUMA, DESCRIPTOR, FABRIC = 4 * MiB, 3, 1, 8
# The simulated driver lets the CPU in only at an address that the program has asked for.
HOST_ADDRESS = 0x5000_0000_0000
POOL_HANDLE_TYPES, FABRIC_SUPPORTED, MULTICAST_SUPPORTED = 119, 128, 132


def map_on_host(cu, hint=HOST_ADDRESS):
    """As NCCL does: for the rank's GPU, and for the CPU."""
    address, device = cu.get("cuMemAddressReserve", SIZE, 0, hint, 0), cu.get("cuCtxGetDevice")
    cu.cuMemMap(address, SIZE, 0, cu.handle, 0)
    for location in ((1, device), (HOST_NUMA, 0)):
        cu.cuMemSetAccess(address, SIZE, ints(*location, 3), 1)
    if hint:
        cu.word = ctypes.c_uint64.from_address(address)
    return Buffer(address, SIZE, 1)


def create_on_host(cu, hint=HOST_ADDRESS):
    cu.handle = cu.get("cuMemCreate", SIZE, ints(1, DESCRIPTOR, HOST_NUMA, 0, 0, 0, 0, 0), 0)
    write(cu, buffer := map_on_host(cu, hint), 1)
    return buffer


def share_on_host(owner, borrower):
    def send(cu):
        descriptor = cu.get("cuMemExportToShareableHandle", cu.handle, DESCRIPTOR, 0)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.connect(name)
            socket.send_fds(connection, [b"."], [descriptor])
        os.close(descriptor)

    def listen(cu):
        cu.listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        cu.listener.bind(name)

    def receive(cu):
        (descriptor,) = socket.recv_fds(cu.listener, 1, 1)[1]
        cu.handle = cu.get("cuMemImportFromShareableHandle", descriptor, DESCRIPTOR)
        os.close(descriptor)
        return map_on_host(cu)

    name, ours = f"\0ranks-{owner.pid}", owner(create_on_host)
    borrower(listen)
    owner(send)
    return ours, borrower(receive)


def check_is_shared(ranks, views, seed):
    """Both have the data of the seed before, and see what the second writes."""
    for rank, view in zip(ranks, views, strict=True):
        assert intact(rank, [view._replace(seed=seed - 1)])
    ranks[1](write, views[1], seed)
    assert intact(ranks[0], [views[0]._replace(seed=seed)])
    assert ranks[0](lambda cu: cu.word.value) == ranks[1](lambda cu: cu.word.value)


@pytest.fixture
def ranks(start, on_gpu):
    """On two devices, where there are two."""
    first, second = start(), start(cuda=False)
    second(Cuda.start, 0 if on_gpu else 1)
    first.pids = first.pid, second.pid
    return first, second


@pytest.mark.parametrize("flags", [(), ("--keep-context",)])
def test_ranks_that_share_host_memory_and_small_buffers_leave_together(ranks, flags):
    views, (ours, theirs) = share_on_host(*ranks), share(*ranks[::-1], 4 * KiB)
    for seed in (2, 3):
        gpuckpt("suspend", *ranks[0].pids, *flags)
        gpuckpt("resume", *ranks[0].pids)
        check_is_shared(ranks, views, seed)
        assert intact(ranks[1], [ours]) and intact(ranks[0], [theirs])


def test_host_memory_that_is_not_shared_leaves_only_for_the_drivers_checkpoint(app):
    buffer = app(create_on_host)
    word = app(lambda cu: cu.word.value)
    gpuckpt("suspend", app.pid, "--keep-context")
    assert app(lambda cu: cu.word.value) == word
    gpuckpt("suspend", app.pid)
    gpuckpt("resume", app.pid)
    assert intact(app, [buffer]) and not status(app)["stock_safe"]


def test_host_memory_that_is_left_to_the_driver_is_refused(start):
    app = start(GPUCKPT_REMAP=0)
    app(create_on_host)
    assert "NCCL_CUMEM_HOST_ENABLE=0" in refusal(app)
    assert gpuckpt("suspend", app.pid, "--keep-context")["context_kept"]


def test_a_rank_alone_is_refused_with_the_other_ones_pid(ranks):
    share_on_host(*ranks)
    for rank, other in (ranks, ranks[::-1]):
        assert f"with process {other.pid}" in refusal(rank)


@pytest.mark.parametrize("toucher", [0, 1], ids=["owner", "borrower"])
def test_a_thread_that_touches_shared_host_memory_waits_and_loses_no_write(ranks, toucher):
    def count(cu):
        def body():
            while not cu.stop:
                cu.word.value += 1
                cu.steps += 1

        cu.word.value, cu.steps, cu.stop = 0, 0, False
        (thread := threading.Thread(target=body)).start()
        cu.thread = thread

    def stop(cu):
        cu.stop = True
        cu.thread.join()
        return cu.steps

    share_on_host(*ranks)
    ranks[toucher](count)
    for _ in range(3):
        gpuckpt("suspend", *ranks[0].pids)
        time.sleep(0.05)
        gpuckpt("resume", *ranks[0].pids)
    steps = ranks[toucher](stop)
    assert steps > 0 and ranks[1 - toucher](lambda cu: cu.word.value) == steps


def test_a_touch_of_shared_host_memory_wakes_the_ranks(ranks):
    share_on_host(*ranks)
    word = ranks[0](lambda cu: cu.word.value)
    gpuckpt("suspend", *ranks[0].pids, "--wake")
    assert ranks[1](lambda cu: cu.word.value) == word
    eventually(lambda: status(ranks[0])["state"] == "running")


@pytest.mark.parametrize("has_handler", [False, True])
def test_any_other_fault_still_ends_a_suspended_rank(ranks, has_handler):
    share_on_host(*ranks)
    if has_handler:
        ranks[1](lambda cu: faulthandler.enable())
    gpuckpt("suspend", *ranks[0].pids)
    ranks[1].send(lambda cu: ctypes.string_at(8, 1))
    assert ranks[1].process.wait() == -signal.SIGSEGV
    assert ("Fatal Python error" in ranks[1].stderr()) == has_handler


@pytest.mark.sim
@pytest.mark.parametrize("side", [0, 1], ids=["owner", "borrower"])
def test_each_driver_call_of_a_cycle_with_host_memory_fails_in_turn(ranks, side):
    def cycle():
        return [survived(action, *ranks[0].pids).returncode for action in ("suspend", "resume")]

    views, failures = share_on_host(*ranks), 0
    own = ranks[side](create_on_host, 0)
    for nth in itertools.count(1):
        codes, has_struck = failing(ranks[side], nth, cycle)
        failures += any(codes)
        gpuckpt("resume", *ranks[0].pids)
        check_is_shared(ranks, views, nth + 1)
        assert intact(ranks[side], [own])
        if not has_struck:
            break
    assert failures >= 4


def probe(cu):
    """What NCCL and PyTorch look at before they use multicast or fabric handles."""
    handle, attributes = ctypes.byref(ctypes.c_uint64()), (MULTICAST_SUPPORTED, FABRIC_SUPPORTED)
    return (
        *(cu.get("cuDeviceGetAttribute", attribute, 0) for attribute in attributes),
        cu.get("cuDeviceGetAttribute", POOL_HANDLE_TYPES, 0) & FABRIC,
        cu.code("cuMemCreate", handle, 2 * MiB, ints(1, FABRIC, 1, 0, 0, 0, 0, 0), 0),
        cu.code("cuMemPoolCreate", handle, ints(1, FABRIC, 1, 0, *[0] * 18)),
        cu.code("cuMulticastCreate", handle, (ctypes.c_uint64 * 4)(2, 2 * MiB, DESCRIPTOR)),
    )


def test_the_switch_hides_multicast_and_fabric_handles(start):
    app = start(GPUCKPT_HIDE_MULTICAST=1)
    assert app(probe) == (0, 0, 0, *[NOT_SUPPORTED] * 3)
    assert app(Cuda.get, "cuDeviceGetAttribute", POOL_HANDLE_TYPES, 0) & DESCRIPTOR
    assert gpuckpt("suspend", app.pid)["state"] == "suspended"


@pytest.mark.sim
def test_without_the_switch_they_show_and_the_refusal_names_it(app):
    assert app(probe) == (1, 1, FABRIC, 0, 0, 0)
    assert "GPUCKPT_HIDE_MULTICAST=1" in refusal(app)

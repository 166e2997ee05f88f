"""Several processes that are suspended as one, and the memory that they share."""

import json
import os
import signal
import socket
import struct
import time

import pytest

from tests.sharing import (
    Pair,
    export,
    export_again,
    export_handle,
    import_exported,
    share,
    share_event,
    share_handle,
    write,
)
from tests.support import (
    UNKNOWN,
    cycle,
    eventually,
    fill,
    in_thread,
    intact,
    open_files,
    refusal,
    sim,
    socket_name,
    status,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

each_way = pytest.mark.parametrize("way", [share, share_handle])


def cycle_all(*programs, flags=()):
    pids = sorted(program.pid for program in programs)
    for command, state in ((["suspend", *flags], "suspended"), (["resume"], "running")):
        seen = [(status["pid"], status["state"]) for status in gpuckpt(*command, *pids)]
        assert seen == [(pid, state) for pid in pids]


@pytest.mark.parametrize("flags", [(), ("--keep-context",)], ids=["checkpointed", "context kept"])
def test_shared_memory_is_saved_once_and_shared_again(start, flags):
    pair = Pair(start(), start())
    for _ in range(2):
        cycle_all(*pair.programs, flags=flags)
        pair.check()
    saved = [status(program)["last_suspend"]["bytes"] for program in pair.programs]
    assert saved == [(2 + 2) * MiB, (2 + 6) * MiB]


@pytest.mark.gpu
def test_suspended_processes_hold_nothing_of_the_gpu(start):
    def held(pid):
        files = [*open_files(pid).values()]
        with open(f"/proc/{pid}/maps") as maps:
            return [line for line in [*files, *maps] if "/dev/nvidia" in line]

    pair = Pair(start(), start())
    for _ in range(2):
        assert all(map(held, pair.pids))
        gpuckpt("suspend", *pair.pids)
        assert [held(pid) for pid in pair.pids] == [[], []]
        gpuckpt("resume", *pair.pids)


@each_way
def test_a_peer_outside_the_chosen_processes_is_named(start, way):
    owner, inside, outside = start(), start(), start()
    _, theirs = way(owner, inside)
    ours, _ = way(owner, outside)
    assert f"with process {outside.pid}; suspend them together" in refusal(owner, inside.pid)
    assert f"with process {owner.pid}" in refusal(inside)
    cycle_all(owner, inside, flags=["--keep-context"])
    assert intact(inside, [theirs]) and intact(owner, [ours])


@each_way
def test_members_can_come_back_one_by_one_owner_first(start, way):
    owner, borrower = start(), start()
    ours, theirs = way(owner, borrower)
    gpuckpt("suspend", owner.pid, borrower.pid)
    refused = product.run("resume", borrower.pid).stderr
    assert f"check failed: it borrows GPU memory from process {owner.pid}" in refused
    gpuckpt("resume", owner.pid)
    owner(write, ours, 9)
    cycle_all(owner, borrower)
    assert intact(borrower, [theirs._replace(seed=9)])


def test_a_borrower_whose_owner_has_ended_is_told_so(start):
    owner, borrower = start(), start()
    share(owner, borrower)
    gpuckpt("suspend", owner.pid, borrower.pid)
    owner.process.kill()
    owner.process.wait()
    lost = product.run("resume", borrower.pid)
    assert lost.returncode == 3 and "that process has ended" in lost.stderr


def held_in_copy_out(begin, held, *others):
    """Starts to suspend the programs, and returns the command once the first is in its copy."""
    held(sim, "Pause", "cuMemcpyDtoHAsync_v2", True)
    pids = (program.pid for program in (held, *others))
    command = begin("suspend", *pids)
    for program in (held, *others):
        eventually(lambda program=program: program(sim, "Calls", "cuMemcpyDtoHAsync_v2"))
    return command


@pytest.mark.sim
def test_a_borrower_keeps_the_memory_of_an_owner_that_dies_during_the_copies(start, begin):
    owner, borrower = start(), start()
    buffers = [share(owner, borrower)[1], *fill(borrower)]
    command = held_in_copy_out(begin, borrower, owner)
    eventually(lambda: status(owner)["copied_bytes"] == 6 * MiB)
    time.sleep(0.1)
    owner.process.kill()
    owner.process.wait()
    borrower(sim, "Pause", "cuMemcpyDtoHAsync_v2", False)
    assert command.wait() == 3 and intact(borrower, buffers)


@pytest.mark.sim
def test_what_a_member_wrote_after_it_gave_up_on_a_stopped_command_is_kept(start, begin):
    owner, borrower = start(), start()
    (ours, theirs), _ = share(owner, borrower), fill(borrower)
    owner(sim, "Pause", "cuMemHostUnregister", True)
    command = held_in_copy_out(begin, owner, borrower)
    command.send_signal(signal.SIGSTOP)
    owner(sim, "Pause", "cuMemcpyDtoHAsync_v2", False)
    borrower(write, theirs, 9)
    borrower(lambda cu: cu.cuIpcCloseMemHandle(theirs.address))
    command.send_signal(signal.SIGCONT)
    owner(sim, "Pause", "cuMemHostUnregister", False)
    assert command.wait() == 1 and intact(owner, [ours._replace(seed=9)])


def test_a_loan_whose_answer_never_arrived_does_not_hold_a_group_back(start):
    def ask_and_ignore(cu, name, request):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(name)
            connection.sendall(json.dumps(request).encode() + b"\n")
            return connection.recv(4096)

    owner, borrower = start(), start()
    buffer, handle = owner(export)
    _, _, address, id_ = struct.unpack("4Q32x", handle)
    request = {"version": 1, "command": "share", "address": address, "id": id_}
    assert b"shared" in borrower(ask_and_ignore, socket_name(owner.pid), request)
    cycle_all(owner, borrower)
    assert intact(owner, [buffer])


def test_an_owner_does_not_leave_a_borrower_behind_on_old_memory(start):
    owner, borrower = start(), start()
    ours, theirs = share(owner, borrower)
    gpuckpt("suspend", borrower.pid, "--keep-context")
    refused = product.run("suspend", owner.pid, borrower.pid, "--keep-context")
    assert f"process {borrower.pid} still has" in refused.stderr
    assert f"suspended without process {owner.pid}" in refusal(owner, borrower.pid)
    gpuckpt("resume", borrower.pid)
    owner(write, ours, 9)
    assert intact(borrower, [theirs._replace(seed=9)])


@each_way
def test_memory_that_its_owner_has_freed_lives_as_long_as_its_borrower(start, way):
    def free(cu):
        if way is share:
            return cu.cuMemFree_v2(ours.address)
        os.close(cu.descriptor)
        cu.cuMemUnmap(ours.address, ours.size)
        cu.cuMemRelease(cu.handle)

    owner, borrower = start(), start()
    ours, theirs = way(owner, borrower)
    owner(free)
    cycle_all(owner, borrower)
    assert intact(borrower, [theirs])
    if way is share:
        borrower(lambda cu: cu.cuIpcCloseMemHandle(theirs.address))
    else:
        borrower(
            lambda cu: cu.cuMemUnmap(theirs.address, theirs.size) or cu.cuMemRelease(cu.handle)
        )
    assert (status(owner)["tracked_bytes"], status(owner)["driver_bytes"]) == (0, 0)


def test_a_descriptor_that_the_owner_keeps_follows_the_memory(start):
    owner, borrower, plain = start(), start(), start(preload=False)
    ours, _ = share_handle(owner, borrower)
    gpuckpt("suspend", owner.pid, borrower.pid)
    assert "gpuckpt-suspended" in owner(lambda cu: os.readlink(f"/proc/self/fd/{cu.descriptor}"))
    gpuckpt("resume", owner.pid, borrower.pid)
    owner(write, ours, 9)
    assert intact(plain, [import_exported(owner, plain, ours)._replace(seed=9)])


def test_a_descriptor_that_a_borrower_keeps_follows_the_memory(start):
    owner, borrower, plain = start(), start(), start(preload=False)
    ours = owner(export_handle)
    import_exported(owner, borrower, ours, keep=True)
    cycle_all(owner, borrower)
    owner(write, ours, 9)
    assert intact(plain, [import_exported(borrower, plain, ours)._replace(seed=9)])


def test_each_export_must_have_been_imported_by_a_preloaded_process(start):
    owner, plain, borrowers = start(), start(preload=False), [start(), start()]
    ours = owner(export_handle)
    import_exported(owner, plain, ours)
    owner(export_again)
    for borrower in borrowers:
        import_exported(owner, borrower, ours)
    assert "not preloaded" in refusal(owner, *(borrower.pid for borrower in borrowers))


@pytest.mark.sim
def test_borrowed_memory_behind_an_array_is_refused_first(start):
    owner, borrower = start(), start()
    share_handle(owner, borrower)
    borrower(lambda cu: cu.cuMemMapArrayAsync(struct.pack("56xIIQ24x", 1, 0, cu.handle), 1, 0))
    assert "each process by itself" in refusal(owner, borrower.pid, "--keep-context")


def test_an_imported_event_is_refused_until_it_is_destroyed(start):
    owner, borrower = start(), start()
    _, event = share_event(owner, borrower)
    assert "event open" in refusal(borrower, owner.pid)
    borrower(lambda cu: cu.cuEventDestroy_v2(event))
    cycle_all(owner, borrower)


@pytest.mark.sim
def test_no_memory_moves_before_every_gate_is_closed_and_then_all_work_at_once(start, begin):
    copy, (quick, slow) = "cuMemcpyDtoHAsync_v2", (start(), start())
    for app in (quick, slow):
        fill(app)
        app(sim, "Pause", copy, True)
    slow(sim, "Pause", "cuCtxSynchronize", True)
    begin("suspend", quick.pid, slow.pid)
    eventually(lambda: slow(sim, "Calls", "cuCtxSynchronize") > 1)
    assert quick(sim, "Calls", copy) == 0
    slow(sim, "Pause", "cuCtxSynchronize", False)
    eventually(lambda: quick(sim, "Calls", copy) and slow(sim, "Calls", copy))


@pytest.mark.sim
def test_a_failure_in_one_member_rolls_all_back(start):
    pair = Pair(start(), start())
    first, second = pair.pids
    pair.programs[1](sim, "Fail", "cuCheckpointProcessCheckpoint", 1, UNKNOWN)
    failed = product.run("suspend", first, second)
    assert failed.returncode == 1 and failed.stderr.endswith(f"Running on: {first}, {second}\n")
    assert failed.stderr.startswith(f"gpuckpt: process {second}: driver_checkpoint failed")
    assert status(pair.programs[0])["last_error"].startswith(f"process {second}: ")
    pair.check()


@pytest.mark.sim
def test_a_member_that_dies_in_mid_command_leaves_the_others_running(start, begin):
    survivor, doomed = start(), start()
    buffers = fill(survivor)
    doomed(sim, "Pause", "cuCheckpointProcessLock", True)
    command = begin("suspend", survivor.pid, doomed.pid)
    eventually(lambda: doomed(sim, "Calls", "cuCheckpointProcessLock"))
    doomed.process.kill()
    assert command.wait() == 3 and intact(survivor, buffers)


@pytest.mark.sim
def test_a_command_does_not_wait_for_another_for_ever(app, begin):
    app(sim, "Pause", "cuCheckpointProcessLock", True)
    first = begin("suspend", app.pid)
    eventually(lambda: app(sim, "Calls", "cuCheckpointProcessLock"))
    assert "for another command to end" in refusal(app, "--timeout=50ms")
    app(sim, "Pause", "cuCheckpointProcessLock", False)
    assert first.wait() == 0


def test_a_kernel_that_outlasts_the_timeout_leaves_all_running(start):
    idle, busy = start(), start()
    busy(Cuda.spin, 5)
    # With this timeout, the last attempt can be too short for even the idle one to come to rest.
    refused = product.run("suspend", idle.pid, busy.pid, "--timeout=1.781s").stderr
    assert f"process {busy.pid}: drain failed: waited 1.781s for work on the GPU" in refused
    assert intact(idle, fill(idle))
    cycle(busy)


def loop(cu, step):
    def run():
        count = 0
        while not cu.stop:
            step(count := count + 1)
        return count

    cu.stop = False
    cu.loop = in_thread(cu, run)


def test_members_that_are_always_busy_do_not_keep_each_other_going(start):
    apps = [start(), start()]
    for app, seconds in zip(apps, (0.03, 0.047), strict=True):
        app(lambda cu, s=seconds: loop(cu, lambda _: cu.spin(s) or cu.cuCtxSynchronize()))
    for _ in range(5):
        cycle_all(*apps, flags=["--keep-context", "--timeout=10s"])


@pytest.mark.sim
@pytest.mark.timeout(300)
def test_two_skewed_ranks_that_wait_on_each_other_suspend_every_time(start):
    def run_rank(cu, words, rank):
        def step(count):
            # Rank 0 is up to 8 collectives ahead of rank 1, which is busy on the host.
            time.sleep(0.003 * rank)
            cu.launch("meet", words, rank, count, stream=stream)
            if count % 8 == 0:
                cu.cuStreamSynchronize(stream)

        stream = cu.stream()
        loop(cu, step)

    def steps():
        return int.from_bytes(ranks[1](Cuda.read, views[1].address, 8), "little")

    ranks = [start(), start()]
    views = share(*ranks, 2 * MiB)
    ranks[0](lambda cu: cu.cuMemcpyHtoD_v2(views[0].address, bytes(16), 16))
    for rank, program in enumerate(ranks):
        program(run_rank, views[rank].address, rank)
    for _ in range(100):
        eventually(lambda seen=steps(): steps() > seen)  # noqa: B008
        cycle_all(*ranks, flags=["--timeout=20s"])

"""The room that a resume has counted on stays its own, and no holder keeps it for ever."""

import contextlib
import fcntl
import os
import signal
import time

import pytest

from tests.support import (
    NOBODY,
    become,
    complaint,
    eventually,
    fill,
    in_thread,
    intact,
    open_files,
    paused,
    sim,
    status,
)
from tools.devkit.cuda import Cuda, GiB, MiB
from tools.devkit.product import SIMULATED_DRIVER, gpuckpt

pytestmark = pytest.mark.sim
RESTORE = "cuCheckpointProcessRestore"
WAYS_TO_TAKE_ROOM = {
    "large": lambda cu: cu.get("cuMemAlloc_v2", 8 * MiB),
    "small": lambda cu: [cu.get("cuMemAlloc_v2", MiB) for _ in range(4)],
    "handle": lambda cu: cu.create(8 * MiB),
    "pool": lambda cu: cu.get("cuMemAllocAsync", 8 * MiB, 0),
    "small in a pool": lambda cu: [cu.get("cuMemAllocAsync", MiB, 0) for _ in range(4)],
    "managed": lambda cu: cu.get("cuMemAllocManaged", 8 * MiB, 1),
    "module": lambda cu: cu.get("cuModuleLoadData", b""),
    "context": lambda cu: cu.get("cuCtxCreate_v2", 0, 0),
    "first context": lambda cu: cu.cuDevicePrimaryCtxReset_v2(0) or cu.start(),
}


@pytest.fixture
def restoring(begin):
    """Holds a program's resume between its check and the driver's restore."""

    @contextlib.contextmanager
    def restoring(app):
        gpuckpt("suspend", app.pid)
        with paused(app, RESTORE) as await_call:
            command = begin("resume", app.pid)
            await_call()
            yield
        assert command.wait() == 0

    return restoring


@pytest.mark.parametrize("way", WAYS_TO_TAKE_ROOM)
@pytest.mark.parametrize("remap", [1, 0])
def test_a_neighbour_takes_no_room_during_a_restore(start, restoring, way, remap):
    app, neighbour = start(), start(GPUCKPT_REMAP=remap)
    with restoring(app):
        neighbour.send(WAYS_TO_TAKE_ROOM[way])
        assert not neighbour.is_done(wait=0.2)
    assert neighbour.result() and neighbour.stderr() == ""


def test_a_neighbour_that_wants_the_whole_card_cannot_make_the_restore_fail(
    fill_gpu, start, restoring
):
    def take_all(cu):
        with contextlib.suppress(Exception):
            while True:
                cu.get("cuMemAlloc_v2", 8 * MiB)

    app, neighbour = start(), start()
    buffers = fill(app)
    fill_gpu(leave=300 * MiB)
    with restoring(app):
        neighbour.send(take_all)
        neighbour.is_done(wait=0.5)
    neighbour.result()
    neighbour(lambda cu: cu.cuDevicePrimaryCtxReset_v2(0))
    assert status(app)["state"] == "running" and intact(app, buffers)


def test_memory_that_a_neighbour_has_already_and_another_gpu_need_no_wait(start, restoring):
    def reuse(cu):
        return cu.get("cuMemAlloc_v2", 512), cu.get("cuMemAllocAsync", 2 * MiB, 0)

    app, neighbour = start(), start()
    neighbour(reuse)
    with restoring(app):
        assert neighbour(reuse) and neighbour(Cuda.create, 8 * MiB, 1)
    assert neighbour.stderr() == ""


def test_a_neighbours_wait_ends_once_for_each_resume_and_names_it(start, restoring):
    app, neighbour = start(), start(GPUCKPT_TIMEOUT="200ms")
    for count in (1, 2):
        with restoring(app):
            assert intact(neighbour, fill(neighbour))
        assert len(lines := neighbour.stderr().splitlines()) == count
    assert "goes ahead" in lines[1] and f"the resume of process {app.pid} " in lines[1]


def test_a_process_that_waits_for_room_does_not_hold_its_neighbour_up(fill_gpu, start, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    real = SIMULATED_DRIVER / "nvidia-smi"
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\n[ ! -e {pipe}.on ] || read go <{pipe}\nexec {real}\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    app, neighbour = start(PATH=f"{tmp_path}:{os.environ['PATH']}"), start()
    gpuckpt("suspend", app.pid, "--wake")
    fill_gpu(leave=100 * MiB)
    app.send(Cuda.stream)
    eventually(lambda: "a call waits for the GPU" in app.stderr())
    (tmp_path / "pipe.on").touch()
    with pipe.open("w"):
        assert neighbour(Cuda.create, 8 * MiB) and neighbour.stderr() == ""
        (tmp_path / "pipe.on").unlink()


def test_a_neighbour_that_is_stopped_in_an_allocation_does_not_bar_a_resume(start):
    app, neighbour = start(), start()
    gpuckpt("suspend", app.pid)
    neighbour(sim, "Pause", "cuMemCreate", True)
    neighbour(lambda cu: in_thread(cu, lambda: cu.create(8 * MiB)) and None)
    eventually(lambda: neighbour(sim, "Calls", "cuMemCreate"))
    neighbour.process.send_signal(signal.SIGSTOP)
    assert gpuckpt("resume", app.pid)["state"] == "running"


def test_the_scratch_memory_of_a_neighbours_suspend_waits_too(start, restoring, begin):
    app, neighbour = start(), start()
    buffers = fill(neighbour)
    with restoring(app):
        command = begin("suspend", neighbour.pid)
        eventually(lambda: status(neighbour)["phase"] == "copy_out")
        time.sleep(0.2)
        assert neighbour(sim, "Calls", "cuMemAlloc_v2") == 0
    assert command.wait() == 0 and neighbour(sim, "Calls", "cuMemAlloc_v2") > 0
    gpuckpt("resume", neighbour.pid)
    assert intact(neighbour, buffers)


def test_a_neighbour_that_waits_for_room_can_be_suspended(start, restoring):
    app, neighbour = start(), start()
    with restoring(app):
        neighbour.send(Cuda.filled, 8 * MiB)
        assert not neighbour.is_done(wait=0.2)
        gpuckpt("suspend", neighbour.pid, "--timeout=5s")
    gpuckpt("resume", neighbour.pid)
    assert intact(neighbour, neighbour.result())


def test_a_resume_counts_an_allocation_that_was_under_way(fill_gpu, start, begin):
    def begin_to_allocate(cu):
        cu.allocated = in_thread(cu, lambda: cu.create(100 * MiB))

    app, neighbour = start(), start()
    gpuckpt("suspend", app.pid)
    fill_gpu(leave=200 * MiB)
    with paused(neighbour, "cuMemCreate") as await_call:
        neighbour(begin_to_allocate)
        await_call()
        refusal = complaint("resume", app.pid, "--timeout=100ms")
        assert "for an allocation on GPU-a0" in refusal and f"process {neighbour.pid} " in refusal
    neighbour(lambda cu: cu.allocated())
    assert "are free" in complaint("resume", app.pid) and app(sim, "Calls", RESTORE) == 0


def test_a_stopped_holder_is_named_and_force_passes_it(start, restoring):
    holder, other = start(), start()
    gpuckpt("suspend", other.pid)
    with restoring(holder):
        holder.process.send_signal(signal.SIGSTOP)
        try:
            refusal = complaint("resume", other.pid, "--timeout=100ms")
            assert gpuckpt("resume", other.pid, "--force", "--timeout=1h")["state"] == "running"
        finally:
            holder.process.send_signal(signal.SIGCONT)
    assert f"process {holder.pid} (" in refusal and "stopped" in refusal and "--force" in refusal


@pytest.mark.root
def test_another_users_lock_holds_a_resume_up_only_for_a_while(start, public):
    def hold(cu, path):
        cu.held = open(path, "w")  # noqa: SIM115
        fcntl.lockf(cu.held, fcntl.LOCK_EX)

    app, other = start(GPUCKPT_RUNTIME_DIR=public / "runtime"), start(preload=False, cuda=False)
    (gpu,) = gpuckpt("suspend", app.pid)["gpus"]
    other(become, NOBODY)
    other(hold, public / f"runtime/{gpu}.lock")
    assert f"of user {NOBODY}" in complaint("resume", app.pid, "--timeout=100ms")
    assert gpuckpt("resume", app.pid)["state"] == "running"
    assert f"process {other.pid} " in app.stderr()


@pytest.mark.root
@pytest.mark.parametrize(("mode", "owner"), [(0o1777, 0), (0o700, NOBODY)])
def test_root_takes_over_a_shared_runtime_folder_and_leaves_a_private_one(
    start, runtime_dir, mode, owner
):
    runtime_dir.mkdir()
    runtime_dir.chmod(mode)
    os.chown(runtime_dir, NOBODY, NOBODY)
    gpuckpt("suspend", start().pid)
    assert runtime_dir.stat().st_uid == owner


def test_an_image_in_the_runtime_folder_leaves_that_open_to_all(app, runtime_dir):
    fill(app)
    gpuckpt("suspend", app.pid, "--to", runtime_dir / "images")
    modes = [folder.stat().st_mode & 0o7777 for folder in (runtime_dir, runtime_dir / "images")]
    assert modes == [0o1777, 0o700]


@pytest.mark.parametrize("together", [True, False])
def test_workers_that_have_fitted_on_a_full_card_come_back(fill_gpu, start, together):
    apps = [start() for _ in range(8)]
    buffers = [app(Cuda.filled, 4 * MiB) for app in apps]
    assert apps[0](Cuda.free_bytes) == 4 * GiB - 544 * MiB
    fill_gpu(leave=548 * MiB)
    groups = [[app.pid for app in apps]] if together else [[app.pid] for app in apps]
    for command in ("suspend", "resume"):
        for pids in groups:
            gpuckpt(command, *pids)
    assert all(map(intact, apps, buffers))


def lock_descriptors(app):
    return [number for number, file in open_files(app.pid).items() if ".lock" in file]


@pytest.mark.parametrize("loss", ["removed", "closed"])
def test_a_lock_file_that_was_kept_open_and_is_lost_is_opened_again(
    start, restoring, runtime_dir, loss
):
    runtime_dir.mkdir()
    app, neighbour = start(), start()
    (kept,) = lock_descriptors(neighbour)
    if loss == "removed":
        os.unlink(os.readlink(f"/proc/{neighbour.pid}/fd/{kept}"))
    else:
        neighbour(lambda cu: os.dup2(os.open("/dev/zero", os.O_RDONLY), kept))
    with restoring(app):
        neighbour.send(WAYS_TO_TAKE_ROOM["large"])
        assert not neighbour.is_done(wait=0.2)
    assert neighbour.result()
    gpuckpt("suspend", neighbour.pid)
    assert lock_descriptors(neighbour) == []
    assert loss == "removed" or os.readlink(f"/proc/{neighbour.pid}/fd/{kept}") == "/dev/zero"

"""A command without room is refused before anything is touched."""

import json
import re
import signal
import tempfile
import time

import pytest

from tests.support import (
    OUT_OF_MEMORY,
    await_state,
    cycle,
    eventually,
    fill,
    intact,
    paused,
    refusal,
    request,
    sim,
    status,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB, ints
from tools.devkit.product import gpuckpt

FIGURES = r"needs ([\d.]+) (\w+) on GPU-[-0-9a-f]{36}, and ([\d.]+) (\w+) are free; .*resume --wait"
IN_MIB = {"B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 1024}


@pytest.mark.alone
@pytest.mark.parametrize("flags", [(), ("--keep-context",)], ids=["checkpointed", "context kept"])
def test_a_resume_onto_a_full_gpu_gives_the_figures_and_succeeds_later(
    fill_gpu, app, on_gpu, flags
):
    buffers = fill(app)
    gpuckpt("suspend", app.pid, *flags)
    make_room = fill_gpu()
    refused = product.run("resume", app.pid, "--json")
    assert (figures := re.search(FIGURES, refused.stderr)), refused
    needed, free = (float(figures[n]) * IN_MIB[figures[n + 1]] for n in (1, 3))
    assert needed == 30 if flags else needed > 64
    assert free < 30 and json.loads(refused.stdout)["error"]["cuda_error"] == OUT_OF_MEMORY
    assert refused.returncode == 1 and "can be resumed" in refused.stderr
    assert app(Cuda.checkpoint, "Restore", app.pid) == OUT_OF_MEMORY
    assert re.search(FIGURES, status(app)["last_error"])
    assert (status(app)["state"], status(app)["context_kept"]) == ("suspended", bool(flags))
    assert on_gpu or app(sim, "Calls", "cuCheckpointProcessRestore") == 0
    make_room()
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


@pytest.mark.alone
def test_a_resume_waits_for_room(fill_gpu, app, begin):
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    make_room = fill_gpu()
    assert "are free" in product.run("resume", "--wait=300ms", app.pid).stderr
    waiting = begin("resume", "--wait", app.pid)
    time.sleep(0.5)
    assert waiting.poll() is None
    make_room()
    assert waiting.wait() == 0 and intact(app, buffers)


@pytest.mark.sim
def test_a_process_that_only_just_fitted_comes_back(fill_gpu, app):
    buffers = fill(app)
    fill_gpu(leave=app(sim, "UsedBytes") + MiB)
    cycle(app)
    assert intact(app, buffers)


@pytest.mark.sim
def test_of_two_resumes_that_race_for_one_place_one_is_refused(fill_gpu, start, begin):
    first, second = start(), start()
    buffers = [fill(app) for app in (first, second)]
    fill_gpu(leave=200 * MiB)
    gpuckpt("suspend", first.pid, second.pid)
    fill_gpu(leave=150 * MiB)
    first(sim, "Pause", "cuCheckpointProcessRestore", True)
    winner = begin("resume", first.pid)
    eventually(lambda: first(sim, "Calls", "cuCheckpointProcessRestore"))
    assert (
        "for another resume onto GPU-a0"
        in product.run("resume", second.pid, "--timeout=50ms").stderr
    )
    second.process.send_signal(signal.SIGUSR2)
    time.sleep(0.3)
    first(sim, "Pause", "cuCheckpointProcessRestore", False)
    assert winner.wait() == 0
    eventually(lambda: "are free" in (status(second)["last_error"] or ""))
    assert second(sim, "Calls", "cuCheckpointProcessRestore") == 0 and intact(first, buffers[0])


@pytest.mark.sim
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGSTOP], ids=["ended", "stopped"])
def test_a_turn_lasts_as_long_as_the_restore_whatever_becomes_of_the_command(start, begin, how):
    first, second = start(), start()
    gpuckpt("suspend", first.pid, second.pid)
    first(sim, "Pause", "cuCheckpointProcessRestore", True)
    command = begin("resume", first.pid)
    eventually(lambda: first(sim, "Calls", "cuCheckpointProcessRestore"))
    command.send_signal(how)
    assert "for another resume" in product.run("resume", second.pid, "--timeout=200ms").stderr
    first(sim, "Pause", "cuCheckpointProcessRestore", False)
    assert gpuckpt("resume", second.pid)["state"] == "running"


@pytest.mark.sim
def test_members_on_one_gpu_must_fit_together(fill_gpu, start):
    pids = [start().pid, start().pid]
    fill_gpu(leave=130 * MiB)
    gpuckpt("suspend", *pids)
    fill_gpu(leave=120 * MiB)
    assert "and 120.00 MiB are free" in product.run("resume", *pids).stderr
    assert gpuckpt("resume", pids[0])["state"] == "running"


@pytest.mark.sim
def test_without_nvml_a_resume_is_refused_unless_forced(start, tmp_path):
    app, told = start(PATH=tmp_path), start(PATH=tmp_path, GPUCKPT_CHECK_ROOM="off")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "libnvidia-ml.so.1").touch()
    blind = product.environment(False, LD_LIBRARY_PATH=tmp_path)
    gpuckpt("suspend", app.pid, told.pid)
    refused = product.run("resume", app.pid, env=blind)
    assert refused.returncode == 1 and "NVML" in refused.stderr and "--force" in refused.stderr
    for process in (app, told):
        process.process.send_signal(signal.SIGUSR2)
    await_state(told, "running")
    eventually(
        lambda: 'nvidia-smi said "No devices were found"' in (status(app)["last_error"] or "")
    )
    assert product.run("resume", app.pid, "--force", env=blind).returncode == 0


def test_a_runtime_folder_that_cannot_be_used_does_not_keep_a_process_away(app, runtime_dir):
    runtime_dir.touch()
    gpuckpt("suspend", app.pid, "--keep-context")
    gpuckpt("resume", app.pid)
    assert "set GPUCKPT_RUNTIME_DIR" in app.stderr()


LIMITS = {
    "of the host's 1.00 GiB": {"proc/meminfo": "MemTotal: 1048576 kB\nMemAvailable: 51200 kB\n"},
    "under the cgroup's limit of 80.00 MiB": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": f"{80 * MiB}\n",
        "sys/fs/cgroup/memory.current": f"{30 * MiB}\n",
        "sys/fs/cgroup/memory.stat": "",
    },
    "under the cgroup's limit of 70.00 MiB": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": "max\n",
        "sys/fs/cgroup/memory.high": f"{70 * MiB}\n",
        "sys/fs/cgroup/memory.current": f"{20 * MiB}\n",
        "sys/fs/cgroup/memory.stat": "",
    },
}


@pytest.fixture
def cramped(start, build, tmp_path):
    """Starts a program that sees 50 MiB of available memory under one of the limits."""

    def cramped(limit, **variables):
        for name, text in LIMITS[limit].items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        preload = f"{product.SHIM}:{build('host_faults', shared=True)}"
        return start(LD_PRELOAD=preload, GPUCKPT_STREAMS=1, **{"FAKE_ROOT": tmp_path, **variables})

    return cramped


@pytest.mark.parametrize("limit", LIMITS)
def test_a_suspend_without_room_on_the_host_is_refused(cramped, limit):
    app = cramped(limit)
    buffers = fill(app)
    assert f"needs 550.06 MiB, and 50.00 MiB are available {limit}" in refusal(app)
    assert status(app)["image_bytes"] == 0
    cycle(app, "--keep-context")
    cycle(app, "--force")
    assert intact(app, buffers)


def test_members_must_fit_the_host_together_and_a_kept_image_counts_as_room(cramped):
    apps = [cramped(next(iter(LIMITS)), GPUCKPT_KEEP_IMAGE=1) for _ in range(2)]
    for app in apps:
        fill(app)
    assert "needs 76.00 MiB" in refusal(apps[0], apps[1].pid, "--keep-context")
    cycle(apps[0], "--keep-context")
    gpuckpt("suspend", apps[0].pid, apps[1].pid, "--keep-context")


def test_the_image_counts_at_the_size_that_it_will_have(cramped):
    app = cramped(next(iter(LIMITS)))
    buffers, cache = fill(app), app(Cuda.holding, bytes(100 * MiB))
    cycle(app, "--keep-context")
    assert intact(app, buffers) and app(Cuda.read, cache, 100 * MiB) == bytes(100 * MiB)
    buffers.append(app(Cuda.fill, cache, 100 * MiB, 9))
    assert "50.00 MiB are available" in refusal(app, "--keep-context") and intact(app, buffers)


def test_releasing_the_stacks_needs_room_for_a_copy_of_a_handle_on_the_host(cramped):
    app = cramped(next(iter(LIMITS)))
    buffers, on_numa_node = app(Cuda.filled, 2 * MiB), (1, 1, 3, 0, 0, 0, 0, 0)
    app(lambda cu: cu.get("cuMemCreate", 60 * MiB, ints(*on_numa_node), 0))
    cycle(app, "--keep-context")
    refused = request(app, "suspend", keep_context=True, shrink=True)
    assert "50.00 MiB are available" in refused["error"]["message"]
    assert status(app)["state"] == "running" and intact(app, buffers)


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_file_on_tmpfs_counts_as_host_memory(cramped, is_suspended):
    app = cramped(next(iter(LIMITS)))
    buffers = app(Cuda.filled, 60 * MiB)
    if is_suspended:
        gpuckpt("suspend", app.pid, "--keep-context", "--force")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert "50.00 MiB are available" in refusal(app, "--keep-context", "--to", f"{folder}/new")
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


@pytest.mark.sim
def test_separate_suspends_do_not_count_on_the_same_host_memory(cramped, begin):
    first, second = (cramped(next(iter(LIMITS))) for _ in range(2))
    for app in (first, second):
        fill(app)
    with paused(first, "cuMemcpyDtoHAsync_v2") as await_call:
        commands = [begin("suspend", first.pid, "--keep-context")]
        await_call()
        refused = refusal(second, "--keep-context", "--timeout=500ms")
        assert f"38.00 MiB of host memory that process {first.pid} " in refused
        commands.append(begin("suspend", second.pid, "--keep-context"))
        time.sleep(0.3)
        assert commands[1].poll() is None
    assert [command.wait() for command in commands] == [0, 0]


@pytest.mark.sim
def test_a_reservation_in_another_cgroup_counts_only_against_the_machine(cramped, begin, tmp_path):
    (tmp_path / "elsewhere/proc/self").mkdir(parents=True)
    (tmp_path / "elsewhere/proc/self/cgroup").touch()
    inside = cramped(limit := "under the cgroup's limit of 80.00 MiB")
    outside = cramped(limit, FAKE_ROOT=tmp_path / "elsewhere")
    for app in (outside, inside):
        fill(app)
    with paused(outside, "cuMemcpyDtoHAsync_v2") as await_call:
        command = begin("suspend", outside.pid)
        await_call()
        cycle(inside, "--keep-context", "--timeout=2s")
    assert command.wait() == 0

"""Frameworks that are cycled in mid-run give the results of an undisturbed run, bit for bit."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support import cycle, eventually, refusal, status
from tools.devkit.cuda import GiB, MiB
from tools.devkit.product import gpuckpt

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]
WORKLOAD = (sys.executable, "-m", "tests.gpu.workloads")
DETERMINISTIC = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "OMP_NUM_THREADS": 1,
    "TORCHINDUCTOR_COMPILE_THREADS": 1,
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": 0.01,
}
ALLOCATORS = {
    "allocation": "backend:native",
    "handle": "expandable_segments:True",
    "pool": "backend:cudaMallocAsync",
}


class Steps:
    """A running workload, and its digests so far."""

    def __init__(self, program):
        self.program, self.pid, self.digests = program, program.pid, []
        threading.Thread(target=self.collect, daemon=True).start()

    def collect(self):
        for line in self.program.stdout:
            self.digests.append(line)

    def reach(self, count):
        eventually(lambda: len(self.digests) >= count or self.program.poll() is not None, 150)
        assert self.program.poll() is None
        return self.digests[:count]


def both(spawn, *command, **variables):
    return (Steps(spawn(*command, preload=p, **DETERMINISTIC, **variables)) for p in (False, True))


def check_cycles(plain, cycled, kind):
    cycled.reach(8)
    # With the context kept, the driver would not hold a launch that got round the gate.
    for flags in [()] * 10 + [("--keep-context",)] * 3:
        assert gpuckpt("suspend", cycled.pid, *flags)["last_suspend"]["bytes"] >= 4 * MiB
        time.sleep(0.05)
        gpuckpt("resume", cycled.pid)
        digests = cycled.reach(len(cycled.digests) + 3)
    assert kind in {entry["kind"] for entry in gpuckpt("inspect", cycled.pid)["allocations"]}
    assert digests == plain.reach(len(digests))
    assert len(set(digests)) > len(digests) / 2


@pytest.mark.parametrize("kind", ALLOCATORS)
@pytest.mark.parametrize("name", ["inference", "training"])
def test_pytorch_under_each_allocator(spawn, name, kind):
    check_cycles(*both(spawn, *WORKLOAD, name, PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS[kind]), kind)


def test_a_pool_that_is_busy_allocating_freeing_and_trimming(spawn):
    check_cycles(
        *both(spawn, *WORKLOAD, "churn", PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS["pool"]), "pool"
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("compiled", "allocation"),
        ("triton_threads", "allocation"),
        ("nccl", "allocation"),
        ("jax_training", "handle"),
        ("cupy_transforms", "allocation"),
    ],
)
def test_other_frameworks(spawn, name, kind):
    check_cycles(*both(spawn, *WORKLOAD, name), kind)


def test_the_static_runtime_with_per_thread_streams(spawn, tmp_path):
    source, program = Path(__file__).with_name("static_runtime.cu"), tmp_path / "program"
    flags = ["-O2", "-arch=native", "-cudart=static", "--default-stream=per-thread"]
    subprocess.run(["nvcc", *flags, source, "-o", program], check=True)
    plain, cycled = both(spawn, program)
    check_cycles(plain, cycled, "allocation")
    assert status(cycled)["tracked_bytes"] < GiB


def test_an_active_profiler_is_refused_before_any_memory_moves(start):
    def profile(cu):
        import torch

        cu.tensor = torch.arange(64 * MiB, device="cuda")
        cu.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        cu.profiler.start()

    def total(cu):
        return cu.tensor.sum().item()

    (app := start(cuda=False))(profile)
    expected = app(total)
    assert "CUPTI profiler" in refusal(app)
    assert status(app)["copied_bytes"] == 0
    cycle(app, "--keep-context")
    assert app(total) == expected


def test_two_pytorch_processes_share_tensors(spawn):
    plain, preloaded = both(spawn, *WORKLOAD, "shared_tensors")
    assert preloaded.reach(10) == plain.reach(10)
    left = gpuckpt("inspect", preloaded.pid)["left_to_driver"]
    assert "exported" in {entry["reason"] for entry in left}


@pytest.mark.parametrize("kind", ["allocation", "handle"])
def test_a_pytorch_family_sees_each_others_writes_across_tree_cycles(spawn, kind):
    family = Steps(spawn(*WORKLOAD, "family", PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS[kind]))
    family.reach(3)
    for _ in range(10):
        statuses = gpuckpt("suspend", "--tree", family.pid)
        assert [(now["state"], now["context_kept"]) for now in statuses] == [
            ("suspended", False)
        ] * 3
        gpuckpt("resume", "--tree", family.pid)
        digests = family.reach(len(family.digests) + 3)
    assert len(set(digests)) == len(digests)


def test_nccls_heartbeat_ends_a_suspended_process_unless_it_is_set_as_the_manual_says(spawn):
    def rank(**variables):
        quick = {"TORCH_NCCL_DUMP_ON_TIMEOUT": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100}
        return Steps(spawn(*WORKLOAD, "nccl_without_pause", **quick, **variables))

    doomed = rank(TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=3)
    spared = [
        rank(TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=3, TORCH_NCCL_ENABLE_MONITORING=0),
        rank(TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=600),
    ]
    for steps in (*spared, doomed):
        steps.reach(20)
        gpuckpt("suspend", steps.pid)
    assert doomed.program.wait(40) == -signal.SIGABRT
    for steps in spared:
        gpuckpt("resume", steps.pid)
        steps.reach(len(steps.digests) + 20)


def test_two_nccl_ranks_on_one_gpu_keep_their_contexts_and_their_results(spawn, tmp_path):
    """Never without --keep-context: restored ranks that share a GPU end in the driver's timeout."""

    def ranks(preload):
        settings = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "GPUCKPT_HIDE_MULTICAST": 1}
        command, store = (sys.executable, "-m", "tests.gpu.nccl_rank"), tmp_path / str(preload)
        # NCCL accepts two ranks on one GPU only if it takes them for different hosts.
        return [
            Steps(spawn(*command, rank, store, preload=preload, NCCL_HOSTID=rank, **settings))
            for rank in "01"
        ]

    plain, ours = ranks(False), ranks(True)
    pids = [rank.pid for rank in ours]
    for _ in range(10):
        ours[0].reach(len(ours[0].digests) + 3)
        left = gpuckpt("suspend", *pids, "--keep-context")
        assert all(rank["tracked_bytes"] > 0 and rank["context_kept"] for rank in left)
        gpuckpt("resume", *pids)
    count = len(ours[0].digests) + 3
    assert ours[0].reach(count) == ours[1].reach(count) == plain[0].reach(count)
    assert len(set(ours[0].reach(count))) == count

"""Times suspends and resumes of one workload, by the stock driver and by gpuckpt."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench.workloads import CORES, DOUBLEWORD, WITH_KEEPER, WORKLOADS
from tools.devkit.cuda import Cuda, CudaError, MiB
from tools.devkit.product import SHIM, gpu_used_mib, gpuckpt, host_bytes
from tools.devkit.remote import Remote
from tools.devkit.services import Keeper

Json = dict[str, Any]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def load(cu: Cuda, row: str) -> None:
    workload, arguments = WORKLOADS[row]
    vars(cu)["workload"] = workload(cu, *arguments)


def on_workload(cu: Cuda, method: str) -> Any:
    return getattr(vars(cu)["workload"], method)()


def by_driver(cu: Cuda, action: str, pid: int) -> Json:
    """The stock driver's API, called from outside, as cuda-checkpoint calls it."""
    phases = {}
    for step in {"suspend": ("Lock", "Checkpoint"), "resume": ("Restore", "Unlock")}[action]:
        phases[step.lower()], code = timed(cu.checkpoint, step, pid)
        if code:
            raise CudaError(step, code)
    return {"seconds": sum(phases.values()), "phases": phases}


def by_gpuckpt(action: str, pid: int) -> Json:
    """The command, timed from its start to its exit."""
    return sample_of(action, *timed(gpuckpt, action, pid))


def phases_of(operation: Json) -> Json:
    """The seconds of each phase of a status's `last_suspend` or `last_resume`, by name."""
    return {phase["name"]: phase["seconds"] for phase in operation["phases"]}


def sample_of(action: str, seconds: float, status: Json) -> Json:
    last = status[f"last_{action}"]
    phases = phases_of(last)
    return {**last, "seconds": seconds, "phases": phases, "image_bytes": status["image_bytes"]}


def run_cycles(row: str, count: int, act: Callable[[str, int], Json], **variables: object) -> Json:
    idle, suspends, resumes = gpu_used_mib(), [], []
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: CORES.get(row)]))
    with Remote(False, ["taskset", "-c", cores], **variables) as program:
        program(load, row)
        result = {"gpu_mib_running": gpu_used_mib() - idle}
        for turn in range(count):
            program(on_workload, "change")
            suspends.append(act("suspend", program.pid))
            if turn == 0:
                result["gpu_mib_suspended"] = gpu_used_mib() - idle
                result["host_mib_suspended"] = host_bytes(program.pid) // MiB
            resumes.append(act("resume", program.pid))
            if not program(on_workload, "is_intact"):
                raise RuntimeError(f"{row}: the memory changed in cycle {turn + 1}")
        result["host_mib_peak"] = host_bytes(program.pid, "VmHWM") // MiB
    return {
        **result,
        "first_suspend": suspends[0],
        "suspend": typical(suspends[1:] or suspends),
        "resume": typical(resumes),
    }


def typical(samples: list[Json]) -> Json:
    """The median of the whole and of each phase, with every sample's time."""
    times = [sample["seconds"] for sample in samples]
    phases = {name: median(s["phases"][name] for s in samples) for name in samples[0]["phases"]}
    result = {**samples[0], "seconds": median(times), "phases": phases, "samples": times}
    if "keeper_seconds" in result:
        result["keeper_seconds"] = median(sample["keeper_seconds"] for sample in samples)
        result["keeper_bytes"] = min(sample["keeper_bytes"] for sample in samples)
    return result


def measure(cu: Cuda, row: str, cycles: int, stock_cycles: int) -> Json:
    result, stock = (
        {"gpuckpt": run_cycles(row, cycles, by_gpuckpt, LD_PRELOAD=SHIM)},
        partial(by_driver, cu),
    )
    if row in WITH_KEEPER:
        with Keeper() as keeper:
            kept = run_cycles(row, cycles + 1, by_gpuckpt, LD_PRELOAD=SHIM, GPUCKPT_KEEPER=1)
            result["keeper"] = {**kept, "context_bytes": keeper.status()["gpus"][0]["bytes"]}
    if stock_cycles and row not in CORES:
        result["stock"] = run_cycles(row, stock_cycles, stock)
    if stock_cycles and row in DOUBLEWORD:
        with tempfile.TemporaryDirectory() as folder:
            library, source = (
                Path(folder, "huge_image.so"),
                Path(__file__).with_name("huge_image.c"),
            )
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
            result["doubleword"] = run_cycles(row, 2, stock, LD_PRELOAD=library)
    return result

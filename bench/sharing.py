"""Workloads that share a GPU through the daemon, and the cost of the router."""

import asyncio
import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bench.cycles import Json, timed
from tools.devkit import product, stand_in
from tools.devkit.cuda import Cuda, GiB
from tools.devkit.remote import Remote
from tools.devkit.services import Daemon, Router

JOBS, STEPS = 3, 500
REQUESTS, STREAMS = 2000, 1000


def start_job(size: int, seed: int, shares: bool, steps: int = STEPS) -> subprocess.Popen[str]:
    words = [sys.executable, "-m", "bench.training_job", *map(str, (size, steps, seed))]
    launcher = [str(product.COMMAND), "run", "--"] if shares else []
    variables = product.environment(False, GPUCKPT_SHARE=1, CUBLAS_WORKSPACE_CONFIG=":4096:8")
    return subprocess.Popen([*launcher, *words], env=variables, stdout=subprocess.PIPE, text=True)


def result_of(job: subprocess.Popen[str]) -> str:
    digest, _ = job.communicate()
    if job.returncode:
        raise RuntimeError(f"a training job has ended with {job.returncode}")
    return digest


def one_step() -> str:
    return result_of(start_job(GiB, 0, False, steps=1))


def fill_what_the_host_cannot_hold(cu: Cuda) -> int:
    """Returns what stays free. Each job's image takes 60% of that."""
    cu.start()
    available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    with contextlib.suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    while cu.free_bytes() * 0.6 * JOBS > 0.65 * available:
        cu.get("cuMemAlloc_v2", GiB)
    return cu.free_bytes()


def training() -> Json:
    """Jobs that each want 60% of the free memory: one after another, and then all at once."""
    with Remote(preload=False) as filler:
        size = filler(fill_what_the_host_cannot_hold) * 3 // 5
        # This brings PyTorch into the page cache.
        one_step()
        start, _ = timed(one_step)
        in_turn, right = timed(lambda: [result_of(start_job(size, n, False)) for n in range(JOBS)])
        with Daemon() as daemon:
            jobs = [start_job(size, seed, True) for seed in range(JOBS)]
            at_once, results = timed(lambda: [*map(result_of, jobs)])
            moves = daemon.log().splitlines()
    if results != right or len(set(right)) < JOBS:
        raise RuntimeError(f"the results are {results}, and were {right}")
    seconds = {"start_seconds": start, "in_turn_seconds": in_turn, "at_once_seconds": at_once}
    return {"bytes": size, **seconds, "log": moves}


def round_trip(connection: http.client.HTTPConnection, model: str) -> float:
    body, began = json.dumps({"model": model, "on_gpu": False}), time.perf_counter()
    connection.request("POST", "/v1/completions", body.encode())
    if (response := connection.getresponse()).status != 200 or not response.read():
        raise RuntimeError(f"the answer has status {response.status}")
    return time.perf_counter() - began


def added_seconds(router_port: int, server_port: int) -> float:
    """Requests through the router take turns with requests straight to its server."""
    through, straight = (
        http.client.HTTPConnection("127.0.0.1", p) for p in (router_port, server_port)
    )
    pairs = [
        (round_trip(through, "a"), round_trip(straight, stand_in.NAME)) for _ in range(REQUESTS)
    ]
    return median(pair[0] for pair in pairs) - median(pair[1] for pair in pairs)


def router() -> Json:
    async def beside_open_streams(port: int) -> float:
        async with stand_in.open_streams(endpoint.port, "a", STREAMS):
            return added_seconds(endpoint.port, port)

    stand_in.allow_all_descriptors()
    config: Json = {"models": {"a": {"command": stand_in.command()}}}
    with (
        tempfile.TemporaryDirectory() as folder,
        Router(Path(folder, "a.toml"), config) as endpoint,
    ):
        port = int(endpoint.post({"model": "a"})[1]["headers"]["host"].rpartition(":")[2])
        return {
            "added_seconds": added_seconds(endpoint.port, port),
            "streams": STREAMS,
            "added_seconds_beside_streams": asyncio.run(beside_open_streams(port)),
        }


MEASUREMENTS = {"training": training, "router": router}

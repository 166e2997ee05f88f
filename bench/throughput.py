"""vLLM's tokens a second under load, with the library and without."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, stdev

from bench.cycles import Json, timed
from bench.engines import SHAPE
from tools.devkit.cuda import GiB
from tools.devkit.engines import VLLM, Server, prompt

ROUNDS, REQUESTS, TOKENS = 8, 64, 200
# With a given size of the cache, vLLM does not mind another server that starts beside it.
HALF_A_GPU = [f"--kv-cache-memory-bytes={8 * GiB}", "--gpu-memory-utilization=0.4"]


def tokens_per_second(server: Server, seed: object) -> float:
    prompts = [prompt((seed, number), TOKENS) for number in range(REQUESTS)]
    with ThreadPoolExecutor(REQUESTS) as pool:
        seconds, _ = timed(lambda: [*pool.map(lambda it: server.generate(it, TOKENS), prompts)])
    return REQUESTS * TOKENS / seconds


def compare(ours: Server, plain: Server, name: str) -> Json:
    """The two servers take turns, and go first in turn. The first round warms up."""
    rates: dict[Server, list[float]] = {ours: [], plain: []}
    for turn in range(ROUNDS + 1):
        for server in (ours, plain) if turn % 2 else (plain, ours):
            rates[server].append(tokens_per_second(server, (name, turn)))
    preloaded, without = rates[ours][1:], rates[plain][1:]
    changes = [100 * (a / b - 1) for a, b in zip(preloaded, without, strict=True)]
    return {
        "preloaded": preloaded,
        "plain": without,
        "first_round": {"preloaded": rates[ours][0], "plain": rates[plain][0]},
        "change_percent": mean(changes),
        "standard_error_percent": stdev(changes) / ROUNDS**0.5,
    }


def vllm(folder: Path, result: Json) -> None:
    def start(preload: bool) -> Server:
        return servers.enter_context(Server(VLLM, SHAPE, folder, HALF_A_GPU, preload))

    VLLM.model(SHAPE, folder)
    with contextlib.ExitStack() as servers:
        with ThreadPoolExecutor() as pool:
            ours, plain = pool.map(start, (True, False))
        result["fresh"] = compare(ours, plain, "fresh")
        ours.gpuckpt("suspend")
        ours.gpuckpt("resume")
        result["resumed"] = compare(ours, plain, "resumed")


ROWS = {"vllm_throughput": vllm}

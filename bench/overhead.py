"""What preloading costs a program that is never suspended, and how soon `status` answers."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import mean, median, stdev

from bench import last_release
from bench.cycles import Json, load, on_workload, timed
from tools.devkit.cuda import Cuda
from tools.devkit.product import SHIM, environment, gpuckpt
from tools.devkit.remote import Remote

BATCHES, TOKENS_A_TURN = 6, 2
TURNS = {"graph": 10, "eager": 50}
SIDES = ("plain", False), ("preloaded", True)
ALLOCATIONS = 4096, 4 << 20
# Like processes differ by 3%, which is half of what is being compared.
ALLOCATION_TURNS = 15


@contextmanager
def compiled(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, name), Path(__file__).with_name(f"{name}.c")
        subprocess.run(["cc", "-O2", "-pthread", source, "-o", program, "-ldl"], check=True)
        yield program


def allocations() -> Json:
    """Nanoseconds for an allocation and its free, by size. The libraries take turns."""
    result: Json = {}
    libraries = {"plain": "", "preloaded": SHIM, "last_release": last_release.library()}
    with compiled("allocation_overhead") as program:
        for size, _, (name, library) in product(
            ALLOCATIONS, range(ALLOCATION_TURNS), libraries.items()
        ):
            variables = environment(False, LD_PRELOAD=library)
            printed = subprocess.check_output([program, str(size)], env=variables)
            result.setdefault(str(size), {}).setdefault(name, []).append(float(printed))
    return result


def calls() -> Json:
    """Nanoseconds a call, by thread count and by the kind of call."""
    with compiled("call_overhead") as program:
        result: Json = {}
        for threads in ("1", "8"):
            for name, preload in SIDES:
                lines = subprocess.check_output([program, threads], env=environment(preload))
                for kind, column in (("gated", 0), ("hooked", 1)):
                    entry = result.setdefault(threads, {}).setdefault(kind, {})
                    entry[name] = median(float(line.split()[column]) for line in lines.splitlines())
        return result


def time_tokens(cu: Cuda, graph: bool, core: int) -> float:
    os.sched_setaffinity(0, [core])
    seconds: float = vars(cu)["workload"].llama.seconds_per_token(graph, TOKENS_A_TURN)
    return seconds


def pairs_of_one_batch() -> Iterator[tuple[str, float, float]]:
    """For each mode and pair of new processes: the plain one's time, and the other's over that."""
    core = max(os.sched_getaffinity(0))
    with ExitStack() as stack:
        programs = [stack.enter_context(Remote(preload)) for preload in (False, True, True, False)]
        for program in programs:
            program.send(load, "llama")
        for program in programs:
            program.result()
        for mode, count in TURNS.items():
            turns = [
                [p(time_tokens, mode == "graph", core) for p in programs] for _ in range(count)
            ]
            for plain, preloaded in ((0, 1), (3, 2)):
                ratio = median(turn[preloaded] / turn[plain] for turn in turns)
                yield mode, median(turn[plain] for turn in turns), ratio


def compare_tokens(pairs: list[tuple[float, float]]) -> Json:
    """Sums up pairs of a plain time and a ratio."""
    added = [100 * (ratio - 1) for _, ratio in pairs]
    return {
        "plain": [seconds for seconds, _ in pairs],
        "preloaded": [seconds * ratio for seconds, ratio in pairs],
        "added_percent": mean(added),
        "standard_error_percent": stdev(added) / len(added) ** 0.5,
    }


def tokens() -> Json:
    """Seconds a token. Like processes differ by as much as the library adds, so it takes many."""
    pairs = [pair for _ in range(BATCHES) for pair in pairs_of_one_batch()]
    return {mode: compare_tokens([p[1:] for p in pairs if p[0] == mode]) for mode in TURNS}


def status() -> Json:
    """The slowest `gpuckpt status` while 32 GiB go out and come back."""
    with Remote(preload=True) as program, ThreadPoolExecutor() as pool:
        program(load, "32g-large")
        program(on_workload, "change")
        cycle = pool.submit(
            lambda: [gpuckpt(action, program.pid) for action in ("suspend", "resume")]
        )
        times = []
        while not cycle.done():
            times.append(timed(gpuckpt, "status", program.pid)[0])
        cycle.result()
        return {"answers": len(times), "slowest_seconds": max(times)}


MEASUREMENTS = {"calls": calls, "allocations": allocations, "tokens": tokens, "status": status}

"""What preloading costs a program that is never suspended, and how soon `status` answers."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

from bench.cycles import Json, load, on_workload, timed
from tools.devkit.cuda import Cuda
from tools.devkit.product import environment, gpuckpt
from tools.devkit.remote import Remote

ROUNDS = 15


def calls() -> Json:
    """Nanoseconds a call, by thread count and by the kind of call."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "call_overhead"), Path(__file__).with_name("call_overhead.c")
        subprocess.run(["cc", "-O2", "-pthread", source, "-o", program, "-ldl"], check=True)
        result: Json = {}
        for threads in ("1", "8"):
            for name, preload in (("plain", False), ("preloaded", True)):
                lines = subprocess.check_output([program, threads], env=environment(preload))
                for kind, column in (("gated", 0), ("hooked", 1)):
                    entry = result.setdefault(threads, {}).setdefault(kind, {})
                    entry[name] = median(float(line.split()[column]) for line in lines.splitlines())
        return result


def time_tokens(cu: Cuda, graph: bool, core: int) -> float:
    os.sched_setaffinity(0, [core])
    seconds: float = vars(cu)["workload"].llama.seconds_per_token(graph)
    return seconds


def tokens() -> Json:
    """Seconds a token. Two processes of each kind take turns, and their spread shows the noise."""
    core = max(os.sched_getaffinity(0))
    with ExitStack() as stack:
        programs = [stack.enter_context(Remote(preload)) for preload in (False, True, True, False)]
        for program in programs:
            program.send(load, "llama")
        for program in programs:
            program.result()
        result = {}
        for mode, graph in (("graph", True), ("eager", False)):
            rounds = [[p(time_tokens, graph, core) for p in programs] for _ in range(ROUNDS)]
            a, b, c, d = (median(times) for times in zip(*rounds, strict=True))
            added = 100 * (mean([b, c]) / mean([a, d]) - 1)
            result[mode] = {"plain": [a, d], "preloaded": [b, c], "added_percent": added}
        return result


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


MEASUREMENTS = {"calls": calls, "tokens": tokens, "status": status}

"""Real inference servers under gpuckpt, beside the stock driver and their own ways to free memory.

Each function fills `result` as it goes, so that a late failure keeps the earlier figures.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from bench.cycles import Json, by_driver, sample_of, timed, typical
from tools.devkit import engine_checks as checks
from tools.devkit import product
from tools.devkit.cuda import Cuda
from tools.devkit.engine_checks import Probe
from tools.devkit.engines import LLAMA, SGLANG, VLLM, Server
from tools.devkit.services import Keeper

SHAPE = os.environ.get("ENGINE_SHAPE", "8b")
DISCARD, KEEP_CONTEXT = ("--discard",), ("--discard", "--keep-context")
IDLE: dict[str, Any] = {"GPUCKPT_IDLE": "8s", "GPUCKPT_DISCARD": 1}
SLEEP, WAKE = "/sleep?level=1", "/wake_up"
SIDES = ("out", "suspend"), ("in", "resume")


def await_pins() -> None:
    """A keeper pins a new image after the suspend, and a resume that came sooner would wait."""
    while product.run("keeper", "status").returncode == 0 and any(
        image["pinned_bytes"] < image["bytes"]
        for image in product.gpuckpt("keeper", "status")["images"]
    ):
        time.sleep(0.05)


def cycles(
    probe: Probe[Server], flags: tuple[str, ...] = (), fills: int = 0, count: int = 3
) -> Json:
    """The first `fills` cycles follow traffic that fills the cache. Only their suspends count."""
    server, suspends, resumes = probe.server, [], []
    for turn in range(count):
        if turn < fills:
            server.fill_cache(time.time())
        seconds, (engine, *_) = timed(server.gpuckpt, "suspend", *flags)
        suspends.append(sample_of("suspend", seconds, engine))
        left = product.gpu_used_mib()
        await_pins()
        seconds, (engine, *_) = timed(server.gpuckpt, "resume")
        resumes.append(sample_of("resume", seconds, engine))
        probe.check()
    return {
        "first_suspend": suspends[0],
        "suspend": typical(suspends[:fills] or suspends[1:] or suspends),
        "resume": typical(resumes),
        "gpu_mib_suspended": left,
    }


def without_discarding(probe: Probe[Server], result: Json) -> None:
    result["start_seconds"] = probe.server.start_seconds
    result["gpu_mib_running"] = product.gpu_used_mib()
    result["fresh"] = cycles(probe)
    probe.server.fill_cache("traffic")
    result["traffic"] = cycles(probe)


@contextlib.contextmanager
def discarding(probe: Probe[Server], result: Json) -> Iterator[None]:
    """Without the keeper, and then with one that lasts for the block."""
    # This shrinks the image that held the whole cache.
    cycles(probe, DISCARD, count=1)
    result["discard"] = cycles(probe, DISCARD, fills=1)
    if probe.server.engine is VLLM:
        result["keep_context"] = cycles(probe, KEEP_CONTEXT, fills=1)
    with Keeper():
        cycles(probe, DISCARD, count=1)
        result["discard_keeper"] = cycles(probe, DISCARD, fills=1, count=5)
        result["keep_context_keeper"] = cycles(probe, KEEP_CONTEXT, fills=1, count=5)
        yield


def under_load(probe: Probe[Server], result: Json, count: int) -> None:
    server = probe.server
    result["cycles_under_load"] = len(checks.cycles_under_load(probe, count))
    checks.discard_under_a_request(server)
    for pid in (server.pid, server.gpuckpt("status")[0]["pid"]):
        checks.cycle_by_signals(probe, pid)
    result["signals_work"] = True


def idle_and_snapshot(probe: Probe[Server], folder: Path, result: Json) -> None:
    result["idle"] = checks.idle_wake(probe)
    result["snapshot"] = checks.snapshot_and_restore(probe, folder / "snapshot")


def swaps(here: Probe[Server], away: Probe[Server], flags: tuple[str, ...]) -> Json:
    """Four swaps, of which the last two are of a server whose cache is full."""
    samples = []
    for turn in range(4):
        if turn >= 2:
            here.server.fill_cache(time.time())
        pids = here.server.pid, away.server.pid
        samples.append(timed(product.gpuckpt, "swap", "--tree", *pids, *flags))
        here, away = away, here
        here.check()
        await_pins()
    seconds, reports = zip(*samples[2:], strict=True)
    # The command's own clock starts after its process has.
    arrivals = [s - r["seconds"] + r["arrived_seconds"] for s, r in samples[2:]]
    phases = [reports[-1][side][0][f"last_{action}"]["phases"] for side, action in SIDES]
    return {
        "seconds": median(seconds),
        "arrived_seconds": median(arrivals),
        "samples": seconds,
        "phases": phases,
    }


def stock_cycle(probe: Probe[Server]) -> Json:
    cu, tree = Cuda(), product.descendants(probe.server.pid)
    cu.cuInit(0)
    pids = [pid for pid in tree if "/dev/nvidia-uvm" in Path(f"/proc/{pid}/maps").read_text()]
    result = {
        action: {"seconds": sum(by_driver(cu, action, pid)["seconds"] for pid in pids)}
        for action in ("suspend", "resume")
    }
    probe.check()
    return result


def own_cycles(probe: Probe[Server], release: str, take_back: str) -> Json:
    """The engine's own endpoints, as `cycles` with one fill. An earlier release has warmed them."""
    server, releases, returns = probe.server, [], []
    server.fill_cache(time.time())
    for _ in range(5):
        releases.append(timed(server.post, release, {})[0])
        left = product.gpu_used_mib()
        returns.append(timed(server.post, take_back, {})[0])
        probe.check()
    return {
        "suspend": {"seconds": releases[0], "samples": releases},
        "resume": {"seconds": median(returns), "samples": returns},
        "gpu_mib_suspended": left,
    }


def plain_vllm(folder: Path, result: Json) -> None:
    """The stock driver and sleep mode, on a server without the library."""
    flags = ["--enable-sleep-mode"]
    with Server(VLLM, SHAPE, folder, flags, preload=False, VLLM_SERVER_DEV_MODE=1) as plain:
        peer = Probe(plain)
        plain.fill_cache("traffic")
        # This comes before a sleep has pinned host memory, which would slow the driver's restore.
        result["stock"] = stock_cycle(peer)
        first_sleep, _ = timed(plain.post, SLEEP, {})
        plain.post(WAKE, {})
        result["own"] = {**own_cycles(peer, SLEEP, WAKE), "first_suspend": {"seconds": first_sleep}}


def vllm(folder: Path, result: Json) -> None:
    with contextlib.ExitStack() as servers:
        first = servers.enter_context(Server(VLLM, SHAPE, folder, GPUCKPT_KEEPER=1))
        without_discarding(probe := Probe(first), result)
        with discarding(probe, result):
            under_load(probe, result, 20)
            first.gpuckpt("suspend", *DISCARD)
            second = servers.enter_context(Server(VLLM, SHAPE, folder, GPUCKPT_KEEPER=1, **IDLE))
            other = Probe(second)
            result["swap"] = swaps(other, probe, DISCARD)
            result["swap_keep_context"] = swaps(other, probe, KEEP_CONTEXT)
            for server in (first, second):
                server.gpuckpt("suspend", *DISCARD)
        try:
            second.gpuckpt("resume")
            idle_and_snapshot(other, folder, result)
        finally:
            # The stock driver needs the host memory.
            servers.close()
            plain_vllm(folder, result)


def sglang(folder: Path, result: Json) -> None:
    with Server(SGLANG, SHAPE, folder, GPUCKPT_KEEPER=1, **IDLE) as server:
        without_discarding(probe := Probe(server), result)
        with discarding(probe, result):
            under_load(probe, result, 10)
        idle_and_snapshot(probe, folder, result)
    flags = ["--enable-memory-saver", "--enable-weights-cpu-backup"]
    with Server(SGLANG, SHAPE, folder, flags, preload=False) as plain:
        peer, paths = Probe(plain), ("/release_memory_occupation", "/resume_memory_occupation")
        first_release, _ = timed(plain.post, paths[0], {})
        plain.post(paths[1], {})
        result["own"] = {**own_cycles(peer, *paths), "first_suspend": {"seconds": first_release}}


def llama(folder: Path, result: Json) -> None:
    with Server(LLAMA, SHAPE, folder, GPUCKPT_KEEPER=1, **IDLE) as server:
        without_discarding(probe := Probe(server), result)
        with Keeper():
            cycles(probe, count=1)
            result["traffic_keeper"] = cycles(probe)
            under_load(probe, result, 10)
        idle_and_snapshot(probe, folder, result)
    with Server(LLAMA, SHAPE, folder, preload=False) as plain:
        peer = Probe(plain)
        plain.fill_cache("traffic")
        result["stock"] = stock_cycle(peer)


ROWS: dict[str, Callable[[Path, Json], None]] = {
    "vllm": vllm,
    "sglang": sglang,
    "llama.cpp": llama,
}


def installed() -> list[str]:
    return [row for row, it in zip(ROWS, (VLLM, SGLANG, LLAMA), strict=True) if it.command()]


def measure(row: Callable[[Path, Json], None], result: Json) -> None:
    with tempfile.TemporaryDirectory() as folder, product.adopting_orphans():
        row(Path(folder), result)

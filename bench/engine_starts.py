"""An engine's time to its first token: from a snapshot in each way, and from a plain start."""

import functools
import mmap
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from bench import last_release
from bench.cold_start import CRIU, set_cache
from bench.cycles import Json, by_driver, phases_of, timed
from bench.engines import SHAPE
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.engine_checks import Probe
from tools.devkit.engines import SGLANG, VLLM, Engine, Server, prompt
from tools.devkit.services import Keeper

SAMPLES, PIECE, STOCK_SHARE = 3, 4 * MiB, "0.3"
COMPILE_CACHES = (
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def first_token(probe: Probe[Server], start: Callable[[], int]) -> float:
    """`start` returns the server's pid. It has ended again afterwards."""
    began = time.perf_counter()
    probe.server.pid = start()
    probe.server.stream(prompt("restored", 8), 1)
    seconds = time.perf_counter() - began
    probe.check()
    probe.server.kill()
    return seconds


def read_directly(folder: Path) -> float:
    """The seconds in which the disk gives all of a folder's bytes to 16 threads."""

    def read(part: list[tuple[Path, int]]) -> None:
        with mmap.mmap(-1, PIECE) as buffer:
            for file, offset in part:
                descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
                os.preadv(descriptor, [buffer], offset)
                os.close(descriptor)

    files = [file for file in folder.rglob("*") if file.is_file()]
    pieces = [(file, at) for file in files for at in range(0, file.stat().st_size, PIECE)]
    with ThreadPoolExecutor(16) as pool:
        return timed(lambda: [*pool.map(read, (pieces[n::16] for n in range(16)))])[0]


class Snapshot:
    """Ends a server in a snapshot by `command`, which is also what restores it."""

    def __init__(self, server: Server, folder: Path, command: Callable[..., Any]) -> None:
        self.probe, self.folder, self.command = Probe(server), folder, command
        tree = product.descendants(server.pid)
        self.seconds = command("snapshot", server.pid, "--to", folder)["seconds"]
        server.await_end(tree)
        server.pid = 0

    def restore(self, warm: bool = True) -> Json:
        def start() -> int:
            reports.append(self.command("restore", self.folder, "--log", f"{self.folder}.log"))
            return int(reports[-1]["pid"])

        reports: list[Any] = []
        samples = []
        for _ in range(SAMPLES):
            size = set_cache(self.folder, warm)
            samples.append(first_token(self.probe, start))
        typical = reports[samples.index(median(samples))]
        resume = max(typical["processes"], key=lambda it: it["tracked_bytes"])["last_resume"]
        return {
            "seconds": median(samples),
            "samples": samples,
            "criu_seconds": typical["criu_seconds"],
            "resume_seconds": resume["seconds"],
            "phases": phases_of(resume),
            "bytes": size,
        }


def by_stock_tools(server: Server, folder: Path) -> Json:
    def criu(action: str, *flags: str) -> None:
        options = [f"-D{folder}", f"--libdir={folder}", "--ext-unix-sk", "--file-locks", "-olog"]
        options += ["--tcp-established", "--network-lock=skip"]
        if subprocess.run([CRIU, action, *options, *flags]).returncode:
            raise RuntimeError((folder / "log").read_text())

    def restore() -> int:
        criu("restore", "--restore-detached")
        for pid in holders:
            by_driver(cu, "resume", pid)
        return tree[0]

    (cu := Cuda()).cuInit(0)
    probe, tree = Probe(server), product.descendants(server.pid)
    holders = [pid for pid in tree if cu.checkpoint_state(pid)[0] == 0]
    for pid in holders:
        by_driver(cu, "suspend", pid)
    folder.mkdir()
    criu("dump", "--tree", str(tree[0]), "--link-remap", "--ghost-limit=1G")
    server.await_end(tree)
    return {"bytes": set_cache(folder, warm=True), "seconds": first_token(probe, restore)}


def starts(engine: Engine, folder: Path, result: Json) -> None:
    """The compile caches are empty for the first server, and warm for the others."""
    caches: dict[str, Any] = {name: folder / "caches" / name for name in COMPILE_CACHES}
    with Server(engine, SHAPE, folder, GPUCKPT_KEEPER=1, **caches) as server:
        result["first_start_seconds"] = server.start_seconds
        ours = Snapshot(server, folder / "ours", product.gpuckpt)
        result["warm"], result["cold"] = ours.restore(), ours.restore(warm=False)
        result["read_seconds"] = read_directly(ours.folder)
        with Keeper():
            product.gpuckpt("keeper", "stage", ours.folder)
            result["staged"] = ours.restore()
    shutil.rmtree(ours.folder)
    with Server(engine, SHAPE, folder, GPUCKPT_LIB=last_release.library(), **caches) as server:
        result["start_seconds"] = server.start_seconds
        result["last_release"] = Snapshot(server, folder / "old", last_release.gpuckpt).restore()
    shutil.rmtree(folder / "old")


def stock_start(engine: Engine, folder: Path, result: Json) -> None:
    """The driver saves the whole KV cache, so a small one keeps the snapshot at about 30 GiB."""
    flags = ["--gpu-memory-utilization" if engine is VLLM else "--mem-fraction-static", STOCK_SHARE]
    # The command serves only to keep uvloop from io_uring.
    with Server(engine, SHAPE, folder, flags, GPUCKPT_DISABLE=1) as server:
        result["stock"] = by_stock_tools(server, folder / "stock")


ROWS = {
    f"{engine.name.lower()}_{name}": functools.partial(row, engine)
    for engine in (VLLM, SGLANG)
    for name, row in (("start", starts), ("stock_start", stock_start))
}

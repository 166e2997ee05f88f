"""The time to a server's first answer: from nothing, from a snapshot, and by the stock tools."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench.cycles import Json, by_driver, timed
from tools.devkit.cuda import Cuda
from tools.devkit.product import (
    COMMAND,
    adopting_orphans,
    descendants,
    environment,
    gpu_used_mib,
    gpuckpt,
    reap,
)
from tools.devkit.services import Keeper

CRIU = os.environ.get("GPUCKPT_CRIU", "criu")
PROMPTS = (1, 2, 3)


class Server:
    """One port, and whichever tree of processes answers on it."""

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log, self.tree = folder / "server.log", list[int]()

    def start(self, preload: bool) -> None:
        # Without the library, the command serves only to keep uvloop from io_uring.
        plain = [] if preload else ["env", "-u", "LD_PRELOAD"]
        program = [*plain, sys.executable, "-m", "tools.devkit.front", str(self.port)]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [COMMAND, "run", "--no-io-uring", "--", *program],
                env=environment(False, GPUCKPT_KEEPER=1),
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.tree = [self.process.pid]

    def ask(self, token: int) -> Any:
        url = f"http://127.0.0.1:{self.port}/{token}"
        for _ in range(2000):
            with (
                contextlib.suppress(urllib.error.URLError),
                urllib.request.urlopen(url, timeout=60) as reply,
            ):
                return json.load(reply)["answer"]
            time.sleep(0.005)
        raise RuntimeError(f"the server does not answer: {self.log.read_text()}")

    def first_answer(self, start: Callable[[], object]) -> tuple[float, list[Any]]:
        """The seconds up to the first answer, and the answers to all prompts."""
        began = time.perf_counter()
        start()
        first, seconds = self.ask(PROMPTS[0]), time.perf_counter() - began
        self.tree = descendants(self.tree[0])
        return seconds, [first, *map(self.ask, PROMPTS[1:])]

    def end(self) -> None:
        """Kill what is left of it, and wait until its pids are free."""
        if not self.tree:
            return
        for pid in self.tree:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        for _ in range(500):
            if reap(self.tree):
                break
            time.sleep(0.02)
        self.tree = []


@contextlib.contextmanager
def server_in_folder() -> Iterator[tuple[Server, Path]]:
    with tempfile.TemporaryDirectory() as name, adopting_orphans():
        server = Server(Path(name))
        try:
            yield server, Path(name, "snapshot")
        finally:
            server.end()


def set_cache(folder: Path, warm: bool) -> int:
    """Bring a folder's files into the page cache or out of it, and return their size."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        with file.open("rb", buffering=0) as opened:
            os.fsync(opened.fileno())
            if not warm:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and opened.read(16 << 20):
                pass
    return sum(file.stat().st_size for file in files)


def by_snapshot() -> tuple[Json, list[Any]]:
    with server_in_folder() as (server, folder):
        idle = gpu_used_mib()
        plain, expected = server.first_answer(lambda: server.start(preload=True))
        result: Json = {
            "start": plain,
            "save": timed(gpuckpt, "snapshot", server.tree[0], "--to", folder)[0],
        }
        server.end()
        if gpu_used_mib() > idle:
            raise RuntimeError("the server has not left the GPU")

        def restore(name: str) -> None:
            report = gpuckpt("restore", folder, "--log", server.log)
            server.tree, resume = [report["pid"]], report["processes"][0]["last_resume"]
            result[f"{name}_parts"] = {"criu": report["criu_seconds"], "resume": resume["seconds"]}
            if bool(resume["keeper_bytes"]) != (name == "staged"):
                raise RuntimeError(f"the keeper has uploaded {resume['keeper_bytes']} bytes")

        def measure_restore(name: str) -> None:
            result["bytes"] = set_cache(folder, warm=name != "cold")
            result[name], answers = server.first_answer(lambda: restore(name))
            server.end()
            if answers != expected:
                raise RuntimeError(f"the {name} restore has changed an answer")

        measure_restore("cold")
        measure_restore("warm")
        with Keeper():
            result["stage"] = timed(gpuckpt, "keeper", "stage", folder)[0]
            measure_restore("staged")
        result["criu_bytes"] = set_cache(folder / "criu", warm=False)
        return result, expected


def by_stock_tools(cu: Cuda, expected: list[Any]) -> Json:
    def criu(action: str, *flags: str) -> None:
        options = [f"-D{folder}", f"--libdir={folder}", "--tcp-close", "--ext-unix-sk", "-olog"]
        if subprocess.run([CRIU, action, *options, *flags]).returncode:
            raise RuntimeError((folder / "log").read_text())

    def restore() -> None:
        criu("restore", "--restore-detached")
        server.tree = tree
        for pid in holders:
            by_driver(cu, "resume", pid)

    def save() -> None:
        for pid in holders:
            by_driver(cu, "suspend", pid)
        criu("dump", "--tree", str(tree[0]), "--link-remap")

    with server_in_folder() as (server, folder):
        folder.mkdir()
        result: Json = {"start": server.first_answer(lambda: server.start(preload=False))[0]}
        tree = server.tree
        holders = [pid for pid in tree if cu.checkpoint_state(pid)[0] == 0]
        result["save"] = timed(save)[0]
        server.end()
        result["bytes"] = set_cache(folder, warm=True)
        result["warm"], answers = server.first_answer(restore)
        if answers != expected:
            raise RuntimeError("the stock restore has changed an answer")
        return result


def measure() -> Json:
    if not shutil.which(CRIU):
        raise RuntimeError("it needs root, and CRIU 4 on the PATH or in GPUCKPT_CRIU")
    ours, expected = by_snapshot()
    return {"gpuckpt": ours, "stock": by_stock_tools(Cuda(), expected)}

"""What the tests and the benchmark do to a running engine. Each raises if an answer changes."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from tools.devkit import product
from tools.devkit.engines import LLAMA, Client, Server, prompt, streaming

Served = TypeVar("Served", bound=Client)


class Probe(Generic[Served]):
    """A greedy request whose prompt stays in the prefix cache.

    An engine computes a prompt that it has cached with other kernels than a new one, so there are
    two right answers. A prefix cache that pointed at discarded blocks would give a third.
    """

    def __init__(self, server: Served) -> None:
        self.server, self._tokens = server, prompt("probe", 600)
        self._right = [self._ask(), self._ask()]
        self.check()
        other = [*prompt("other", 300), *self._tokens[300:]]
        if server.complete(other, 8) in self._right:
            raise RuntimeError("the answer does not depend on the prompt's start")
        self.check()

    def _ask(self) -> Any:
        return self.server.complete(self._tokens, 8)

    def check(self) -> None:
        if (answer := self._ask()) not in self._right:
            raise RuntimeError(f"the probe's answer is {answer}, and was {self._right}")


def await_state(server: Server, state: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while (engine := server.gpuckpt("status")[0])["state"] != state or engine["phase"]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the engine is not {state}: {engine}")
        time.sleep(0.02)


def cycles_under_load(probe: Probe[Server], count: int) -> list[int]:
    """Every second cycle discards. Returns the bytes that each has discarded.

    The probe comes once the streams have ended, since a batch's size changes its rounding.
    """
    server, discarded = probe.server, []
    for turn in range(count):
        # llama.cpp serves four requests at a time.
        with streaming(server, turn, 4 if server.engine is LLAMA else 32, 100):
            engine = server.gpuckpt("suspend", *["--discard"] * (turn % 2))[0]
            discarded.append(engine["last_suspend"]["discarded_bytes"])
            server.gpuckpt("resume")
        probe.check()
    return discarded


def discard_under_a_request(server: Server) -> None:
    """A request that is under way keeps its blocks, and gives the answer of an undisturbed one."""

    def answer(disturb: Callable[[], object]) -> list[str]:
        with streaming(server, "alone", 1, 150) as texts:
            disturb()
        return texts

    right = [answer(tuple), answer(tuple)]
    disturbed = answer(lambda: (server.gpuckpt("suspend", "--discard"), server.gpuckpt("resume")))
    if disturbed not in right:
        raise RuntimeError(f"a request's answer is {disturbed}, and was {right}")


def cycle_by_signals(probe: Probe[Server], pid: int) -> None:
    os.kill(pid, signal.SIGUSR1)
    await_state(probe.server, "suspended")
    os.kill(pid, signal.SIGUSR2)
    await_state(probe.server, "running")
    probe.check()


def idle_wake(probe: Probe[Server]) -> dict[str, Any]:
    """Wait for a server under `GPUCKPT_IDLE` to leave, and time the request that brings it back."""
    server = probe.server
    await_state(server, "suspended")
    idle, used = server.gpuckpt("status")[0], product.gpu_used_mib()
    began = time.perf_counter()
    server.stream(prompt("wake", 8), 1)
    seconds = time.perf_counter() - began
    probe.check()
    discarded = idle["last_suspend"]["discarded_bytes"]
    return {"seconds": seconds, "gpu_mib_idle": used, "discarded_bytes": discarded}


def snapshot_and_restore(probe: Probe[Server], folder: Path) -> dict[str, Any]:
    """End the server in a snapshot, and time its restore from the page cache to a first token."""
    server = probe.server
    tree = product.descendants(server.pid)
    saved = product.gpuckpt("snapshot", server.pid, "--to", folder, "--discard")
    server.await_end(tree)
    server.pid = 0
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        with file.open("rb", buffering=0) as opened:
            while opened.read(64 << 20):
                pass
    began = time.perf_counter()
    server.pid = product.gpuckpt("restore", folder, "--log", f"{server.log}.restored")["pid"]
    server.stream(prompt("restored", 8), 1)
    seconds, size = time.perf_counter() - began, sum(file.stat().st_size for file in files)
    probe.check()
    shutil.rmtree(folder)
    return {"save_seconds": saved["seconds"], "seconds": seconds, "bytes": size}

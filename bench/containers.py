"""vLLM's time to its first token from a snapshot, on the host and in an unprivileged container."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench.cycles import Json
from bench.engines import SHAPE
from bench.snapshots import running
from tools.devkit import namespaces, product
from tools.devkit.engine_checks import Probe
from tools.devkit.engines import START_SECONDS, VLLM, Client, prompt
from tools.devkit.services import Daemon

SAMPLES = 3


def restores(folder: Path, is_contained: bool, *flags: str) -> Json:
    """One line runs often. Its first run takes the snapshot, and its second fills the cache."""
    port, log, started = product.free_port(), folder / f"{is_contained}.log", folder / "started"
    client = Client(VLLM, port, str(VLLM.model(SHAPE, folder)), log.read_text)
    line = [*flags, "--name=vllm", "--discard", f"--pid-file={started}"]
    line += [f"--snapshot-when-ready=http://127.0.0.1:{port}{VLLM.ready}", "--"]
    line += [
        *(VLLM.command() or []),
        *VLLM.words,
        client.model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]

    @contextlib.contextmanager
    def serving(outcome: str) -> Iterator[None]:
        started.unlink(missing_ok=True)
        log.write_text("")
        launcher, deadline = namespaces.LAUNCHER * is_contained, time.monotonic() + START_SECONDS
        with running(line, log, launcher, VLLM_WORKER_MULTIPROC_METHOD="spawn") as process:
            while not started.exists() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            if not started.exists() or outcome not in log.read_text():
                raise RuntimeError(f"the log lacks {outcome!r}: {log.read_text()[-4000:]}")
            try:
                with namespaces.network_of(process.pid):
                    yield
            except BaseException:
                waited = time.time() - started.stat().st_mtime
                print(f"{waited:.1f} s after its start: {log.read_text()[-4000:]}", file=sys.stderr)
                raise

    with serving("saved "):
        probe, samples = Probe(client), []
    for _ in range(1 + SAMPLES):
        began = time.perf_counter()
        with serving("restored snapshot"):
            client.stream(prompt("restored", 8), 1)
            samples.append(time.perf_counter() - began)
            probe.check()
    return {
        "seconds": median(samples[1:]),
        "samples": samples[1:],
        "with_an_empty_cache": samples[0],
    }


def vllm(folder: Path, result: Json) -> None:
    place = [f"--repo={folder}/repo", f"--cache={folder}/cache"]
    with Daemon("--no-keeper", *place):
        result["in_container"] = restores(folder, True, "--repo=daemon")
        for part in ("repo", "cache"):
            shutil.rmtree(folder / part)
        result["on_host"] = restores(folder, False, *place)


ROWS = {"vllm_container_start": vllm}

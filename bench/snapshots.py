"""A training job's snapshots, CRIU's part of a restore, and a restore over a slow link."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from bench import last_release
from bench.cycles import Json, timed
from tools.devkit import job, product, s3
from tools.devkit.cuda import GiB, MiB

TRAINING_BYTES, TRAINING_STEPS = 32 * GiB, 150
HOST_MIB, LINK_BYTES_PER_SECOND, SAMPLES = 3072, 40 * MiB, 3


@contextlib.contextmanager
def running(
    words: Sequence[object], log: Path, launcher: Sequence[str] = (), **variables: object
) -> Iterator[Any]:
    """`gpuckpt run` with these words, which ends with the block."""
    variables = {
        "PYTHONPATH": product.python_path(),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        **variables,
    }
    with log.open("a") as output:
        process = subprocess.Popen(
            [*launcher, product.COMMAND, "run", *map(str, words)],
            env=product.environment(False, **variables),
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            end(process.pid)


def end(pid: int) -> None:
    for member in (tree := product.descendants(pid)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)
    while not product.reap(tree):
        time.sleep(0.01)


def await_lines(process: Any, file: Path, count: int) -> None:
    while not file.exists() or file.read_text().count("\n") < count:
        if process.poll() is not None:
            raise RuntimeError(f"the job has ended with {process.returncode}")
        time.sleep(0.02)


@contextlib.contextmanager
def workplace() -> Iterator[tuple[Path, list[str]]]:
    """A folder, and the flags for a name and a cache in it."""
    with tempfile.TemporaryDirectory() as folder, product.adopting_orphans():
        yield Path(folder), ["--name=job", f"--cache={folder}/cache"]


def training_snapshots(folder: Path, result: Json) -> None:
    """The longest pause between two steps of a job, over a snapshot by each release."""

    def train(name: str) -> list[object]:
        module = [sys.executable, "-m", "bench.training_job"]
        return ["--", *module, TRAINING_BYTES, TRAINING_STEPS, 1, folder / name]

    def longest_pause(name: str, take: Callable[[int], object], **variables: object) -> float:
        with running(["--no-io-uring", *train(name)], log, (), **variables) as process:
            await_lines(process, folder / name, 20)
            take(process.pid)
            await_lines(process, folder / name, TRAINING_STEPS)
        times = [float(line.split()[1]) for line in (folder / name).read_text().splitlines()]
        return max(after - before for before, after in zip(times, times[1:], strict=False))

    def losses(name: str) -> list[str]:
        return [line.split()[0] for line in (folder / name).read_text().splitlines()]

    log, cache = folder / "log", folder / "cache"
    flags = ["--name=job", f"--repo={folder}/repo"]
    old = functools.partial(
        last_release.gpuckpt, "snapshot", "--leave-running", f"--to={folder}/old"
    )
    result["bytes"] = TRAINING_BYTES
    result["last_release_stall_seconds"] = longest_pause(
        "a", old, GPUCKPT_LIB=last_release.library()
    )
    shutil.rmtree(folder / "old")
    new = functools.partial(
        product.gpuckpt, "snapshot", "--leave-running", *flags, f"--cache={cache}"
    )
    result["stall_seconds"] = longest_pause("b", new)
    shutil.rmtree(folder / "repo")
    with running(train("undisturbed"), log, GPUCKPT_DISABLE=1) as process:
        process.wait()
    flags += [f"--cache={os.environ.get('SNAPSHOT_CACHE', cache)}", "--cache-limit=48G"]
    line = [*flags, "--snapshot-every=1h", *train("preempted")]
    with running(line, log) as process:
        await_lines(process, folder / "preempted", TRAINING_STEPS // 2)
        process.terminate()
        result["sigterm_seconds"] = timed(process.wait)[0]
    with running(line, log) as process:
        process.wait()
    right = losses("undisturbed")
    if len(right) < TRAINING_STEPS or "restored snapshot" not in log.read_text():
        raise RuntimeError(log.read_text())
    if any(losses(name) != right for name in ("b", "preempted")):
        raise RuntimeError("a snapshot has changed a loss")
    result["losses_are_equal"] = True


def take_snapshot(folder: Path, device_mib: int, host_mib: int, *place: str) -> None:
    (folder / "losses.hold").write_text("1")
    command = job.command(folder / "losses", 2, device_mib, host_mib)
    with running(["--", *command], folder / "log") as process:
        await_lines(process, folder / "losses", 1)
        product.gpuckpt("snapshot", process.pid, *place)
        process.wait()


def host_memory() -> Json:
    """One snapshot with much host memory, restored by each release in turn."""

    def criu_seconds(command: Callable[..., Any]) -> float:
        report = command("restore", folder / "snapshot", "--log", folder / "log")
        end(report["pid"])
        return float(report["criu_seconds"])

    with workplace() as (folder, _):
        take_snapshot(folder, 20, HOST_MIB, f"--to={folder}/snapshot")
        commands = (last_release.gpuckpt, product.gpuckpt)
        old, new = zip(*([*map(criu_seconds, commands)] for _ in range(1 + SAMPLES)), strict=True)
    return {
        "bytes": HOST_MIB * MiB,
        "last_release_seconds": median(old[1:]),
        "seconds": median(new[1:]),
    }


def slow_link() -> Json:
    """A restore with an empty cache, through a gateway whose replies share one slow line."""
    free_at, line, samples = 0.0, threading.Lock(), []

    def through_the_line(_: s3.Relay, ask: Callable[[], s3.Reply]) -> s3.Reply:
        nonlocal free_at
        reply = ask()
        with line:
            free_at = arrives_at = (
                max(free_at, time.monotonic()) + len(reply[2]) / LINK_BYTES_PER_SECOND
            )
        time.sleep(max(0, arrives_at - time.monotonic()))
        return reply

    with (
        workplace() as (folder, flags),
        s3.seaweedfs(folder) as port,
        s3.gateway_to(port) as gateway,
    ):
        flags.append("--repo=s3://models/bench")
        take_snapshot(folder, 400, 100, *flags)
        gateway.meddle = through_the_line
        for _ in range(SAMPLES):
            shutil.rmtree(folder / "cache")
            seconds, report = timed(product.gpuckpt, "restore", *flags, "--log", folder / "log")
            samples.append(seconds)
            end(report["pid"])
    size = report["fetched_bytes"]
    return {
        "bytes": size,
        "download_seconds": size / LINK_BYTES_PER_SECOND,
        "seconds": median(samples),
    }


ROWS = {"training_snapshots": training_snapshots}
MEASUREMENTS = {
    "host_memory": host_memory,
    "slow_link": slow_link,
}

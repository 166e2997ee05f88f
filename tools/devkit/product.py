"""The built library and command."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
if "INSTALLED_IN" in os.environ:
    # The folder into which `pip install --target` has put the wheel.
    PACKAGES = Path(os.environ["INSTALLED_IN"]).resolve()
    COMMAND, BINARIES = PACKAGES / "bin/gpuckpt", PACKAGES / "libexec/gpuckpt"
else:
    PACKAGES, BINARIES = ROOT / "tools/python", ROOT / "target/release"
    COMMAND = BINARIES / "gpuckpt"
SHIM = BINARIES / "libgpuckpt.so"
DROP_IN = BINARIES / "dropin/cuda-checkpoint"
SIMULATED_DRIVER = BINARIES / "sim"
PR_SET_CHILD_SUBREAPER = 36


def environment(preload: bool, **variables: object) -> dict[str, str]:
    """This process's environment, for a program with or without the library."""
    extra = {
        "PYTHONPATH": f"{ROOT}:{PACKAGES}",
        **({"LD_PRELOAD": SHIM} if preload else {}),
        **variables,
    }
    return {**os.environ, **{name: str(value) for name, value in extra.items()}}


def python_path() -> str:
    """For a program that needs this process's packages beside ours."""
    return f"{ROOT}:{PACKAGES}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def run(*words: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run the command, whatever comes of it."""
    return subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def gpuckpt(*words: object) -> Any:
    """Run the command, which must succeed, and return its JSON."""
    done = run(*words, "--json")
    if done.returncode:
        raise RuntimeError(f"exit {done.returncode}: {done.stderr}")
    return json.loads(done.stdout)


def host_bytes(pid: int, field: str = "VmRSS") -> int:
    """One of the memory figures in /proc/PID/status."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def descendants(pid: int) -> list[int]:
    """The process and all below it, each before its children."""
    children: list[str] = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            children += (task / "children").read_text().split()
    return [pid, *(below for child in children for below in descendants(int(child)))]


def is_alive(pid: int) -> bool:
    """Whether the process exists and has not ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """The orphans of a killed tree keep their pids until somebody waits for them."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def reap(pids: list[int]) -> bool:
    """Wait for those that are our children and have ended, and say whether all pids are free."""
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
    return not any(Path(f"/proc/{pid}").exists() for pid in pids)


def gpu_used_mib() -> int:
    """The memory in use on all GPUs, by any process."""
    return sum(_of_each_gpu("memory.used"))


def gpu_total_mib() -> int:
    """The first GPU's capacity."""
    return _of_each_gpu("memory.total")[0]


def _of_each_gpu(field: str) -> list[int]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return [*map(int, subprocess.check_output(query).split())]

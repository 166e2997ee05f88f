"""A suspend to a file and the resume from a cold disk, beside that disk's own direct reads."""

import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.cold_start import set_cache
from bench.cycles import Json, by_gpuckpt, load, on_workload, timed
from tools.devkit.cuda import GiB, MiB
from tools.devkit.product import gpuckpt, host_bytes
from tools.devkit.remote import Remote

PIECE, SAMPLE = 4 * MiB, 6 * GiB


def direct_read_rate(file: str, threads: int, start: int) -> float:
    def read(first: int) -> None:
        with mmap.mmap(-1, PIECE, mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            for offset in range(start + first * PIECE, start + SAMPLE, threads * PIECE):
                os.preadv(descriptor, [buffer], offset)

    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    with ThreadPoolExecutor(threads) as pool:
        seconds = timed(lambda: list(pool.map(read, range(threads))))[0]
    os.close(descriptor)
    return SAMPLE / 1e9 / seconds


def measure() -> Json:
    with tempfile.TemporaryDirectory() as folder, Remote(preload=True) as program:
        program(load, "32g-large")
        program(on_workload, "change")
        before = host_bytes(program.pid)
        out = gpuckpt("suspend", program.pid, "--to", folder)
        added = host_bytes(program.pid, "VmHWM") - before
        gigabytes = set_cache(Path(folder), warm=False) / 1e9
        back = by_gpuckpt("resume", program.pid)
        if not program(on_workload, "is_intact"):
            raise RuntimeError("the memory changed")
        (file,) = out["image_files"]
        rates = [direct_read_rate(file, threads, n * SAMPLE) for n, threads in enumerate((4, 16))]
    return {
        "suspend_seconds": out["last_suspend"]["seconds"],
        "resume_seconds": back["seconds"],
        "added_host_mib": added // MiB,
        "read_gb_per_s": gigabytes / back["phases"]["copy_in"],
        "disk_gb_per_s": max(rates),
    }

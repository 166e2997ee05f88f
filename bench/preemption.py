"""Whether the GPU preempts a kernel of a restored process for another process.

The kernel lasts 100 ms. One of seconds would end in the driver's timeout, so never lengthen it.
"""

import time
from statistics import median

from bench.cycles import Json, by_driver
from tools.devkit.cuda import Cuda
from tools.devkit.product import gpuckpt
from tools.devkit.remote import Remote

KERNEL_SECONDS = 0.1


def tiny_kernel(cu: Cuda) -> float:
    start = time.perf_counter()
    cu.spin(0)
    cu.cuCtxSynchronize()
    return time.perf_counter() - start


def wait_behind(busy: Remote, waiting: Remote) -> float:
    """The seconds that a tiny kernel takes, 10 ms into the other process's long one."""
    times = []
    for program in (busy, waiting):
        program(tiny_kernel)
    for _ in range(3):
        busy(Cuda.spin, KERNEL_SECONDS)
        time.sleep(0.01)
        times.append(waiting(tiny_kernel))
        busy(tiny_kernel)
    return median(times)


def measure() -> Json:
    with Remote(True) as ours, Remote(False) as stock, Remote(False) as waiting:
        for program in (ours, stock, waiting):
            program(Cuda.start)
        result = {"fresh": wait_behind(ours, waiting)}
        for name, flags in (("keep_context", ["--keep-context"]), ("gpuckpt", [])):
            gpuckpt("suspend", ours.pid, *flags)
            gpuckpt("resume", ours.pid)
            result[name] = wait_behind(ours, waiting)
        for action in ("suspend", "resume"):
            waiting(by_driver, action, stock.pid)
        return {**result, "stock": wait_behind(stock, waiting)}

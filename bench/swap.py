"""Two servers that do not fit on the card together take turns on it."""

from functools import partial
from statistics import median
from typing import Any

from bench.cycles import Json, by_driver, load, on_workload, run_cycles, timed
from tools.devkit.cuda import Cuda
from tools.devkit.product import gpuckpt
from tools.devkit.remote import Remote
from tools.devkit.services import Keeper

ROW, SWAPS = "44g-server", 6


def swaps(**variables: Any) -> Json:
    """The first two swaps fill and pin the images, and are left out."""
    with Remote(True, **variables) as away, Remote(True, **variables) as here:
        away(load, ROW)
        gpuckpt("suspend", away.pid)
        here(load, ROW)
        times = []
        for _ in range(SWAPS):
            here(on_workload, "change")
            seconds, report = timed(gpuckpt, "swap", here.pid, away.pid)
            here, away = away, here
            if not here(on_workload, "is_intact"):
                raise RuntimeError("a swap has changed the memory")
            times.append(seconds)
    out, back = report["out"]["last_suspend"], report["in"]["last_resume"]
    return {"seconds": median(times[2:]), "samples": times, "out": out, "in": back}


def measure() -> Json:
    result = {"gpuckpt": swaps()}
    with Keeper():
        result["keeper"] = swaps(GPUCKPT_KEEPER=1)
    stock = run_cycles(ROW, 1, partial(by_driver, Cuda()))
    return {
        **result,
        "stock": {"seconds": stock["suspend"]["seconds"] + stock["resume"]["seconds"]},
    }

"""Measure the link, the stock driver and gpuckpt in one run, and write the figures as JSON."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from bench import (
    cold_start,
    containers,
    cycles,
    discard,
    disk,
    engine_starts,
    engine_tables,
    engines,
    link,
    overhead,
    preemption,
    report,
    savings,
    sharing,
    snapshots,
    swap,
    switching,
    tables,
    throughput,
)
from bench.workloads import ROWS
from tools.devkit.cuda import Cuda, CudaError

SECTIONS: dict[str, Mapping[str, Callable[[Path, cycles.Json], None]]] = {
    "engines": engines.ROWS,
    "switching": switching.ROWS,
    "starts": {**engine_starts.ROWS, **containers.ROWS},
    "throughput": throughput.ROWS,
    "jobs": snapshots.ROWS,
}
# The simulated driver is enough for these.
ON_ANY_DRIVER = {"router", "host_memory", "slow_link"}
WITH_ENGINES = {row: (name, it) for name, rows in SECTIONS.items() for row, it in rows.items()}


def machine() -> cycles.Json:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpu, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    cores = len(os.sched_getaffinity(0))
    return {
        "gpu": gpu,
        "driver": driver,
        "cores": cores,
        "kernel": platform.release().split("-")[0],
    }


def main() -> None:
    others = {**overhead.MEASUREMENTS, **savings.MEASUREMENTS, **sharing.MEASUREMENTS}
    others |= {"cold_start": cold_start.measure, "disk": disk.measure, "swap": swap.measure}
    others |= {"discard": discard.measure, "preemption": preemption.measure}
    others |= snapshots.MEASUREMENTS
    known = [*WITH_ENGINES, *ROWS, *others]
    parser = argparse.ArgumentParser("python3 -m bench", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"{', '.join(known)} (default: all whose engine is installed)",
    )
    parser.add_argument("--cycles", type=int, default=4, help="for gpuckpt (default: 4)")
    parser.add_argument("--stock-cycles", type=int, default=2, help="0 skips it (default: 2)")
    parser.add_argument(
        "--out", type=Path, default=Path("results.json"), help="default: results.json"
    )
    parser.add_argument("--add", action="store_true", help="go on with the run that is in --out")
    parser.add_argument("--weights", type=Path, help="a safetensors file whose image is measured")
    arguments = parser.parse_args()
    for file in filter(None, (arguments.weights, arguments.add and arguments.out)):
        if not file.is_file():
            parser.error(f"there is no file {file}")
    if unknown := set(arguments.rows) - set(known):
        parser.error(f"no row {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    missing = set(engines.ROWS) - set(engines.installed())
    missing |= {*switching.ROWS, *throughput.ROWS} if "vllm" in missing else set()
    missing |= {row for row in SECTIONS["starts"] if row.partition("_")[0] in missing}
    if absent := missing & set(arguments.rows):
        parser.error(f"{', '.join(sorted(absent))} is not installed")
    if arguments.cycles < 2 or arguments.stock_cycles < 0:
        parser.error("--cycles must be at least 2, and --stock-cycles at least 0")
    try:
        cu = Cuda()
        cu.cuInit(0)
        results = json.loads(arguments.out.read_text()) if arguments.add else {}
        if not (arguments.rows and set(arguments.rows) <= ON_ANY_DRIVER):
            results = results or {"machine": machine(), "link": link.measure(), "rows": {}}
    except (OSError, CudaError) as error:
        sys.exit(f"bench: this needs an NVIDIA GPU, its driver and nvidia-smi: {error}")

    failed, rows = [], arguments.rows or [row for row in known if row not in missing]
    if arguments.weights:
        others["real_weights"] = lambda: savings.real_weights(arguments.weights)
        rows = [*rows, "real_weights"]
    for row in rows:
        print(f"measuring {row}", file=sys.stderr, flush=True)
        try:
            if row in ROWS:
                counts = arguments.cycles, arguments.stock_cycles
                results["rows"][row] = cycles.measure(cu, row, *counts)
            elif row in WITH_ENGINES:
                section, measure = WITH_ENGINES[row]
                results.setdefault(section, {})[row] = {}
                engines.measure(measure, results[section][row])
            else:
                results[row] = others[row]()
        except Exception:
            print(f"bench: {row} failed: {traceback.format_exc()}", file=sys.stderr)
            failed.append(row)
        finally:
            rounded = json.loads(json.dumps(results), parse_float=lambda it: round(float(it), 6))
            arguments.out.write_text(json.dumps(rounded, indent=1) + "\n")
    if "engines" in results:
        print(engine_tables.markdown(results))
    print(report.serving(results), end="")
    if not set(rows) <= {*WITH_ENGINES, *sharing.MEASUREMENTS, *snapshots.MEASUREMENTS}:
        print(tables.markdown(results))
    if failed:
        sys.exit(f"bench: these rows failed: {', '.join(failed)}")


if __name__ == "__main__":
    # The figures so far are written also after `timeout`.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The programs must find no keeper but the benchmark's own.
    with tempfile.TemporaryDirectory() as os.environ["GPUCKPT_RUNTIME_DIR"]:
        main()

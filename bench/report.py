"""Rewrite the tables and the chart in docs/ from the stored results. The chart needs matplotlib.

Usage: python3 -m bench.report
"""

import json

from bench import engine_tables, sharing_tables, snapshot_tables, tables
from bench.cycles import Json
from tools.devkit.product import ROOT

ENGINES, RESULTS = ROOT / "bench/engines.json", ROOT / "bench/results.json"
VLLM = ROOT / "bench/vllm.json"
SNAPSHOTS = ("vllm_starts", "vllm_stock_start", "sglang_starts", "snapshots", "containers")
# Each is one run, on one host.
SERVING = [ROOT / f"bench/{name}.json" for name in ("switching", "training", *SNAPSHOTS)]
PAGE = ROOT / "docs/reference/benchmarks.md"
END = "<!-- End -->\n"
PEER, OURS = "#9aa0a6", "#1a73e8"


def serving(results: Json) -> str:
    """The figures of the rows that are neither an engine's cycles nor synthetic."""
    parts = (engine_tables.throughput, sharing_tables.markdown, snapshot_tables.markdown)
    return "\n".join(filter(None, (part(results) for part in parts)))


def with_machine(results: Json) -> str:
    return f"{tables.machine(results)}\n{serving(results)}"


def with_cycles(results: Json) -> str:
    return f"{engine_tables.markdown(results)}\n{serving(results)}"


def page() -> str:
    """The page, with each file's figures between its markers."""
    text = PAGE.read_text()
    for file, markdown in (
        (VLLM, with_cycles),
        (ENGINES, engine_tables.markdown),
        *((file, with_machine) for file in SERVING),
        (RESULTS, tables.markdown),
    ):
        start = f"<!-- Made by bench/report.py from {file.name} -->\n"
        before, rest = text.split(start)
        figures = markdown(json.loads(file.read_text()))
        text = f"{before}{start}\n{figures}\n{END}{rest.split(END, 1)[1]}"
    return text


def draw(vllm: Json) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ways = dict(engine_tables.ways("vllm", vllm))
    labels = [label.replace("`", "") for label in ways]
    colours = [OURS if label in engine_tables.OUR_WAYS.values() else PEER for label in ways]
    figure = Figure(figsize=(9, 0.36 * len(ways) + 1.3), layout="constrained")
    figure.suptitle("vLLM with an 8B model, after traffic has filled its KV cache")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, action in zip(panels, ("suspend", "resume"), strict=True):
        bars = panel.barh(labels, [way[action]["seconds"] for way in ways.values()], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=9)
        panel.set(title=action.capitalize(), xlabel="seconds", xmargin=0.14)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpuckpt"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    PAGE.write_text(page())
    draw(json.loads(VLLM.read_text())["engines"]["vllm"])

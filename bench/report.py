"""Rewrite the tables and the chart in docs/ from bench/results.json. The chart needs matplotlib.

Usage: python3 -m bench.report
"""

import json

from bench import tables
from bench.cycles import Json
from tools.devkit.product import ROOT

RESULTS, PAGE = ROOT / "bench/results.json", ROOT / "docs/benchmarks.md"
START, END = "<!-- Made by bench/report.py -->\n", "<!-- End -->\n"


def page(results: Json) -> str:
    """The page, with these figures between its markers."""
    before, rest = PAGE.read_text().split(START)
    return f"{before}{START}\n{tables.markdown(results)}\n{END}{rest.split(END)[1]}"


def draw(results: Json) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = {name: row for name, row in results["rows"].items() if "stock" in row}
    figure = Figure(figsize=(9, 0.54 * len(rows) + 1.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, action, title in zip(
        panels, ("suspend", "resume"), ("Repeated suspend", "Resume"), strict=True
    ):
        for tool, label, shift, colour in (
            ("stock", "stock driver", -0.28, "#9aa0a6"),
            ("gpuckpt", "gpuckpt", 0, "#1a73e8"),
            ("keeper", "with the keeper", 0.28, "#e8710a"),
        ):
            seconds = {
                index + shift: row[tool][action]["seconds"]
                for index, row in enumerate(rows.values())
                if tool in row
            }
            bars = panel.barh([*seconds], [*seconds.values()], 0.28, color=colour, label=label)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.set(title=title, xlabel="seconds", xmargin=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].invert_yaxis()
    panels[1].legend(frameon=False, loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpuckpt"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    measured = json.loads(RESULTS.read_text())
    PAGE.write_text(page(measured))
    draw(measured)

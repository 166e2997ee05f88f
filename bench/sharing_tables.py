"""The figures of workloads that share a GPU, as Markdown."""

from collections.abc import Iterator

from bench.cycles import Json
from bench.tables import table

LABELS = {"serve": "`gpuckpt serve`", "serve_small": "The same, with all weights on the GPU"}


def switches(results: Json) -> Iterator[list[str]]:
    figures = results.get("switching", {})
    if own := figures.get("serve_peers", {}).get("own"):
        yield ["A stop, then a start", f"{figures['serve_peers']['restart_seconds']:.0f}", "-"]
        seconds = own["suspend"]["seconds"] + own["resume"]["seconds"]
        yield ["vLLM's sleep, then its wake", f"{seconds:.2f}", "-"]
    for row, label in LABELS.items():
        if "median_seconds" in (it := figures.get(row, {})):
            yield [label, f"{it['median_seconds']:.2f}", f"{it['p99_seconds']:.2f}"]


def remarks(results: Json) -> Iterator[str]:
    if it := results.get("training"):
        yield (
            f"Three training jobs of {it['bytes'] / 2**30:.0f} GiB take "
            f"{it['at_once_seconds']:.0f} s at once, "
            f"and {it['in_turn_seconds']:.0f} s one after another. "
            f"A job of one step takes {it['start_seconds']:.1f} s."
        )
    if it := results.get("router"):
        yield (
            f"The router adds {it['added_seconds'] * 1e3:.2f} ms to a request, and "
            f"{it['added_seconds_beside_streams'] * 1e3:.2f} ms "
            f"beside {it['streams']} open streams."
        )


def markdown(results: Json) -> str:
    title = "Seconds to the first token of a model that is not running"
    first_tokens = table(title, ["", "Median", "99th percentile"], switches(results))
    return "\n".join(filter(None, [first_tokens, "".join(f"{it}\n" for it in remarks(results))]))

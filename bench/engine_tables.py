"""The figures of the inference servers as Markdown."""

from collections.abc import Iterator
from statistics import mean

from bench.cycles import Json
from bench.tables import machine, table

TITLES = {"vllm": "vLLM", "sglang": "SGLang", "llama.cpp": "llama.cpp"}
OWN_WAYS = {"vllm": "vLLM's sleep mode", "sglang": "SGLang's own release"}
OUR_WAYS = {
    "fresh": "gpuckpt, before any traffic",
    "traffic": "gpuckpt",
    "traffic_keeper": "gpuckpt with the keeper",
    "discard": "`--discard`",
    "discard_keeper": "`--discard` with the keeper",
    "keep_context": "`--discard --keep-context`",
    "keep_context_keeper": "`--discard --keep-context` with the keeper",
}
SWAPS = {"swap": "--discard", "swap_keep_context": "--discard --keep-context"}


def ways(name: str, figures: Json) -> Iterator[tuple[str, Json]]:
    """The label and the figures of each way to leave the GPU that was measured."""
    for key, label in {"stock": "The stock driver", "own": OWN_WAYS.get(name), **OUR_WAYS}.items():
        if label and key in figures:
            yield label, figures[key]


def cycles(name: str, figures: Json) -> Iterator[list[str]]:
    for label, way in ways(name, figures):
        out, back = way["suspend"], way["resume"]
        restore = back.get("phases", {}).get("driver_restore")
        yield [
            label,
            f"{out['seconds']:.2f}",
            f"{back['seconds']:.2f}",
            f"{restore:.2f}" if restore else "-",
            f"{out['image_bytes'] / 2**30:.1f} GiB" if "image_bytes" in out else "-",
            f"{way['gpu_mib_suspended']} MiB" if "gpu_mib_suspended" in way else "-",
        ]


def swaps(figures: Json) -> Iterator[list[str]]:
    if own := figures.get("own") if "swap" in figures else None:
        seconds = f"{own['suspend']['seconds'] + own['resume']['seconds']:.2f}"
        yield ["A sleep, then a wake", seconds, seconds]
    for key, flags in SWAPS.items():
        if swap := figures.get(key):
            yield [f"`swap {flags}`", f"{swap['arrived_seconds']:.2f}", f"{swap['seconds']:.2f}"]


def starts(engines: Json) -> Iterator[list[str]]:
    for name, figures in engines.items():
        if snapshot := figures.get("snapshot"):
            yield [
                TITLES[name],
                f"{figures['start_seconds']:.0f}",
                f"{figures['idle']['seconds']:.2f}",
                f"{snapshot['seconds']:.1f}",
                f"{snapshot['save_seconds']:.1f}",
                f"{snapshot['bytes'] / 2**30:.1f} GiB",
            ]


def remarks(name: str, figures: Json) -> Iterator[str]:
    if "traffic" in figures:
        filled = figures["traffic"]["first_suspend"]["seconds"]
        yield f"It holds {figures['gpu_mib_running'] / 1024:.1f} GiB of the GPU."
        yield f"The first suspend that saves a full cache takes {filled:.2f} s."
    if first := figures.get("own", {}).get("first_suspend"):
        yield f"{OWN_WAYS[name]} takes {first['seconds']:.1f} s the first time."
    if count := figures.get("cycles_under_load"):
        yield f"{count} cycles under streaming requests failed no request and changed no answer."


def throughput(results: Json) -> str:
    figures = results.get("throughput", {}).get("vllm_throughput", {})
    rows = (
        [
            label,
            *(f"{mean(load[side]):.0f}" for side in ("plain", "preloaded")),
            f"{load['change_percent']:+.2f}% ± {load['standard_error_percent']:.2f}",
        ]
        for key, label in (("fresh", "Never suspended"), ("resumed", "After a cycle"))
        if (load := figures.get(key))
    )
    return table("vLLM's tokens a second under load", ["", "Plain", "Preloaded", "Change"], rows)


def markdown(results: Json) -> str:
    engines, parts = results.get("engines", {}), [machine(results)]
    columns = ["Suspend", "Resume", "The driver's part", "Host image", "In use on the GPU"]
    for name, figures in engines.items():
        parts.append(table(f"{TITLES[name]}, in seconds", ["", *columns], cycles(name, figures)))
        parts.append("".join(f"{sentence}\n" for sentence in remarks(name, figures)))
        title = f"A swap of two {TITLES[name]} servers, in seconds"
        parts.append(table(title, ["", "Until the other runs", "In all"], swaps(figures)))
    columns = ["A plain start", "From idle", "From a snapshot", "To save that", "On disk"]
    parts.append(table("Seconds to a first token", ["", *columns], starts(engines)))
    return "\n".join(filter(None, parts))

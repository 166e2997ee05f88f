"""The figures of snapshots and restores, as Markdown."""

from collections.abc import Iterator

from bench.cycles import Json
from bench.tables import table

WAYS = {
    "stock": "The stock driver with CRIU",
    "last_release": "The last release",
    "cold": "A cold disk",
    "warm": "The page cache",
    "staged": "Staged in the keeper",
    "on_host": "`gpuckpt run --repo` on the host",
    "in_container": "The same through the daemon, in a container",
}


def starts(results: Json) -> Iterator[list[str]]:
    for row, it in results.get("starts", {}).items():
        plain = {
            "first_start_seconds": "A first start",
            "start_seconds": "A start, with warm compile caches",
        }
        for key, label in (plain | {"read_seconds": "Only reading the snapshot"}).items():
            yield from [[f"`{row}`", label, f"{it[key]:.2f}"]] if key in it else []
        for key, label in WAYS.items():
            yield from [[f"`{row}`", label, f"{it[key]['seconds']:.2f}"]] if key in it else []


def remarks(results: Json) -> Iterator[str]:
    if "losses_are_equal" in (it := results.get("jobs", {}).get("training_snapshots", {})):
        yield (
            f"A snapshot holds a training job of {it['bytes'] >> 30} GiB up for "
            f"{it['stall_seconds']:.1f} s, and for {it['last_release_stall_seconds']:.1f} s with "
            f"the last release. The one for SIGTERM takes {it['sigterm_seconds']:.1f} s."
        )
    if it := results.get("host_memory"):
        yield (
            f"With {it['bytes'] >> 30} GiB of host memory, CRIU's part of a restore takes "
            f"{it['seconds']:.2f} s, and {it['last_release_seconds']:.2f} s with the last release."
        )
    if it := results.get("slow_link"):
        yield (
            f"A restore of {it['bytes'] >> 20} MiB takes {it['seconds']:.2f} s over a link on "
            f"which its bytes take {it['download_seconds']:.2f} s."
        )


def markdown(results: Json) -> str:
    first_tokens = table("Seconds to a first token", ["Row", "From", ""], starts(results))
    return "\n".join(filter(None, [first_tokens, "".join(f"{it}\n" for it in remarks(results))]))

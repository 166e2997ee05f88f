"""The figures of snapshots and restores, as Markdown."""

from collections.abc import Iterator
from itertools import compress

from bench.cycles import Json
from bench.tables import table
from tools.devkit.cuda import GiB

PARTS = {"seconds": "In all", "criu_seconds": "CRIU's part", "resume_seconds": "The resume"}
WITHOUT_A_RESTORE = {
    "first_start_seconds": "A first start",
    "start_seconds": "A start, with warm compile caches",
    "read_seconds": "Only reading the snapshot",
}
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
        for key, label in WITHOUT_A_RESTORE.items():
            if key in it:
                yield [f"`{row}`", label, f"{it[key]:.2f}", "-", "-", "-"]
        for key, label in WAYS.items():
            if way := it.get(key):
                times = (f"{way[part]:.2f}" if part in way else "-" for part in PARTS)
                size = f"{way['bytes'] / GiB:.1f} GiB" if "bytes" in way else "-"
                yield [f"`{row}`", label, *times, size]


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
    header = ["Row", "From", *PARTS.values(), "On disk"]
    rows = list(starts(results))
    filled = [any(row[column] != "-" for row in rows) for column in range(len(header))]
    header, *rows = (list(compress(line, filled)) for line in (header, *rows))
    first_tokens = table("Seconds to a first token", header, rows)
    return "\n".join(filter(None, [first_tokens, "".join(f"{it}\n" for it in remarks(results))]))

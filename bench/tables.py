"""The benchmark's JSON as Markdown."""

from collections.abc import Iterable, Iterator
from statistics import mean, median

from bench.cycles import Json

ACTIONS = ("first_suspend", "suspend", "resume")


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"### {title}\n\n{body}" if len(lines) > 2 else ""


def comparison(row: Json, action: str, tool: str = "gpuckpt") -> str:
    ours = row[tool][action]["seconds"]
    if "stock" not in row:
        return f"{ours:.2f}"
    stock = row["stock"][action]["seconds"]
    return f"{stock:.2f} → {ours:.2f} (**{stock / ours:.1f}x**)"


def doubleword(row: Json) -> str:
    alone = row.get("doubleword")
    return f"{alone['suspend']['seconds']:.2f} / {alone['resume']['seconds']:.2f}" if alone else "-"


def traffic(ours: Json) -> list[str]:
    out, back = ours["suspend"], ours["resume"]
    sizes = [
        out["bytes"],
        *(c[f"{kind}_bytes"] for c in (out, back) for kind in ("skipped", "sent")),
    ]
    share = f"{out['image_bytes'] / out['bytes']:.3f}" if out["bytes"] else "-"
    return [*(str(size >> 20) for size in sizes), share]


def types(results: Json) -> Iterator[list[str]]:
    for name, kind in results.get("types", {}).items():
        rate, link = kind["up_gb_per_s"], results["link"]["up_gb_per_s"]
        yield [name, f"{kind['image']:.3f}", f"{rate:.1f} GB/s ({rate / link:.0%})"]
    if real := results.get("real_weights"):
        yield [f"{real['bytes'] >> 20} MiB of {real['name']}", f"{real['image']:.3f}", "-"]


def savings_cost(results: Json) -> Iterator[list[str]]:
    cost = results.get("savings_cost")
    for action, name in (("suspend", "Repeated suspend"), ("resume", "Resume")) if cost else ():
        off, on = (results["savings_cost"][kind][action]["seconds"] for kind in ("off", "on"))
        yield [name, f"{off:.3f} s", f"{on:.3f} s", f"{on / off - 1:+.1%}"]


def cold_starts(results: Json) -> Iterator[list[str]]:
    if start := results.get("cold_start"):
        ours, stock = start["gpuckpt"], start["stock"]
        yield ["A plain start", f"{stock['start']:.2f}", "-", "-"]
        for name, tool, key in (
            ("The stock driver with CRIU, warm page cache", stock, "warm"),
            ("gpuckpt, cold page cache", ours, "cold"),
            ("gpuckpt, warm page cache", ours, "warm"),
            ("gpuckpt, staged in the keeper", ours, "staged"),
        ):
            if key in tool:
                gain = f" (**{stock['warm'] / tool[key]:.1f}x**)" * (tool is ours and key != "cold")
                size = f"{tool['bytes'] / 2**30:.1f} GiB"
                yield [name, f"{tool[key]:.2f}{gain}", f"{tool['save']:.1f}", size]


def with_keeper(results: Json) -> Iterator[list[str]]:
    for name, row in results["rows"].items():
        if kept := row.get("keeper"):
            back = kept["resume"]
            share = (
                back["keeper_bytes"] / 1e9 / back["keeper_seconds"] / results["link"]["up_gb_per_s"]
            )
            times = (comparison(row, action, "keeper") for action in ACTIONS)
            upload = f"{back['keeper_seconds']:.3f} ({share:.0%})"
            yield [name, *times, upload, f"{kept['context_bytes'] >> 20} MiB"]


def swaps(results: Json) -> Iterator[list[str]]:
    if swap := results.get("swap"):
        stock = swap["stock"]["seconds"]
        yield ["A stock suspend, then a stock resume", f"{stock:.2f}"]
        for name, key in (("`gpuckpt swap`", "gpuckpt"), ("The same with the keeper", "keeper")):
            yield [name, f"{swap[key]['seconds']:.2f} (**{stock / swap[key]['seconds']:.1f}x**)"]


def phases(ours: Json, link: Json) -> list[str]:
    out, back = ours["suspend"]["phases"], ours["resume"]["phases"]
    gigabytes = ours["suspend"]["bytes"] / 1e9

    def copy(seconds: float, direction: str) -> str:
        share = gigabytes / seconds / link[f"{direction}_gb_per_s"]
        return f"{seconds:.3f} ({share:.0%})" if gigabytes else "-"

    return [
        copy(ours["first_suspend"]["phases"]["copy_out"], "down"),
        copy(out["copy_out"], "down"),
        f"{out['unmap']:.3f}",
        f"{out['shrink'] + out['driver_lock'] + out['driver_checkpoint']:.3f}",
        f"{back['driver_restore'] + back['driver_unlock'] + back['grow']:.3f}",
        copy(back["copy_in"], "up"),
    ]


def memory(row: Json) -> list[str]:
    ours = row["gpuckpt"]
    extra = f"{ours['host_mib_peak'] - row['stock']['host_mib_peak']:+}" if "stock" in row else "-"
    running, fast = ours["gpu_mib_running"], ours["suspend"]["bytes"] >> 20
    on_gpu = [running, f"{fast} ({fast / running:.0%})", ours["gpu_mib_suspended"]]
    return [*map(str, on_gpu), str(ours["host_mib_peak"]), extra]


def overheads(results: Json) -> Iterator[list[str]]:
    for threads, kinds in results.get("calls", {}).items():
        for kind, ns in kinds.items():
            plain, preloaded = ns["plain"], ns["preloaded"]
            name = f"A {kind} call, {threads} thread{'s' * (threads != '1')}"
            yield [name, f"{plain:.1f} ns", f"{preloaded:.1f} ns", f"{preloaded - plain:+.1f} ns"]
    for size, samples in results.get("allocations", {}).items():
        plain, preloaded = (median(samples[kind]) / 1000 for kind in ("plain", "preloaded"))
        name = f"An allocation of {int(size) >> 10} KiB, with its free"
        yield [name, f"{plain:.1f} µs", f"{preloaded:.1f} µs", f"{preloaded - plain:+.1f} µs"]
    for mode, token in results.get("tokens", {}).items():
        times = (f"{1000 * mean(token[kind]):.3f} ms" for kind in ("plain", "preloaded"))
        added = f"{token['added_percent']:+.2f}% ± {token['standard_error_percent']:.2f}"
        yield [f"A token, {mode}", *times, added]


def preemption(results: Json) -> Iterator[list[str]]:
    for key, label in (
        ("fresh", "Was never suspended"),
        ("keep_context", "Was cycled with `--keep-context`"),
        ("gpuckpt", "Was restored by gpuckpt"),
        ("stock", "Was restored by the stock driver"),
    ):
        if waits := results.get("preemption"):
            yield [label, f"{1000 * waits[key]:.1f} ms"]


def machine(results: Json) -> str:
    host, link = results["machine"], results["link"]
    return (
        f"{host['gpu']}, driver {host['driver']}, {host['cores']} cores, "
        f"Linux {host['kernel']}. The link ran at {link['up_gb_per_s']:.1f} GB/s up and "
        f"{link['down_gb_per_s']:.1f} GB/s down.\n"
    )


def markdown(results: Json) -> str:
    link, rows = results["link"], results["rows"].items()
    parts = [
        machine(results),
        table(
            "Seconds, stock driver → gpuckpt",
            ["Row", "First suspend", "Repeated suspend", "Resume", "Doubleword's method alone"],
            (
                [name, *(comparison(row, action) for action in ACTIONS), doubleword(row)]
                for name, row in rows
            ),
        ),
        table(
            "Seconds, stock driver → gpuckpt with the keeper",
            ["Row", "First suspend", "Repeated suspend", "Resume", "Upload", "Keeper's GPU memory"],
            with_keeper(results),
        ),
        table("A swap of two servers of 44 GiB", ["", "Seconds"], swaps(results)),
        table(
            "gpuckpt's phases in seconds, with each copy's share of the link",
            ["Row", "First copy out", "Copy out", "Unmap", "Checkpoint", "Restore", "Copy in"],
            ([name, *phases(row["gpuckpt"], link)] for name, row in rows),
        ),
        table(
            "Memory in MiB",
            [
                "Row",
                "GPU, running",
                "Fast path",
                "GPU, suspended",
                "Host peak",
                "Over stock's peak",
            ],
            ([name, *memory(row)] for name, row in rows),
        ),
        table(
            "Bytes of a repeated cycle, in MiB",
            ["Row", "Raw", "Skipped out", "Sent out", "Skipped in", "Sent in", "Image / raw"],
            ([name, *traffic(row["gpuckpt"])] for name, row in rows),
        ),
        table("The code on each type", ["Type", "Image / raw", "Copy in"], types(results)),
        table(
            "The cost of the savings on incompressible data",
            ["", "All off", "Default", "Added"],
            savings_cost(results),
        ),
        table(
            "Cold starts, in seconds",
            ["", "To the first answer", "To save", "On disk"],
            cold_starts(results),
        ),
        table("The cost of preloading", ["", "Plain", "Preloaded", "Added"], overheads(results)),
        table(
            "A tiny kernel beside another process's kernel of 100 ms",
            ["The other process", "The tiny kernel takes"],
            preemption(results),
        ),
    ]
    if disk := results.get("disk"):
        read, ceiling = disk["read_gb_per_s"], disk["disk_gb_per_s"]
        parts.append(
            f"A suspend of 32 GiB to a file took {disk['suspend_seconds']:.1f} s, and added "
            f"{disk['added_host_mib']} MiB to the process's memory. The resume read it from the "
            f"cold disk at {read:.2f} GB/s, {read / ceiling:.0%} of that disk's direct reads.\n"
        )
    if discard := results.get("discard"):
        without, added = discard["without"]["seconds"], discard["with"]["seconds"]
        parts.append(
            f"The Llama-shaped model resumed in {without:.3f} s, and in {added:.3f} s beside a "
            f"discarded cache of 20 GiB of random data: {1000 * (added - without):+.0f} ms.\n"
        )
    if status := results.get("status"):
        parts.append(
            f"During a cycle of 32 GiB, the slowest of {status['answers']} `gpuckpt status` "
            f"commands took {1000 * status['slowest_seconds']:.0f} ms.\n"
        )
    return "\n".join(filter(None, parts))

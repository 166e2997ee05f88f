"""Four vLLM servers behind `gpuckpt serve`, beside vLLM's sleep mode and beside a restart."""

import itertools
import sys
import time
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from bench.cycles import Json, timed
from bench.engines import SHAPE, SLEEP, WAKE, own_cycles
from tools.devkit import product
from tools.devkit.engine_checks import Probe
from tools.devkit.engines import VLLM, Client, Server, prompt
from tools.devkit.services import Router, workloads

NAMES, SWITCHES, REFILL_EVERY = "abcd", 100, 25
# It is shorter than a block of the prefix cache, and so has one right answer.
PROMPT = prompt("switch", 8)
# What a server takes beside its cache. The reserve is for the keeper, the headroom, and the 2 GiB
# and more by which a server outgrows its share under traffic.
WEIGHTS_AND_CONTEXT, RESERVE = 17 << 30, 5 << 30


def first_token(client: Any, model: str) -> tuple[float, str]:
    """The seconds to the first token, and the whole answer."""
    began = time.perf_counter()
    options = {"max_tokens": 8, "temperature": 0, "stream": True}
    chunks = client.completions.create(model=model, prompt=PROMPT, **options)
    first = next(chunks)
    seconds = time.perf_counter() - began
    return seconds, "".join(chunk.choices[0].text for chunk in itertools.chain([first], chunks))


def rotate(router: Router, result: Json) -> None:
    import openai

    client = openai.OpenAI(base_url=router.url, api_key="none", max_retries=0, timeout=900)
    result["start_seconds"], _ = first_token(client, NAMES[-1])
    probes = {name: Probe(Client(VLLM, router.port, name, router.log)) for name in NAMES}
    right = {name: first_token(client, name)[1] for name in NAMES}
    for name in NAMES:
        statuses = product.gpuckpt("status", "--tree", workloads()[name]["pid"])
        if not any((it["last_suspend"] or {}).get("discarded_bytes") for it in statuses):
            raise RuntimeError(
                "vLLM lacks gpuckpt's plugin; install the wheel, or set INSTALLED_IN"
            )
        probes[name].server.fill_cache(name)
    samples, tiers = result.setdefault("samples", []), result.setdefault("tiers", {})
    for turn, name in enumerate(itertools.islice(itertools.cycle(NAMES), SWITCHES), 1):
        tier = workloads()[name]["tier"]
        seconds, answer = first_token(client, name)
        samples.append(seconds)
        tiers[tier] = tiers.get(tier, 0) + 1
        if answer != right[name]:
            raise RuntimeError(f"{name} has answered {answer!r}, and earlier {right[name]!r}")
        probes[name].check()
        if turn % REFILL_EVERY == 0 and turn < SWITCHES:
            probes[name].server.fill_cache(turn)
    result["median_seconds"] = median(samples)
    result["p99_seconds"] = quantiles(samples, n=100, method="inclusive")[-1]
    result["overview"] = product.gpuckpt("top")
    result["statuses"] = product.gpuckpt("list")


def switches(folder: Path, result: Json, *flags: str) -> None:
    """It fills `result` as it goes, so that a failure or an interrupt keeps the earlier samples."""
    words = [*(VLLM.command() or []), *VLLM.words, str(VLLM.model(SHAPE, folder)), *flags]
    model = {"command": [*words, "--host", "127.0.0.1", "--port", "{port}"], "gpus": [0]}
    config: Json = {"models": dict.fromkeys(NAMES, model)}
    with Router(folder / "models.toml", config, PYTHONPATH=product.python_path()) as router:
        try:
            rotate(router, result)
        except BaseException:
            print(router.log(), file=sys.stderr)
            raise


def peers(folder: Path, result: Json) -> None:
    """Sleep mode, and the end of one server with the start of the next. Neither is preloaded."""
    flags = ["--enable-sleep-mode"]
    with Server(VLLM, SHAPE, folder, flags, preload=False, VLLM_SERVER_DEV_MODE=1) as plain:
        probe = Probe(plain)
        plain.post(SLEEP, {})
        plain.post(WAKE, {})
        result["own"] = own_cycles(probe, SLEEP, WAKE)
        stop_seconds, _ = timed(plain.kill)
        result["restart_seconds"] = stop_seconds + plain.start_seconds


def small_caches(folder: Path, result: Json) -> None:
    """All weights fit on the GPU, and one server's cache beside them."""
    total = product.gpu_total_mib() << 20
    share = (total - (len(NAMES) - 1) * WEIGHTS_AND_CONTEXT - RESERVE) / total
    switches(folder, result, "--gpu-memory-utilization", f"{share:.2f}")
    if result["tiers"].keys() != {"trimmed"}:
        raise RuntimeError(f"not all weights have stayed on the GPU: {result['tiers']}")


ROWS = {"serve": switches, "serve_small": small_caches, "serve_peers": peers}

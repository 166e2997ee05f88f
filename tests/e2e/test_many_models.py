"""More servers than fit, behind one router: the bound on a wait, and kills at random.

MODELS_COUNT, MODELS_SECONDS and MODELS_SEED make the second test a long run.
"""

import contextlib
import http.client
import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import eventually
from tools.devkit import product, stand_in
from tools.devkit.cuda import GiB, MiB
from tools.devkit.product import gpuckpt
from tools.devkit.services import Router, workloads

pytestmark = pytest.mark.sim
COUNT = int(os.environ.get("MODELS_COUNT", 6))
SECONDS = float(os.environ.get("MODELS_SECONDS", 25))
SEED = int(os.environ.get("MODELS_SEED", 1))


def test_five_servers_start_at_once_and_none_waits_for_more_than_a_turn_of_each_other(
    daemon, spawn, fill_gpu
):
    fill_gpu(leave=500 * MiB)
    names, stop = "abcde", threading.Event()
    ports = {name: product.free_port() for name in names}
    for name, port in ports.items():
        words = [word.format(port=port) for word in stand_in.command(8, 192)]
        spawn(
            product.COMMAND, "run", "--", *words, preload=False, GPUCKPT_SHARE=1, GPUCKPT_NAME=name
        )
    for port in ports.values():
        eventually(lambda port=port: stand_in.is_listening(port), 90)

    def ask(name):
        assert stand_in.ask(ports[name]) == "right"

    def constant_load():
        while not stop.is_set():
            ask("a")

    def arrivals():
        lines = daemon.log().splitlines()
        return [line.split('"')[1] for line in lines if " to running in " in line]

    def ask_and_count_those_before(name):
        before = len(arrivals())
        ask(name)
        since = arrivals()[before:]
        return Counter(since[: since.index(name)] if name in since else [])

    with ThreadPoolExecutor(5) as pool:
        load = pool.submit(constant_load)
        try:
            for _ in range(3):
                for overtakers in pool.map(ask_and_count_those_before, names[1:]):
                    # One of them may have been arriving when the request came.
                    assert overtakers.total() <= len(names) and max([0, *overtakers.values()]) <= 2
        finally:
            stop.set()
        load.result()
    assert arrivals().count("a") >= 3


@pytest.mark.timeout(SECONDS + 60 + 20 * COUNT)
def test_kills_at_random_lose_no_other_process_and_no_byte(start_daemon, cards, tmp_path):
    (cards / "0").write_text(f"{4 * GiB - 500 * MiB} {4 * GiB - 500 * MiB}\n")
    rng = random.Random(SEED)
    # The router starts the daemons that follow this one.
    start_daemon(turn="200ms", keeper=True)
    models = {
        f"m{n}": {"command": stand_in.command(4, rng.choice((32, 160)))} for n in range(COUNT)
    }
    config = {"models": models, "listen": product.free_port(), "daemon": {"turn": "200ms"}}
    counts, killed, pids, stop = Counter(), set(), {}, threading.Event()

    def keep_asking(rng):
        while not stop.is_set():
            # The first few are asked for most, as real models are.
            name = rng.choice([*models][: rng.choice((3, COUNT))])
            try:
                code, answer = router.post({"model": name})
            except (OSError, http.client.HTTPException):
                code = None
            counts[code] += 1
            if code == 200:
                assert answer["choices"][0]["text"] == "right"
                pids.setdefault(name, set()).add(answer["pid"])
            time.sleep(rng.random() / 5)

    def kill_a_server():
        daemons_pid()
        with contextlib.suppress(IndexError, ProcessLookupError):
            name, workload = rng.choice(sorted(workloads().items()))
            os.kill(workload["pid"], signal.SIGKILL)
            kills[name] += 1
            counts["servers"] += 1
            killed.add(workload["pid"])

    def check_that_only_the_killed_have_ended():
        lines = router.log().rpartition("listening on http")[2].splitlines()
        assert not Counter(it.split('"')[1] for it in lines if has_ended(it)) - kills, router.log()
        # Such a server lives on, and the router's next restart would hide that it is lost.
        assert not [it for it in lines if "driver_restore failed" in it]

    def restart_the_router():
        check_that_only_the_killed_have_ended()
        killed.update(product.descendants(router.process.pid))
        router.kill()
        router.start()
        kills.clear()
        assert router.post({"model": [*models][rng.randrange(COUNT)]})[0] == 200

    kills, sizes = Counter(), []
    with (
        Router(tmp_path / "models.toml", config, CUDA_VISIBLE_DEVICES="0,1") as router,
        ThreadPoolExecutor(4) as pool,
    ):
        assert router.post({"model": [*models][-1]})[0] == 200
        clients = [pool.submit(keep_asking, random.Random(SEED + n)) for n in range(4)]
        try:
            # The daemon lives through the second half, in which its memory is watched.
            start = time.monotonic()
            while (part := (time.monotonic() - start) / SECONDS) < 1:
                time.sleep(rng.random() * 3)
                if part > 0.5:
                    sizes.append(product.host_bytes(daemons_pid()))
                    kill_a_server()
                elif counts["daemons"] and counts["routers"] < 6 * part:
                    restart_the_router()
                    counts["routers"] += 1
                elif not counts["daemons"] or rng.random() < 0.6:
                    os.kill(daemons_pid(), signal.SIGKILL)
                    counts["daemons"] += 1
                else:
                    kill_a_server()
        finally:
            stop.set()
        for client in clients:
            client.result()
        for name in models:
            eventually(lambda name=name: router.post({"model": name})[0] == 200, 90)
        check_that_only_the_killed_have_ended()
        assert all(product.is_alive(pid) for its in pids.values() for pid in its - killed)
        assert not any(it["cuda_state"] == 3 for it in gpuckpt("list") if is_ours(it, router))
        threads = len(list(Path(f"/proc/{daemons_pid()}/task").iterdir()))
    print(f"{counts}; the daemon's KiB: {[it >> 10 for it in sizes[:: 1 + len(sizes) // 12]]}")
    assert all(counts[it] for it in (200, "daemons", "routers", "servers"))
    assert threads <= 2 * COUNT + 10
    assert sizes[-1] <= max(sizes[: 1 + len(sizes) // 2]) + 4 * MiB


def daemons_pid():
    """Waits for one that listens."""

    def ask():
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"{os.environ['GPUCKPT_RUNTIME_DIR']}/daemon-{os.geteuid()}.sock")
            return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)

    return eventually(ask)


def has_ended(line):
    return " WARN " in line and ("is started again" in line or "cannot start" in line)


def is_ours(status, router):
    return status["pid"] in product.descendants(router.process.pid)

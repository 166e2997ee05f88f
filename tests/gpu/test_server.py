"""An unchanged PyTorch server leaves the GPU and comes back while it answers requests."""

import itertools
import json
import random
import signal
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import await_state, eventually, status
from tools.devkit.cuda import GiB
from tools.devkit.product import gpu_used_mib, gpuckpt

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.timeout(300)]
PROMPTS = range(1, 5)


def ask(port, token):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/{token}", timeout=60) as reply:
        return json.load(reply)


def test_twenty_cycles_under_requests_change_no_output(spawn):
    idle = gpu_used_mib()
    serve = (sys.executable, "-m", "tools.devkit.llama", "0")
    plain, server = spawn(*serve, preload=False), spawn(*serve)
    plain_port, port = (int(program.stdout.readline()) for program in (plain, server))
    expected = {token: ask(plain_port, token) for token in PROMPTS}
    assert len({digests[0] for digests in expected.values()}) == len(PROMPTS)
    plain.kill()
    plain.wait()
    answers, stop = [], threading.Event()

    def client():
        for token in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(PROMPTS)):
            answers.append(ask(port, token) == expected[token])

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            for turn in range(20):
                eventually(lambda seen=len(answers): len(answers) > seen + 1)  # noqa: B008
                by_signal = turn % 2
                server.send_signal(signal.SIGUSR1) if by_signal else gpuckpt("suspend", server.pid)
                await_state(server, "suspended")
                assert gpu_used_mib() <= idle
                server.send_signal(signal.SIGUSR2) if by_signal else gpuckpt("resume", server.pid)
                await_state(server, "running")
        finally:
            stop.set()
        for finished in clients:
            finished.result()
    now = status(server)
    print(len(answers), "requests;", now["last_suspend"], now["last_resume"])
    assert all(answers)
    assert now["cycles"] == 20 and now["tracked_bytes"] > 14 * GiB
    assert gpu_used_mib() > idle + 14 * 1024


def test_twenty_cycles_with_the_keeper_killed_at_random_change_no_output(keeper, spawn):
    server = spawn(sys.executable, "-m", "tools.devkit.llama", "0", GPUCKPT_KEEPER=1)
    port, rng, outcomes = int(server.stdout.readline()), random.Random(1), []
    expected = {token: ask(port, token) for token in PROMPTS}
    with ThreadPoolExecutor() as pool:
        for turn in range(20):
            # A kill strikes in the suspend, in the resume, or while the server runs.
            moment = rng.choice(["suspend", "resume", "resume", "resume", "never"])
            for command in ("suspend", "resume"):
                done = pool.submit(gpuckpt, command, server.pid)
                if moment == command:
                    time.sleep(rng.uniform(0, 0.6))
                    keeper.kill()
                outcomes.append(done.result()["keeper"]["error"])
            token = PROMPTS[turn % len(PROMPTS)]
            assert ask(port, token) == expected[token], turn
            if moment != "never":
                keeper.start()
    print(outcomes)
    assert None in outcomes[1::2] and "the keeper has gone" in outcomes[1::2]

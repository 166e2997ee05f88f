"""Random commands and accidents, side by side, on a card that holds only some of the processes.

The seed fixes what each actor does, and the machine's timing how their steps interleave. For a long
run, set INTERLEAVINGS_SECONDS and INTERLEAVINGS_SEED.
"""

import collections
import contextlib
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import OUT_OF_MEMORY, eventually, status
from tools.devkit import product
from tools.devkit.cuda import CudaError, MiB
from tools.devkit.product import gpuckpt

SECONDS = float(os.environ.get("INTERLEAVINGS_SECONDS", 20))
SEED = int(os.environ.get("INTERLEAVINGS_SEED", 1))
pytestmark = [pytest.mark.sim, pytest.mark.timeout(SECONDS + 300)]
# Each context takes 64 MiB, and so does the keeper's, with 98 MiB more.
PROCESSES, CARD = 4, 380 * MiB
COMMANDERS = 3
# No wait of a command's is longer than 30 s, so one that takes this long hangs.
HANG = 120


def work(cu, size, seed):
    """Trades a buffer for a new one if there is room, and counts the wrong bytes."""
    cu.buffers = getattr(cu, "buffers", [])
    try:
        cu.buffers += cu.filled(size, seed=seed)
        if len(cu.buffers) > 2:
            cu.cuMemFree_v2(cu.buffers.pop(0).address)
        return cu.wrong_words(cu.buffers)
    except CudaError as error:
        if error.args[1] != OUT_OF_MEMORY:
            raise
        return 0


class Scene:
    def __init__(self, start, keeper, folder):
        self.start, self.keeper, self.folder = start, keeper, folder
        self.apps = [self.launch(slot) for slot in range(PROCESSES)]
        self.killed, self.counts = set(), collections.Counter()
        self.is_over = threading.Event()

    def launch(self, slot):
        app = self.start(GPUCKPT_KEEPER=slot % 2, GPUCKPT_STREAMS=2)
        app(work, 2 * MiB, 1)
        return app

    def kill(self, process):
        process.kill()
        process.wait()

    def command(self, dice):
        pids = [app.pid for app in dice.sample(self.apps, dice.choice([1, 1, 2, 3]))]
        options = [["--keep-context"], ["--wake"], ["--to", self.folder]]
        flags = [flag for option in options if dice.random() < 0.3 for flag in option]
        name = dice.choice(["suspend", "resume", "resume", "swap"][: 3 + (len(pids) > 1)])
        words = [name, *(pids[:2] if name == "swap" else pids), *flags * (name != "resume")]
        line = [product.COMMAND, *map(str, words)]
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as command:
            if dice.random() < 0.1:
                time.sleep(dice.uniform(0, 0.1))
                command.kill()
            try:
                said = command.communicate(timeout=HANG)[1]
            finally:
                command.kill()
        allowed = {0, 1, -signal.SIGKILL} | ({3} if self.killed & set(pids) else set())
        assert command.returncode in allowed, (words, said, [it.stderr() for it in self.apps])
        self.counts[name, command.returncode] += 1

    def accident(self, dice):
        slot = dice.randrange(PROCESSES)
        app, kind = (
            self.apps[slot],
            dice.choice(["stop", "stop", "signal", "signal", "kill", "keeper"]),
        )
        if kind == "stop":
            victim = dice.choice([app, app, self.keeper]).process
            victim.send_signal(signal.SIGSTOP)
            time.sleep(dice.uniform(0, 0.3))
            victim.send_signal(signal.SIGCONT)
        elif kind == "signal":
            app.process.send_signal(dice.choice([signal.SIGUSR1, signal.SIGUSR2]))
        elif kind == "kill":
            self.check(app)
            self.killed.add(app.pid)
            self.kill(app.process)
            self.apps[slot] = self.launch(slot)
        else:
            self.kill(self.keeper.process)
            # It does not start on a full card, and the next restart tries again.
            with contextlib.suppress(RuntimeError):
                self.keeper.start()
        self.counts[kind] += 1
        time.sleep(dice.uniform(0, 0.5))

    def use(self, dice, slot):
        """A call that finds the process suspended wakes it, or waits for a resume."""
        app = self.apps[slot]
        try:
            assert (
                app(work, dice.choice([4096, 2 * MiB, 6 * MiB, 20 * MiB]), dice.getrandbits(20))
                == 0
            )
            self.counts["work"] += 1
        except (RuntimeError, OSError):
            if app.pid not in self.killed:
                raise
        time.sleep(dice.uniform(0, 0.1))

    def check(self, app):
        assert app.process.poll() is None, app.stderr()
        assert status(app)["cuda_state"] != 3, (status(app), app.stderr())
        assert "panicked" not in app.stderr()

    def repeat(self, name, step, *arguments):
        dice = random.Random(f"{SEED} {name}")
        try:
            while not self.is_over.is_set():
                step(dice, *arguments)
        finally:
            self.is_over.set()


def test_no_interleaving_loses_a_process_or_a_byte(start, keeper, fill_gpu, tmp_path):
    scene = Scene(start, keeper, tmp_path / "images")
    empty_card = fill_gpu(leave=CARD)
    with ThreadPoolExecutor(PROCESSES + COMMANDERS + 1) as pool:
        users = [pool.submit(scene.repeat, f"user {n}", scene.use, n) for n in range(PROCESSES)]
        actors = [
            pool.submit(scene.repeat, f"command {n}", scene.command) for n in range(COMMANDERS)
        ]
        actors.append(pool.submit(scene.repeat, "accidents", scene.accident))
        scene.is_over.wait(SECONDS)
        scene.is_over.set()
        try:
            for actor in actors:
                actor.result(HANG)
            empty_card()
            # A signal or a killed command may still be at work.
            pids = [app.pid for app in scene.apps]
            eventually(lambda: gpuckpt("resume", *pids) and all(it.done() for it in users), HANG)
            for app in scene.apps:
                scene.check(app)
                gpuckpt("resume", app.pid)
                assert app(lambda cu: cu.wrong_words(cu.buffers)) == 0
        finally:
            scene.killed.update(app.pid for app in scene.apps)
            for app in scene.apps:
                app.process.kill()
        for user in users:
            user.result()
    print(dict(scene.counts))
    assert all(scene.counts[it] for it in [("suspend", 0), ("resume", 0), ("swap", 0), "work"])

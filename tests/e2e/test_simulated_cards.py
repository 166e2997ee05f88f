"""The simulated cards count only memory that a real driver would count."""

import os
import signal

import pytest

from tests.support import cycle, eventually, fill, intact
from tools.devkit import product
from tools.devkit.cuda import Cuda, GiB, MiB

pytestmark = pytest.mark.sim


def test_a_killed_process_holds_nothing_once_its_pid_is_reused(cards, start):
    watcher = start(preload=False)
    before, killed = watcher(Cuda.free_bytes), start(preload=False)
    assert watcher(Cuda.free_bytes) == before - 64 * MiB
    os.kill(killed.pid, signal.SIGKILL)
    eventually(lambda: not product.is_alive(killed.pid))
    # The test's own process stands for the pid's next owner.
    for suffix in ("", ".alive"):
        (cards / f"{killed.pid}{suffix}").rename(cards / f"{os.getpid()}{suffix}")
    eventually(lambda: watcher(Cuda.free_bytes) == before, 5)


def test_a_restore_needs_no_room_on_a_card_that_the_process_does_not_use(cards, app):
    buffers = fill(app)
    (cards / "0").write_text(f"0 {4 * GiB + 64 * MiB}\n")
    cycle(app)
    assert intact(app, buffers)

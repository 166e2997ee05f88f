"""A suspend finds the moment of rest in a program whose GPU work waits for its own later calls."""

import time

import pytest

from tests.support import cycle, eventually, fill, in_thread
from tools.devkit.cuda import MiB


def contents(cu, buffers):
    return [cu.read(it.address, it.size) for it in buffers]


def loop(cu, waits, launches, kernel_seconds):
    """Each round waits for a value that it writes on another stream, some calls and 20 ms later."""

    def forever():
        while True:
            for stream in waiting:
                cu.cuStreamWaitValue32_v2(stream, flag, cu.rounds + 1, 0)
                cu.spin(kernel_seconds, stream)
            time.sleep(0.02)
            for _ in range(launches):
                cu.spin(0, writing)
                cu.free_bytes()
            cu.cuStreamWriteValue32_v2(writing, flag, cu.rounds + 1, 0)
            cu.rounds += 1

    cu.rounds, flag, writing = 0, cu.holding(bytes(2 * MiB)), cu.stream()
    waiting = [cu.stream() for _ in range(waits)]
    cu.spin(0)
    in_thread(cu, forever)


@pytest.mark.parametrize(
    "shape",
    [(1, 3, 0), (2, 3, 0), (1, 40, 0), (1, 0, 0.015)],
    ids=["plain", "two waits", "many launches", "a long kernel"],
)
def test_a_stream_that_waits_for_a_later_write_is_drained(start, shape):
    app = start(GPUCKPT_TIMEOUT="5s")
    buffers = fill(app)
    expected = app(contents, buffers)
    app(loop, *shape)
    for _ in range(3):
        rounds = app(lambda cu: cu.rounds)
        eventually(lambda rounds=rounds: app(lambda cu: cu.rounds) > rounds + 1)
        cycle(app, "--keep-context")
    assert app(contents, buffers) == expected

"""Living with a caller of the driver's checkpoint API that is not preloaded."""

import pytest

from tests.sharing import share
from tests.support import cycle, fill, intact, refusal, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt


@pytest.fixture
def stock(start):
    caller = start(preload=False)

    def stock(app, actions):
        assert {caller(Cuda.checkpoint, action, app.pid) for action in actions.split()} == {0}

    return stock


@pytest.mark.parametrize("actions", ["Restore", "Restore Unlock", "Restore Unlock Lock Checkpoint"])
def test_a_resume_picks_up_where_the_stock_tool_stopped(app, stock, actions):
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    stock(app, actions)
    app.send(Cuda.wrong_words, buffers)
    assert not app.is_done(wait=0.2) and status(app)["state"] == "suspended"
    gpuckpt("resume", app.pid)
    assert app.result() == 0
    assert app(Cuda.get, "cuCtxGetLimit", 0) == 1024


def test_a_suspend_takes_what_the_stock_tool_restored_off_the_gpu_again(app, stock):
    buffers = fill(app)
    gpuckpt("suspend", app.pid)
    stock(app, "Restore Unlock")
    gpuckpt("suspend", app.pid)
    stock(app, "Restore")
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_a_process_that_the_stock_tool_holds_is_left_to_it(app, stock):
    buffers = fill(app)
    stock(app, "Lock Checkpoint")
    assert "restore and unlock it that way" in refusal(app)
    assert product.run("resume", app.pid).returncode == 1
    stock(app, "Restore Unlock")
    cycle(app)
    assert intact(app, buffers)


def test_status_answers_while_a_memory_call_waits_in_the_driver(app, stock):
    tracked = fill(app) and status(app)["tracked_bytes"]
    handle, address = app(Cuda.create, 2 * MiB), app(Cuda.reserve, 2 * MiB)
    assert status(app)["tracked_bytes"] == tracked + 2 * MiB
    stock(app, "Lock")
    app.send(Cuda.map, address, 2 * MiB, handle)
    assert not app.is_done(wait=0.2) and status(app)["tracked_bytes"] == tracked + 2 * MiB
    stock(app, "Unlock")
    assert app.result() == address


def test_status_says_whether_the_stock_tool_is_safe(start):
    def safe():
        return [status["stock_safe"] for status in gpuckpt("status", owner.pid, borrower.pid)]

    owner, borrower = start(), start()
    assert safe() == [True, True]
    _, theirs = share(owner, borrower)
    assert safe() == [False, False] and "not safe" in product.run("status", borrower.pid).stdout
    borrower(lambda cu: cu.cuIpcCloseMemHandle(theirs.address))
    assert safe() == [True, True]

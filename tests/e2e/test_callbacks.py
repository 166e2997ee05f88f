"""The application's callbacks before a suspend and after a resume."""

import json
import signal
import threading

import pytest

import gpuckpt as api
from tests.support import Array, await_state, complaint, cycle, eventually, fill, intact, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt


def register(cu, name, action=lambda suspension: None):
    """Each call is noted in `cu.events`."""
    events = vars(cu).setdefault("events", [])

    def before(suspension):
        events.append(f"before {name}")
        cu.suspension = suspension
        return action(suspension)

    cu.callbacks = api.add_callbacks(before, lambda: events.append(f"after {name}"), name=name)


def events(app):
    return app(lambda cu: cu.events)


def hang_until_released(cu, name):
    cu.released = threading.Event()
    register(cu, name, lambda _: cu.released.wait())


def test_they_nest_around_a_cycle_and_learn_of_its_flags(app):
    app(register, "a")
    app(register, "b")
    gpuckpt("suspend", app.pid, "--keep-context", "--wake", "--timeout", 9)
    told = app(lambda cu: cu.suspension)
    assert (told.keep_context, told.discard, told.wake) == (True, False, True)
    assert 8 < told.timeout <= 9
    gpuckpt("suspend", app.pid, "--discard")
    assert events(app) == ["before a", "before b"], "it was suspended already"
    gpuckpt("resume", app.pid)
    assert events(app)[2:] == ["after b", "after a"]
    assert "callbacks" in [phase["name"] for phase in status(app)["last_suspend"]["phases"]]


def test_they_may_use_the_gpu_and_mark_memory_for_this_suspend(start):
    def use_as_a_cache(cu, buffer):
        def before(suspension):
            cu.cuCtxSetCurrent(cu.context)
            cu.saved = cu.read(buffer.address, 8)
            cu.mark = api.discardable(array)

        def after():
            cu.cuCtxSetCurrent(cu.context)
            cu.mark.lift()
            cu.write(buffer.address, cu.saved)

        array = Array(buffer.address, (buffer.size,))
        api.add_callbacks(before, after)
        return cu.read(buffer.address, 8)

    app = start(GPUCKPT_DISCARD=1)
    (buffer,) = app(Cuda.filled, 4 * MiB)
    head = app(use_as_a_cache, buffer)
    app.process.send_signal(signal.SIGUSR1)
    await_state(app, "suspended")
    now = gpuckpt("resume", app.pid)
    assert (now["last_suspend"]["discarded_bytes"], now["discardable_bytes"]) == (4 * MiB, 0)
    assert app(Cuda.read, buffer.address, 16) == head + bytes(8)


def test_one_that_raises_fails_the_suspend_and_undoes_the_earlier_ones(app, start):
    def refuse(_):
        raise ValueError("not\nnow")

    other, buffers = start(), fill(app)
    other(register, "other")
    for name, *action in (["a"], ["b", refuse], ["c"]):
        app(register, name, *action)
    said = complaint("suspend", app.pid, other.pid)
    assert "callbacks failed: the callback of b has refused: ValueError: not\\nnow" in said
    assert events(app) == ["before a", "before b", "after a"]
    assert events(other) == ["before other", "after other"]
    assert {status(it)["state"] for it in (app, other)} == {"running"} and intact(app, buffers)


def test_one_that_hangs_fails_the_suspend_and_is_undone_when_it_returns(app):
    buffers = fill(app)
    app(register, "a")
    app(hang_until_released, "b")
    assert "of b has not returned in 200ms" in complaint("suspend", app.pid, "--timeout", "200ms")
    assert events(app) == ["before a", "before b", "after a"] and intact(app, buffers)
    assert "from an earlier command" in complaint("suspend", app.pid, "--timeout", "200ms")
    app(lambda cu: cu.released.set())
    eventually(lambda: events(app)[-1] == "after b")
    cycle(app)
    assert events(app).count("before b") == events(app).count("after b") == 2


def test_an_after_resume_that_fails_or_hangs_does_not_fail_the_resume(start):
    app = start(GPUCKPT_TIMEOUT="500ms")
    app(register, "a")
    app(lambda cu: api.add_callbacks(after_resume=lambda: 1 / 0) and None)
    app(lambda cu: api.add_callbacks(after_resume=threading.Event().wait, name="slow") and None)
    cycle(app)
    assert events(app) == ["before a", "after a"]
    assert "ZeroDivisionError" in app.stderr() and "slow still runs" in app.stderr()


def test_a_controller_that_dies_leaves_no_callback_without_its_second_half(app, begin):
    app(hang_until_released, "a")
    command = begin("suspend", app.pid)
    eventually(lambda: status(app)["phase"] == "callbacks")
    command.kill()
    app(lambda cu: cu.released.set())
    eventually(lambda: events(app) == ["before a", "after a"])
    assert status(app)["state"] == "running"


@pytest.mark.sim
def test_a_suspend_that_is_refused_anyway_calls_none(app):
    app(register, "a")
    app(Cuda.get, "cuMemAllocManaged", MiB, 1)
    assert "managed memory" in complaint("suspend", app.pid) and events(app) == []


def test_an_idle_suspend_calls_them_and_gives_them_time(start):
    app = start(GPUCKPT_IDLE="100ms", GPUCKPT_DISCARD="yes", cuda=False)
    app(register, "a", lambda _: threading.Event().wait(0.3))
    app(Cuda.start)
    await_state(app, "suspended")
    told = app(lambda cu: cu.suspension)
    assert told.discard and told.wake
    assert intact(app, fill(app))
    eventually(lambda: events(app)[:2] == ["before a", "after a"])


def test_the_drivers_checkpoint_api_calls_them_at_lock_and_unlock(app, start):
    controller = start()
    app(register, "a")
    for action, count in (("Lock", 1), ("Checkpoint", 1), ("Restore", 1), ("Unlock", 2)):
        assert controller(Cuda.checkpoint, action, app.pid) == 0
        assert len(events(app)) == count


def test_a_note_reaches_the_user_and_a_removed_callback_is_silent(app):
    app(register, "a", lambda _: "the cache stays")
    assert "\n  a: the cache stays" in product.run("suspend", app.pid).stdout
    assert gpuckpt("resume", app.pid)["notes"] == ["a: the cache stays"]
    app(lambda cu: cu.callbacks.remove())
    cycle(app)
    assert (events(app), status(app)["notes"]) == (["before a", "after a"], [])


def test_a_process_with_callbacks_exits_while_it_is_suspended(app):
    app(register, "a")
    gpuckpt("suspend", app.pid)
    app.send(lambda cu: exit(7))
    assert app.process.wait() == 7


def test_without_the_library_or_with_no_function_registering_says_so(start, app):
    with pytest.raises(RuntimeError, match="started without libgpuckpt.so"):
        start(preload=False)(register, "a")
    with pytest.raises(RuntimeError, match="a str is not a callback"):
        app(lambda cu: api.add_callbacks("later"))


def test_the_c_api(spawn, build):
    program = spawn(build("callbacks", cuda=True))
    *lines, reply = program.stdout.read().splitlines()
    assert (program.wait(), lines) == (0, ["before 2 1", "after 1", "before 2 1"])
    assert "the callback of counter has refused: turn 2" in json.loads(reply)["error"]["message"]


def test_their_thread_takes_faults_and_none_of_the_applications_signals(app):
    def note_mask(cu):
        api.add_callbacks(
            lambda _: setattr(cu, "mask", signal.pthread_sigmask(signal.SIG_BLOCK, []))
        )

    app(note_mask)
    cycle(app)
    assert app(lambda cu: cu.mask) & {signal.SIGSEGV, signal.SIGTERM} == {signal.SIGTERM}

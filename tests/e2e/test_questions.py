"""The questions that PyTorch asks all the time, which the gate holds and does not count."""

import ctypes

import pytest

from tests.support import cycle, eventually, fill, in_thread, intact, sim
from tools.devkit.cuda import ints
from tools.devkit.product import gpuckpt

ANSWERS = {
    "cuCtxGetDevice": (0, 0),
    "cuCtxGetDevice_v2": (0, 0),
    "cuDevicePrimaryCtxGetState": (0, 1),
}


def ask(function, name, context=0):
    """The call's result, and the device or whether its context is active."""
    out = ints(-1)
    is_about_state = name == "cuDevicePrimaryCtxGetState"
    arguments = (0, ints(0), out) if is_about_state else (out, ctypes.c_uint64(context))
    return function(*arguments), out[0]


def past_the_library(cu, name):
    """The driver's own function, by the C library's own `dlsym`."""
    word, libc = ctypes.c_void_p, ctypes.CDLL("libc.so.6")
    libc.dlvsym.restype = word
    address = libc.dlvsym(word(libc._handle), b"dlsym", b"GLIBC_2.2.5")
    real = ctypes.CFUNCTYPE(word, word, ctypes.c_char_p)(address)(cu.library._handle, name.encode())
    assert real != ctypes.cast(getattr(cu.library, name), word).value
    return ctypes.CFUNCTYPE(ctypes.c_int)(real)


@pytest.fixture(params=list(ANSWERS))
def name(request, app):
    if not app(lambda cu, name: hasattr(cu.library, name), request.param):
        pytest.skip("the driver is older than this function")
    return request.param


def test_a_question_waits_at_the_closed_gate(app, name):
    def question(cu):
        return ask(getattr(cu.library, name), name)

    assert app(question) == ANSWERS[name]
    gpuckpt("suspend", app.pid, "--keep-context")
    app.send(question)
    assert not app.is_done(wait=0.2)
    gpuckpt("resume", app.pid)
    assert app.result() == ANSWERS[name]


def test_the_driver_answers_a_question_at_any_point_of_a_cycle(app, name):
    def keep_asking(cu):
        def forever():
            while True:
                cu.seen |= {ask(function, name, context) for context in (0, cu.context)}
                cu.count += 1

        cu.seen, cu.count, function = set(), 0, past_the_library(cu, name)
        in_thread(cu, forever)

    buffers = fill(app)
    app(keep_asking)
    gpuckpt("suspend", app.pid)
    count = app(lambda cu: cu.count)
    eventually(lambda: app(lambda cu: cu.count) > count + 100)
    gpuckpt("resume", app.pid)
    for _ in range(3):
        cycle(app)
    assert app(lambda cu: cu.seen) == {ANSWERS[name]} and intact(app, buffers)


@pytest.mark.sim
def test_a_question_in_flight_does_not_hold_up_a_suspend(app):
    name = "cuCtxGetDevice_v2"

    def stall(cu):
        sim(cu, "Pause", name, True)
        cu.answer = in_thread(cu, lambda: ask(getattr(cu.library, name), name))
        eventually(lambda: sim(cu, "Calls", name) == 1)

    buffers = fill(app)
    app(stall)
    gpuckpt("suspend", app.pid, "--timeout", "5s")
    app(sim, "Pause", name, False)
    assert app(lambda cu: cu.answer()) == ANSWERS[name]
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)

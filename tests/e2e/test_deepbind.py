"""A library that is loaded with RTLD_DEEPBIND does not go round the hooks or the gate."""

import ctypes
import os
import sys

import pytest

from tests.support import cycle, fill, intact
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

FIRST_TO_LOAD_THE_DRIVER = """
import ctypes, os, sys
deep = ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND)
deep.allocate.restype = ctypes.c_uint64
from tools.devkit.cuda import Cuda
Cuda().start()
print(*(deep.allocate(way) and 1 for way in range(4)), flush=True)
input()
"""


def load(cu, path):
    cu.deep = ctypes.CDLL(path, os.RTLD_DEEPBIND)
    cu.deep.allocate.restype, cu.deep.release.argtypes = ctypes.c_uint64, [ctypes.c_uint64]


@pytest.fixture
def library(build):
    return build("deep", shared=True, cuda=True)


def test_its_memory_is_tracked_and_it_can_free_that_of_others(app, library):
    earlier = fill(app)
    app(load, library)
    own = app(lambda cu: [cu.fill(cu.deep.allocate(way), 4 * MiB, way) for way in range(4)])
    tracked = {it["address"] for it in gpuckpt("inspect", app.pid)["allocations"]}
    assert {buffer.address for buffer in own} <= tracked
    cycle(app)
    assert intact(app, own + earlier) and app(lambda cu: cu.deep.own_getppid()) == -7
    assert app(lambda cu: [cu.deep.release(it.address) for it in earlier]) == [0] * len(earlier)
    assert intact(app, app(Cuda.filled, 4 * MiB)) and app.stderr() == ""


@pytest.mark.parametrize("way", range(4))
def test_its_calls_wait_at_the_gate(app, library, way):
    app(load, library)
    gpuckpt("suspend", app.pid, "--keep-context")
    app.send(lambda cu: cu.deep.allocate(way))
    assert not app.is_done(wait=0.2)
    gpuckpt("resume", app.pid)
    assert app.result()


def test_it_may_be_what_first_loads_the_driver(spawn, library):
    program = spawn(sys.executable, "-c", FIRST_TO_LOAD_THE_DRIVER, library)
    assert program.stdout.readline() == "1 1 1 1\n"
    assert gpuckpt("status", program.pid)["tracked_bytes"] == 16 * MiB

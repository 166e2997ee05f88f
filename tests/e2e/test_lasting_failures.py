"""A driver that goes on failing costs no byte, and once it recovers everything works again."""

import ctypes
import itertools

import pytest

from tests.floats import weights
from tests.sharing import Pair, make_exportable
from tests.support import (
    await_rest,
    called_by,
    cycle,
    failing,
    intact,
    of_every_kind,
    sim,
    status,
    survived,
)
from tools.devkit.cuda import Cuda, IpcHandle, MiB
from tools.devkit.product import gpuckpt

pytestmark = [pytest.mark.sim, pytest.mark.timeout(600)]
SETTINGS = {"GPUCKPT_STREAMS": 1, "GPUCKPT_CHUNK_SIZE": "16M", "GPUCKPT_KEEP_IMAGE": 0}
# Every call from the nth on, or every call of one function from its nth on.
SCOPES = ["all", "one function"]
# These come dozens of times a command, and each failure of theirs is also one under "all".
QUESTIONS = ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuDevice", "cuCtxGet")


def sweep(program, scope, prepare, work, check):
    """Runs `work` with lasting failures from each point on. Returns how many points there were."""
    prepare()
    calls = called_by(program, work)
    check()
    points = 0
    for call in ["*"] if scope == "all" else calls:
        for nth in itertools.count(1):
            prepare()
            _, has_struck = failing(program, nth, work, call, lasting=True)
            try:
                check()
            except Exception as error:
                raise AssertionError(f"after {call} had failed from call {nth} on") from error
            points += has_struck
            if not has_struck or (nth == 3 and call.startswith(QUESTIONS)):
                break
    return points


def sweep_command(command, program, pids, scope, is_whole):
    def prepare():
        if command == "resume":
            gpuckpt("suspend", *pids)

    def check():
        gpuckpt("resume", *pids)
        is_whole()
        gpuckpt("suspend", *pids)
        gpuckpt("resume", *pids)
        is_whole()

    return sweep(program, scope, prepare, lambda: survived(command, *pids), check)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    ("command", "kind"),
    [("suspend", "ring"), ("resume", "ring"), ("resume", "direct"), ("resume", "keeper")],
)
def test_a_command_meets_failures_that_last(start, start_keeper, kind, command, scope):
    def is_whole():
        assert intact(app, buffers) and app(Cuda.read, address, len(saved)) == saved
        assert app(lambda cu: cu.get("cuCtxGetLimit", 0)) == stack_size

    if kind == "keeper":
        start_keeper()
    extra = {"ring": {}, "direct": {"GPUCKPT_DIRECT": 1}, "keeper": {"GPUCKPT_KEEPER": 1}}
    app = start(**SETTINGS, **extra[kind])
    buffers, stack_size = app(of_every_kind), app(lambda cu: cu.get("cuCtxGetLimit", 0))
    address = app(Cuda.holding, saved := weights("fp32", 2 * MiB) + bytes(2 * MiB))
    assert sweep_command(command, app, [app.pid], scope, is_whole) > 20
    await_rest(app)
    assert app(sim, "PinnedBytes") == 0


@pytest.mark.parametrize("command", ["suspend", "resume"])
@pytest.mark.parametrize("member", [0, 1])
def test_one_member_meets_failures_that_last(start, command, member):
    pair = Pair(start(**SETTINGS), start(**SETTINGS))
    assert sweep_command(command, pair.programs[member], pair.pids, "all", pair.check) > 20


def take_ipc_handle(cu, buffer):
    return cu.code("cuIpcGetMemHandle", (IpcHandle * 1)(), buffer.address)


def export_descriptor(cu, buffer):
    return cu.code("cuMemExportToShareableHandle", ctypes.byref(ctypes.c_int()), cu.handle, 1, 0)


def unmap_and_release(cu, buffer):
    cu.cuMemUnmap(buffer.address, buffer.size)
    cu.cuMemRelease(cu.handle)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("share", [take_ipc_handle, export_descriptor])
def test_the_first_sharing_of_the_keepers_memory_meets_failures_that_last(
    keeper, start, share, scope
):
    def prepare():
        is_handle = share is export_descriptor
        buffers[:] = [app(make_exportable)] if is_handle else app(Cuda.filled, 2 * MiB)
        cycle(app)
        assert status(app)["keeper"]["in_use"]

    def check():
        assert intact(app, buffers)
        cycle(app, "--keep-context")
        assert intact(app, buffers)
        if share is export_descriptor:
            app(unmap_and_release, buffers[0])
        else:
            app(lambda cu, buffer: cu.cuMemFree_v2(buffer.address), buffers[0])

    app, buffers = start(GPUCKPT_KEEPER=1, GPUCKPT_STREAMS=1), []
    assert sweep(app, scope, prepare, lambda: app(share, buffers[0]), check) > 20
    assert "every byte is kept" in app.stderr()

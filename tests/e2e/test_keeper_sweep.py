"""Whatever becomes of the keeper, and whenever, the resume ends with every byte back."""

import itertools
import signal

import pytest

from tests.floats import weights
from tests.support import UNKNOWN, cycle, eventually, failing, intact, status, survived
from tools.devkit.cuda import Cuda, IpcHandle, MiB
from tools.devkit.product import gpuckpt

pytestmark = [pytest.mark.sim, pytest.mark.timeout(300)]


class Scene:
    """A keeper with a trap in its driver, a process that uses it, and one that watches the GPU."""

    def __init__(self, start_keeper, start, trap):
        self.trap, self.keeper = trap, start_keeper(SIMCUDA_TRAP=trap)
        self.app, self.watcher = start(GPUCKPT_KEEPER=1, GPUCKPT_STREAMS=1), start(preload=False)
        self.buffers = self.app(Cuda.filled, 2 * MiB, 4 * MiB)
        self.saved = weights("bf16", 2 * MiB) + bytes(2 * MiB)
        self.address = self.app(Cuda.holding, self.saved)
        cycle(self.app)

    def is_whole(self):
        now = self.app(Cuda.read, self.address, len(self.saved))
        return now == self.saved and intact(self.app, self.buffers)


@pytest.fixture
def scene(start_keeper, start, tmp_path):
    return Scene(start_keeper, start, tmp_path / "trap")


@pytest.mark.parametrize("action", ["fail", "kill"])
def test_each_driver_call_of_the_keeper_strikes_in_turn(scene, action):
    keeper, app, causes = scene.keeper, scene.app, set()
    gpuckpt("suspend", app.pid)
    free = scene.watcher(Cuda.free_bytes)
    for nth in itertools.count(1):
        # A new keeper pins afresh, so that those calls are swept too.
        keeper.kill()
        keeper.start()
        scene.trap.write_text(f"* {nth} {action}")
        gpuckpt("suspend", app.pid)
        now = gpuckpt("resume", app.pid)
        assert now["state"] == "running" and scene.is_whole(), nth
        causes.add((now["keeper"]["error"] or "").partition(":")[0])
        gpuckpt("suspend", app.pid)
        if scene.trap.exists():
            break
        assert scene.watcher(Cuda.free_bytes) >= free, nth
    assert now["keeper"]["in_use"] and nth > 40
    assert {"fail": "the keeper's upload failed", "kill": "the keeper has gone"}[action] in causes


def test_a_keeper_that_is_stopped_in_mid_upload_can_no_longer_touch_the_memory(scene):
    gpuckpt("suspend", scene.app.pid)
    scene.trap.write_text("cuMemcpyHtoDAsync_v2 1 stop")
    assert "does not answer" in gpuckpt("resume", scene.app.pid)["keeper"]["error"]
    scene.app(Cuda.write, scene.address, saved := bytes(reversed(scene.saved)))
    free, scene.saved = scene.watcher(Cuda.free_bytes), saved
    scene.keeper.process.send_signal(signal.SIGCONT)
    eventually(lambda: scene.watcher(Cuda.free_bytes) > free)
    assert scene.is_whole()
    cycle(scene.app)
    assert status(scene.app)["keeper"]["in_use"] and scene.is_whole()


def test_each_driver_call_of_the_process_fails_in_turn(scene):
    app, fell_back = scene.app, 0
    gpuckpt("suspend", app.pid)
    free = scene.watcher(Cuda.free_bytes)
    for nth in itertools.count(1):
        done, has_struck = failing(app, nth, lambda: survived("resume", app.pid))
        if done.returncode:
            assert scene.watcher(Cuda.free_bytes) == free, (nth, done)
        fell_back += not gpuckpt("resume", app.pid)["keeper"]["in_use"]
        assert scene.is_whole(), nth
        if not has_struck:
            break
        gpuckpt("suspend", app.pid)
    assert fell_back >= 9, "three imports, mappings and grants of access"


def test_each_driver_call_of_the_move_before_a_sharing_fails_in_turn(scene):
    def take_handle():
        address = buffer.address
        return app(lambda cu: cu.code("cuIpcGetMemHandle", (IpcHandle * 1)(), address))

    app, codes = scene.app, set()
    for nth in itertools.count(1):
        (buffer,) = app(Cuda.filled, 2 * MiB)
        cycle(app)
        code, has_struck = failing(app, nth, take_handle)
        codes.add(code)
        assert intact(app, [buffer]), nth
        app(lambda cu, buffer=buffer: cu.cuMemFree_v2(buffer.address))
        if not has_struck:
            break
    assert codes == {0, UNKNOWN} and code == 0 and scene.is_whole()

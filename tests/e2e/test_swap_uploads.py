"""In a swap, the keeper uploads into the room while the leaver is still freeing it."""

import signal

import pytest

from tests.support import UNKNOWN, cycle, eventually, intact, leave_free, sim, status
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

pytestmark = pytest.mark.sim
BLOCK, IMPORT = 64 * MiB, "cuMemImportFromShareableHandle"


def mapped_blocks(cu):
    """Unlike `cuMemAlloc`'s, these are released in two calls, of which the second can fail."""
    addresses = (cu.map(cu.reserve(BLOCK), BLOCK, cu.create(BLOCK)) for _ in range(8))
    return [cu.fill(address, BLOCK, 100 + n) for n, address in enumerate(addresses)]


class Scene:
    """A swap on a full card. The leaver is held in its unmapping, with two uploads begun."""

    def __init__(self, start_keeper, start, fill_gpu, begin, trap):
        self.trap, self.keeper = trap, start_keeper(SIMCUDA_TRAP=trap)
        away, here = (start(GPUCKPT_KEEPER=1, GPUCKPT_STREAMS=2) for _ in range(2))
        self.away, self.here, away.buffers = away, here, away(mapped_blocks)
        gpuckpt("suspend", away.pid, "--keep-context")
        here.buffers = here(Cuda.filled, *[BLOCK] * 8)
        self.make_room = leave_free(fill_gpu, here, 100 * MiB)
        here(sim, "Pause", "cuMemUnmap", 3)
        self.command = begin("swap", here.pid, away.pid, "--keep-context")
        eventually(lambda: away(sim, "Calls", IMPORT) == 2)
        here(sim, "Pause", "cuMemUnmap", 3)
        eventually(lambda: away(sim, "Calls", IMPORT) == 5)
        assert status(here)["phase"] == "unmap"

    def go_on(self):
        self.here(sim, "Pause", "cuMemUnmap", 0)
        return self.command.wait()

    def check_both(self):
        assert intact(self.away, self.away.buffers)
        gpuckpt("swap", self.away.pid, self.here.pid)
        assert intact(self.here, self.here.buffers)


@pytest.fixture
def scene(start_keeper, start, fill_gpu, begin, tmp_path):
    return Scene(start_keeper, start, fill_gpu, begin, tmp_path / "trap")


def test_the_uploads_bring_every_byte_and_their_time_counts_once(scene):
    assert scene.go_on() == 0
    back = status(scene.away)["last_resume"]
    assert back["keeper_bytes"] == 8 * BLOCK and back["keeper_seconds"] <= back["seconds"]
    scene.check_both()


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemHostGetDevicePointer_v2"])
def test_an_upload_that_fails_leaves_the_earlier_ones_in_use(scene, call):
    scene.trap.write_text(f"{call} 1 fail")
    assert scene.go_on() == 0 and not scene.trap.exists()
    now = status(scene.away)
    assert call in now["keeper"]["error"]
    assert now["last_resume"]["keeper_bytes"] < 8 * BLOCK
    assert now["last_resume"]["keeper_bytes"] >= 5 * BLOCK or call != "cuMemCreate"
    scene.check_both()


def test_the_swap_ends_without_a_keeper_that_dies(scene):
    scene.keeper.kill()
    assert scene.go_on() == 0
    scene.check_both()


def test_a_stopped_keeper_holds_its_room_only_until_it_goes_on(scene):
    scene.keeper.process.send_signal(signal.SIGSTOP)
    scene.go_on()
    scene.keeper.process.send_signal(signal.SIGCONT)
    gpuckpt("resume", scene.away.pid, "--wait", "20s")
    scene.check_both()


def test_both_go_back_if_the_leaver_fails(scene):
    scene.here(sim, "Fail", "cuMemUnmap", 1, UNKNOWN)
    assert scene.go_on() == 1 and intact(scene.here, scene.here.buffers)
    assert status(scene.away)["state"] == "suspended"
    gpuckpt("swap", scene.here.pid, scene.away.pid)
    scene.check_both()


def test_an_upload_does_not_vouch_for_a_block_that_was_half_released(scene):
    scene.command.send_signal(signal.SIGSTOP)
    scene.here(sim, "Pause", "cuMemUnmap", 0)
    eventually(lambda: scene.here(sim, "UsedBytes") < 2 * BLOCK)
    # The keeper may still hold the abandoned uploads, so going forward needs their room twice.
    scene.make_room()
    scene.away(sim, "Fail", "cuMemRelease", 1, UNKNOWN)
    scene.command.kill()
    # Its way back has failed, so it goes forward.
    eventually(lambda: status(scene.away)["state"] == "running")
    scene.check_both()


def test_a_plain_resume_uploads_without_a_kernel(start_keeper, start, tmp_path):
    (trap := tmp_path / "trap").write_text("cuMemHostGetDevicePointer_v2 1 fail")
    start_keeper(SIMCUDA_TRAP=trap)
    (app := start(GPUCKPT_KEEPER=1))(Cuda.filled, 4 * MiB)
    cycle(app, "--keep-context")
    assert trap.exists() and status(app)["keeper"]["in_use"]

"""What stays with the driver: its host image, and the size of the context."""

import mmap
import re
from pathlib import Path

import pytest

from tests.support import await_rest, await_state, cycle, eventually, fill, intact, sim
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt, host_bytes


def huge_page_bytes(app):
    """The size of the mappings that ask for huge pages and that forks leave out."""
    entries = re.findall(
        r"^Size: +(\d+).*?^VmFlags:(.*?)$", Path(f"/proc/{app.pid}/smaps").read_text(), re.S | re.M
    )
    return sum(int(size) << 10 for size, flags in entries if {"hg", "dc"} <= set(flags.split()))


@pytest.mark.parametrize("keep", [True, False])
def test_the_drivers_image_has_huge_pages_and_is_kept_or_freed(start, keep):
    app, sizes = start(GPUCKPT_KEEP_IMAGE=int(keep)), []
    buffers = app(Cuda.filled, MiB)
    for _ in range(3):
        gpuckpt("suspend", app.pid)
        sizes.append(huge_page_bytes(app))
        gpuckpt("resume", app.pid)
        await_rest(app)
        eventually(lambda: huge_page_bytes(app) == sizes[-1] * keep)
    assert sizes[0] >= 32 * MiB and max(sizes) < 1.5 * sizes[0]
    assert intact(app, buffers)


@pytest.mark.sim
def test_the_applications_own_mapping_during_a_checkpoint_is_not_touched(app, begin):
    def map_like_the_driver(cu):
        cu.mapping = mmap.mmap(-1, 64 * MiB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

    app(sim, "Pause", "cuCheckpointProcessCheckpoint", True)
    begin("suspend", app.pid)
    eventually(lambda: app(sim, "Calls", "cuCheckpointProcessCheckpoint"))
    app(map_like_the_driver)
    assert huge_page_bytes(app) == 0
    app(sim, "Pause", "cuCheckpointProcessCheckpoint", False)
    await_state(app, "suspended")
    before = host_bytes(app.pid)
    app(lambda cu: cu.mapping.close())
    assert host_bytes(app.pid) < before - 60 * MiB


def test_the_stack_limit_is_put_back(app, on_gpu):
    buffers = fill(app)
    app(lambda cu: cu.cuCtxSetLimit(0, 2048))
    cycle(app)
    assert app(Cuda.get, "cuCtxGetLimit", 0) == 2048
    # The shrunk context, and the small buffer's slab.
    assert on_gpu or app(sim, "CheckpointedBytes") == (32 + 2) * MiB
    assert intact(app, buffers)


@pytest.mark.gpu
def test_inspect_accounts_for_all_of_the_device_memory(app):
    empty = gpuckpt("inspect", app.pid)
    app(
        lambda cu: (
            cu.get("cuMemAlloc_v2", 64 * MiB),
            cu.create(128 * MiB),
            cu.get("cuMemAllocAsync", 256 * MiB, 0),
        )
    )
    seen = gpuckpt("inspect", app.pid)
    assert seen["tracked_bytes"] == 448 * MiB
    assert abs(seen["gpu_bytes"] - empty["gpu_bytes"] - 448 * MiB) <= 8 * MiB
    assert seen["gpu_bytes"] == seen["tracked_bytes"] + seen["driver_bytes"] + seen["context_bytes"]

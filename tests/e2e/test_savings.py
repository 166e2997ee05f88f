"""Fewer bytes cross the link, and every one comes back."""

import ctypes
import random
import re
from pathlib import Path

import pytest

from tests.floats import weights, with_every_pattern
from tests.support import OUT_OF_MEMORY, UNKNOWN, await_rest, cycle, eventually, sim, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt, host_bytes

TILE = 2 * MiB
MADV_PAGEOUT = 21
SMALL_RING = {"GPUCKPT_STREAMS": 1, "GPUCKPT_CHUNK_SIZE": "2M"}


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def mixed():
    """Three tiles each of noise, of weights, and of one value."""
    return noise(3 * TILE) + weights("bf16", 3 * TILE) + bytes(2 * TILE) + b"\x80\x3f" * MiB


def traffic(timing):
    return tuple(timing[f"{name}_bytes"] for name in ("filled", "skipped", "sent"))


def there_and_back(app, address, data):
    """The two reports of a cycle, after which the memory must hold `data`."""
    gpuckpt("suspend", app.pid, "--keep-context")
    now = gpuckpt("resume", app.pid)
    assert app(Cuda.read, address, len(data)) == data
    await_rest(app)
    if now["last_resume"]["sent_bytes"] and not now["image_bytes"]:
        pytest.skip("the machine has too little memory to spare for the image to be kept")
    return now["last_suspend"], now["last_resume"]


def image_of(app, data):
    """Where in the program's memory the image holds these bytes, which must not fit in its ring."""
    maps = Path(f"/proc/{app.pid}/smaps").read_text()
    with open(f"/proc/{app.pid}/mem", "rb") as memory:
        for *ends, flags in re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.S | re.M):
            start, end = (int(end, 16) for end in ends)
            if {"dc", "hg"} <= set(flags.split()):
                memory.seek(start)
                if (offset := memory.read(end - start).find(data)) >= 0:
                    return start + offset
    raise AssertionError("no image holds them")


def test_memory_that_one_value_fills_takes_no_host_memory(app):
    def fill(cu):
        address = cu.get("cuMemAlloc_v2", 192 * MiB)
        for third, word in enumerate((0, 0xFFFFFFFF, 0x3F800000)):
            cu.cuMemsetD32Async(address + third * 64 * MiB, word, 16 * MiB, 0)
        cu.cuCtxSynchronize()
        return address

    address = app(fill)
    before = host_bytes(app.pid)
    out = gpuckpt("suspend", app.pid, "--keep-context")
    assert (traffic(out["last_suspend"]), out["image_bytes"]) == ((192 * MiB, 192 * MiB, 0), 0)
    assert host_bytes(app.pid) < before + 32 * MiB
    assert "192.00 MiB raw, 192.00 MiB skipped, 0 B sent" in product.run("status", app.pid).stdout
    gpuckpt("suspend", app.pid)
    assert gpuckpt("resume", app.pid)["copied_bytes"] == 192 * MiB
    words = (bytes(4), b"\xff" * 4, b"\0\0\x80\x3f")
    assert app(lambda cu: cu.read(address, 192 * MiB) == b"".join(w * 16 * MiB for w in words))


@pytest.mark.parametrize(
    ("name", "most"), {"bf16": 0.71, "fp32": 0.86, "fp16": 0.9, "e4m3": 0.91, "e5m2": 0.79}.items()
)
def test_weights_shrink_and_every_bit_pattern_survives(app, name, most):
    address = app(Cuda.holding, data := weights(name, 3 * TILE))
    out, back = there_and_back(app, address, data)
    assert (most - 0.02) * len(data) < out["sent_bytes"] < most * len(data)
    assert back["sent_bytes"] == out["sent_bytes"] == status(app)["image_bytes"]
    app(Cuda.write, address, data := with_every_pattern(data))
    assert there_and_back(app, address, data)[1]["sent_bytes"] < len(data)


@pytest.mark.parametrize("chunk", ["64K", "3M", "64M"])
@pytest.mark.parametrize("direct", [0, 1])
def test_every_kind_of_tile_goes_through_the_drivers_checkpoint(start, chunk, direct):
    path = {"GPUCKPT_DIRECT": direct, "GPUCKPT_STREAMS": 1 if direct else 3}
    app = start(GPUCKPT_CHUNK_SIZE=chunk, GPUCKPT_VERIFY=1, **path)
    address = app(Cuda.holding, data := mixed())
    cycle(app)
    back = status(app)["last_resume"]
    assert (back["filled_bytes"], back["verified_bytes"]) == (3 * TILE, 9 * TILE)
    assert 5 * TILE < back["sent_bytes"] < 5.3 * TILE
    assert back["direct_bytes"] == direct * back["sent_bytes"]
    assert app(Cuda.read, address, len(data)) == data
    assert app.stderr() == ""


@pytest.mark.parametrize("keep", ["auto", "1"])
def test_only_the_tiles_that_changed_are_sent_again(start, keep):
    app = start(GPUCKPT_KEEP_IMAGE=keep)
    address = app(Cuda.holding, data := mixed())
    _, first = there_and_back(app, address, data)
    out, back = there_and_back(app, address, data)
    assert (traffic(out), traffic(back)) == ((3 * TILE, 9 * TILE, 0), traffic(first))

    data = data[:TILE] + bytes([data[TILE] ^ 1]) + data[TILE + 1 :]
    app(Cuda.write, address, data)
    assert traffic(there_and_back(app, address, data)[0]) == (3 * TILE, 8 * TILE, TILE)

    app(Cuda.holding, noise(TILE, 5))
    assert traffic(there_and_back(app, address, data)[0]) == (3 * TILE, 9 * TILE, TILE)


@pytest.mark.parametrize("direct", [0, 1])
def test_tiles_that_change_their_kind_at_random_always_come_back(start, direct):
    app = start(GPUCKPT_DIRECT=direct, GPUCKPT_CHUNK_SIZE="256K", GPUCKPT_KEEP_IMAGE=1)
    size, rng = 256 << 10, random.Random(3)
    kinds = [bytes(size), b"\1" * size, noise(size), noise(size, 1), noise(4096).ljust(size, b"\0")]
    kinds += [weights(name, size) for name in ("bf16", "fp32", "e5m2")]
    tiles, kept = rng.choices(kinds, k=64), 0
    address = app(Cuda.holding, b"".join(tiles))
    for changes in (0, 1, 3, 2, 40, 1, 8, 2):
        for place in rng.sample(range(64), changes):
            tiles[place] = rng.choice(kinds)
        app(Cuda.write, address, data := b"".join(tiles))
        out, _ = there_and_back(app, address, data)
        kept += out["skipped_bytes"] > out["filled_bytes"]
    assert kept >= 4


def test_a_page_that_the_kernel_took_from_the_kept_image_is_sent_again(start):
    app = start(GPUCKPT_COMPRESS=0, **SMALL_RING)
    data = noise(TILE) + noise(TILE // 2, 1) + bytes(TILE // 2) + noise(TILE, 2)
    there_and_back(app, address := app(Cuda.holding, data), data)
    assert there_and_back(app, address, data)[0]["sent_bytes"] == 0
    # What the kernel takes reads as zeros. It cannot be made to take just this page.
    app(lambda cu, page: ctypes.memset(page, 0, 4096), image_of(app, data) + TILE + 8192)
    assert there_and_back(app, address, data)[0]["sent_bytes"] == TILE


def test_a_kept_image_that_memory_pressure_hits_changes_no_byte(start):
    def press(cu, start):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(data)), MADV_PAGEOUT)
        return ctypes.string_at(start, len(data)) != data

    app = start(**SMALL_RING)
    there_and_back(app, address := app(Cuda.holding, data := noise(8 * TILE)), data)
    assert gpuckpt("suspend", app.pid, "--keep-context")["last_suspend"]["sent_bytes"] == 0
    assert not app(press, image_of(app, data)), "it is the only copy"
    gpuckpt("resume", app.pid)
    await_rest(app)
    if not app(press, image_of(app, data)):
        pytest.skip("this kernel takes no pages on request")
    assert there_and_back(app, address, data)[0]["sent_bytes"] > 0


@pytest.mark.sim
def test_a_tile_that_changes_between_its_survey_and_its_coding_is_copied_raw(start, begin):
    app = start()
    address = app(lambda cu: cu.holding(weights("bf16", TILE)))
    app(sim, "Pause", "cuStreamCreate", True)
    controller = begin("suspend", app.pid)
    eventually(lambda: app(sim, "Calls", "cuStreamCreate"))
    app(lambda cu: cu.library.simPoke(ctypes.c_uint64(address), noise(TILE), TILE))
    app(sim, "Pause", "cuStreamCreate", False)
    assert (controller.wait(), status(app)["image_bytes"]) == (0, TILE)
    gpuckpt("resume", app.pid)
    assert app(Cuda.read, address, TILE) == noise(TILE)


@pytest.mark.parametrize(
    ("settings", "filled", "shrinks"),
    [({"SKIP": 0}, 0, True), ({"COMPRESS": 0}, 3, False), ({"SKIP": 0, "COMPRESS": 0}, 0, False)],
)
def test_each_saving_can_be_turned_off(start, settings, filled, shrinks):
    app = start(
        **{f"GPUCKPT_{name}": value for name, value in settings.items()}, GPUCKPT_KEEP_IMAGE=1
    )
    there_and_back(app, address := app(Cuda.holding, data := mixed()), data)
    out, back = there_and_back(app, address, data)
    assert (out["filled_bytes"], out["sent_bytes"] == 0) == (filled * TILE, filled > 0)
    assert (back["sent_bytes"] + back["filled_bytes"] < len(data)) == shrinks


def test_ptx_is_compiled_before_a_parked_thread_can_hold_the_loaders_lock(start, build):
    app = start(CUDA_FORCE_PTX_JIT=1, CUDA_CACHE_DISABLE=1)
    other, address = start(), app(Cuda.holding, data := mixed())
    library = build("constructor", shared=True, cuda=True)
    assert other(Cuda.checkpoint, "Lock", app.pid) == 0
    app.send(lambda cu: ctypes.c_int.in_dll(ctypes.CDLL(library), "result").value)
    assert not app.is_done(wait=0.3)
    assert gpuckpt("suspend", app.pid)["image_bytes"] < 5.3 * TILE
    gpuckpt("resume", app.pid)
    assert (app.result(), app(Cuda.read, address, len(data)) == data) == (0, True)


@pytest.mark.alone
def test_a_gpu_without_room_for_scratch_space_gets_raw_copies(fill_gpu, start):
    app = start(GPUCKPT_CHECK_ROOM=0)
    address = app(Cuda.holding, data := mixed())
    empty_gpu = fill_gpu(leave=0)
    assert traffic(gpuckpt("suspend", app.pid, "--keep-context")["last_suspend"]) == (
        0,
        0,
        9 * TILE,
    )
    assert "every byte is copied as it is" in app.stderr()
    empty_gpu()
    gpuckpt("resume", app.pid)
    assert app(Cuda.read, address, len(data)) == data


@pytest.mark.sim
@pytest.mark.parametrize(
    ("call", "nth", "sent"),
    [("cuModuleLoadData", 1, 9), ("cuLaunchKernel", 1, 9), ("cuMemAlloc_v2", 2, 6)],
)
def test_kernels_that_cannot_be_had_leave_raw_copies(app, call, nth, sent):
    there_and_back(app, address := app(Cuda.holding, data := mixed()), data)
    app(Cuda.write, address, data := noise(3 * TILE, 9) + data[3 * TILE :])
    app(sim, "Fail", call, nth, OUT_OF_MEMORY)
    assert there_and_back(app, address, data)[0]["sent_bytes"] == sent * TILE
    assert f"{call} returned CUDA_ERROR_OUT_OF_MEMORY" in app.stderr()


@pytest.mark.sim
def test_a_resume_asks_for_no_module_and_no_scratch_space(start):
    app = start(GPUCKPT_VERIFY=1)
    address = app(Cuda.holding, data := mixed())
    gpuckpt("suspend", app.pid)
    for call in ("cuModuleLoadData", "cuModuleGetFunction", "cuMemAlloc_v2"):
        app(sim, "Fail", call, 1, UNKNOWN)
    assert gpuckpt("resume", app.pid)["last_resume"]["verified_bytes"] == len(data)
    assert app(Cuda.read, address, len(data)) == data


def test_verify_keeps_the_gate_closed_on_a_damaged_image(start):
    def flip(cu, byte):
        ctypes.c_ubyte.from_address(byte).value ^= 4

    app = start(GPUCKPT_VERIFY=1, **SMALL_RING)
    address = app(Cuda.holding, data := noise(4 * TILE))
    gpuckpt("suspend", app.pid)
    app(flip, byte := image_of(app, data) + TILE + 12345)
    failed = product.run("resume", app.pid)
    assert failed.returncode == 1 and status(app)["state"] == "suspended"
    assert f"at {address + TILE:#x} is not what was saved (1 of the tiles" in failed.stderr
    app(flip, byte)
    gpuckpt("resume", app.pid)
    assert app(Cuda.read, address, len(data)) == data

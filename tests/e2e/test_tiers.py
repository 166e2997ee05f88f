"""A suspend that leaves a share of the memory on the GPU, and an image that is spilled."""

import pytest

from tests.support import complaint, failing, intact, open_files, request, status, survived
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

BLOCK, BLOCKS = 4 * MiB, 8


def holding(app):
    (only,) = status(app)["holdings"]
    return only


def keep(app, share, **fields):
    shares = {holding(app)["gpu"]: int(share * 1_000_000)}
    return request(app, "suspend", keep_context=True, keep=shares, **fields)


def half_zeros(cu):
    """The buffers with data. As many others hold zeros."""
    for _ in range(BLOCKS // 2):
        cu.cuMemsetD8_v2(cu.get("cuMemAlloc_v2", BLOCK), 0, BLOCK)
    return cu.filled(*[BLOCK] * (BLOCKS // 2))


def test_zeros_leave_first_and_only_what_has_left_comes_back(app):
    buffers = app(half_zeros)
    for share, lacks_data, sent in ((0.5, False, 0), (0.25, True, 2 * BLOCK)):
        assert keep(app, share)["status"]["state"] == "suspended"
        resident = int(share * BLOCKS) * BLOCK
        assert (
            holding(app).items() >= {"resident_bytes": resident, "lacks_data": lacks_data}.items()
        )
        assert holding(app)["missing_bytes"] == BLOCKS * BLOCK - resident
        last = gpuckpt("resume", app.pid)["last_resume"]
        assert (last["bytes"], last["sent_bytes"]) == (BLOCKS * BLOCK - resident, sent)
        assert intact(app, buffers)


@pytest.mark.parametrize("with_keeper", [False, True])
def test_more_can_leave_later_down_to_the_context(start, start_keeper, with_keeper):
    if with_keeper:
        start_keeper()
    app = start(GPUCKPT_KEEPER=int(with_keeper))
    buffers = app(half_zeros)
    for last_share in (0.25, 0.5, None):
        app(lambda cu: [cu.fill(it.address, it.size, it.seed + 7) for it in buffers])  # noqa: B023
        buffers = [it._replace(seed=it.seed + 7) for it in buffers]
        keep(app, 0.75)
        keep(app, 1)
        assert holding(app)["resident_bytes"] == 6 * BLOCK
        if last_share:
            keep(app, last_share)
        else:
            gpuckpt("suspend", app.pid)
        assert holding(app)["resident_bytes"] == (last_share or 0) * BLOCKS * BLOCK
        assert gpuckpt("resume", app.pid)["keeper"]["in_use"] == with_keeper
        assert intact(app, buffers)


def test_memory_of_the_keepers_that_has_stayed_can_still_be_shared(start, keeper):
    app = start(GPUCKPT_KEEPER=1)
    buffers = app(half_zeros)
    gpuckpt("suspend", app.pid)
    gpuckpt("resume", app.pid)
    keep(app, 0.5)
    gpuckpt("resume", app.pid)
    assert app(lambda cu: cu.code("cuIpcGetMemHandle", bytes(64), buffers[0].address)) == 0
    assert intact(app, buffers)


@pytest.mark.sim
@pytest.mark.parametrize("step", ["first", "further", "stacks", "back"])
def test_a_failure_of_any_call_loses_no_byte(app, step):
    buffers = app(half_zeros)
    work = {
        "first": lambda: keep(app, 0.25),
        "further": lambda: keep(app, 0.25),
        "stacks": lambda: keep(app, 0, shrink=True),
        "back": lambda: survived("resume", app.pid),
    }[step]
    for nth in range(1, 10_000):
        if step != "first":
            keep(app, 0.75 if step == "further" else 0.25)
        _, has_struck = failing(app, nth, work)
        gpuckpt("resume", app.pid)
        assert intact(app, buffers), nth
        if not has_struck:
            break
    assert nth > 5


def unnamed_files(app):
    return [it for it in open_files(app.pid).values() if it.endswith(".gpuckpt (deleted)")]


def test_a_spilled_image_has_no_name_and_ends_with_the_cycle(start, tmp_path):
    app = start(GPUCKPT_SPILL_DIR=(folder := tmp_path / "spill"))
    buffers = app(half_zeros)
    keep(app, 0.25)
    assert keep(app, 1, spill=True)["status"]["image_bytes"] == 0
    assert (list(folder.iterdir()), len(unnamed_files(app))) == ([], 1)
    gpuckpt("resume", app.pid)
    assert intact(app, buffers) and not unnamed_files(app)


def test_a_spilled_image_can_be_given_a_name_in_the_same_folder(start, tmp_path):
    app = start(GPUCKPT_SPILL_DIR=tmp_path)
    buffers = app(Cuda.filled, BLOCK)
    request(app, "suspend", spill=True)
    (file,) = gpuckpt("suspend", app.pid, "--to", tmp_path)["image_files"]
    assert gpuckpt("image", "verify", file)[0]["verified"] and not unnamed_files(app)
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_the_stacks_can_leave_while_the_context_stays(app):
    buffers, before = app(half_zeros), holding(app)
    keep(app, 0.75)
    assert holding(app)["sparse_bytes"] == 2 * BLOCK
    assert keep(app, 1, shrink=True)["status"]["context_kept"]
    now = holding(app)
    assert (now["resident_bytes"], now["stack_bytes"]) == (0, 0)
    assert now["context_bytes"] == before["context_bytes"] - before["stack_bytes"]
    assert now["missing_bytes"] == BLOCKS * BLOCK + before["stack_bytes"] > BLOCKS * BLOCK
    phases = [it["name"] for it in gpuckpt("resume", app.pid)["last_resume"]["phases"]]
    assert "grow" in phases and "driver_restore" not in phases and intact(app, buffers)
    assert holding(app) == before | {"sparse_bytes": 4 * BLOCK}
    keep(app, 0, shrink=True)
    assert not gpuckpt("suspend", app.pid)["context_kept"]
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


@pytest.mark.sim
def test_a_resume_needs_room_for_the_stacks_too(cards, start, fill_gpu):
    buffers = (app := start())(half_zeros)
    keep(app, 0, shrink=True)
    holds = holding(app)
    fill_gpu(leave=holds["context_bytes"] + holds["missing_bytes"] - 2 * MiB)
    assert "coming back needs 64.00 MiB" in complaint("resume", app.pid)
    empty = fill_gpu(leave=holds["context_bytes"] + holds["missing_bytes"])
    gpuckpt("resume", app.pid)
    empty()
    assert intact(app, buffers)


@pytest.mark.sim
def test_a_context_that_had_no_stacks_reports_none_once_they_are_released(app):
    app(half_zeros)
    app(lambda cu: cu.cuCtxSetLimit(0, 0))
    assert keep(app, 0, shrink=True)["status"]["gpus"] == [] and holding(app)["stack_bytes"] == 0

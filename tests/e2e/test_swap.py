"""One process leaves the GPU while another arrives."""

import itertools
import json
import signal

import pytest

from tests.sharing import Pair
from tests.support import eventually, failing, intact, leave_free, sim, status, survived
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

BLOCK = 64 * MiB


@pytest.fixture(params=[0, 1], ids=["alone", "keeper"])
def two(request, fill_gpu, start_keeper, start):
    """Returns a function that starts a running and a suspended program of so many blocks."""

    def two(blocks, size=BLOCK):
        away, here = (start(GPUCKPT_KEEPER=request.param, GPUCKPT_STREAMS=2) for _ in range(2))
        away.buffers = away(lambda cu: cu.filled(*[size] * blocks, seed=100))
        gpuckpt("suspend", away.pid)
        here.buffers = here(Cuda.filled, *[size] * blocks)
        return here, away

    if request.param:
        start_keeper()
    two.uses_keeper = bool(request.param)
    return two


def states(*programs):
    return [status(program)["state"] for program in programs]


@pytest.mark.alone
@pytest.mark.parametrize("room", [None, 1300, 100], ids=["both fit", "some fits", "nothing fits"])
def test_two_take_turns_however_full_the_gpu_is(two, fill_gpu, on_gpu, room):
    here, away = two(24 if on_gpu else 12)
    if room:
        leave_free(fill_gpu, here, room * MiB, on_gpu)
    for _ in range(3):
        report = gpuckpt("swap", here.pid, away.pid)
        assert (report["out"]["state"], report["in"]["state"]) == ("suspended", "running")
        assert not report["out"]["context_kept"]
        back = report["in"]["last_resume"]
        assert back["bytes"] == len(away.buffers) * BLOCK
        assert back["keeper_bytes"] == back["bytes"] * two.uses_keeper
        assert intact(away, away.buffers)
        here, away = away, here
    assert gpuckpt("swap", away.pid, here.pid)["in"]["cycles"] == report["in"]["cycles"]


@pytest.mark.sim
def test_the_copies_overlap_as_far_as_the_room_goes(two, fill_gpu, begin):
    here, away = two(14)
    leave_free(fill_gpu, here, 900 * MiB)
    here(sim, "Pause", "cuMemcpyDtoHAsync_v2", 1)
    command = begin("swap", here.pid, away.pid)
    eventually(
        lambda: status(away)["copied_bytes"] >= 2 * BLOCK and status(away)["state"] == "resuming"
    )
    assert status(here)["phase"] == "copy_out" and status(away)["copied_bytes"] < 14 * BLOCK
    here(sim, "Pause", "cuMemcpyDtoHAsync_v2", 0)
    assert command.wait() == 0 and "swapped in" in command.stdout.read()
    assert intact(away, away.buffers)


@pytest.mark.sim
def test_both_go_back_if_the_one_does_not_fit_even_alone(two, fill_gpu):
    here, away = two(3)
    last = here.buffers.pop().address
    here(lambda cu: cu.cuMemFree_v2(last))
    leave_free(fill_gpu, here, 8 * MiB)
    refused = product.run("swap", here.pid, away.pid)
    assert refused.returncode == 1 and "coming back needs" in refused.stderr
    assert states(here, away) == ["running", "suspended"] and intact(here, here.buffers)


@pytest.mark.sim
@pytest.mark.timeout(400)
@pytest.mark.parametrize("side", [0, 1], ids=["leaving", "arriving"])
def test_each_driver_call_fails_in_turn(two, side):
    programs = here, away = two(1, 2 * MiB)
    struck, failures = programs[side], 0
    for nth in itertools.count(1):
        done, has_struck = failing(struck, nth, lambda: survived("swap", here.pid, away.pid))
        failures += bool(done.returncode)
        if done.returncode:
            assert states(here, away) == ["running", "suspended"], (nth, done)
            gpuckpt("swap", here.pid, away.pid)
        assert intact(away, away.buffers), nth
        gpuckpt("swap", away.pid, here.pid)
        assert intact(here, here.buffers), nth
        if not has_struck:
            break
    assert failures >= 4


@pytest.mark.sim
def test_a_controller_that_is_killed_leaves_both_whole(two, begin):
    here, away = two(2)
    here(sim, "Pause", "cuMemcpyDtoHAsync_v2", 1)
    command = begin("swap", here.pid, away.pid)
    eventually(lambda: status(away)["phase"] == "copy_in")
    command.send_signal(signal.SIGKILL)
    here(sim, "Pause", "cuMemcpyDtoHAsync_v2", 0)
    eventually(lambda: states(here, away) == ["running", "suspended"])
    gpuckpt("swap", here.pid, away.pid)
    assert intact(away, away.buffers)


def test_groups_swap_as_one_and_can_keep_their_contexts(start):
    first, second = Pair(start(), start()), Pair(start(), start())
    gpuckpt("suspend", *second.pids)
    for out, back in [(first, second), (second, first)]:
        words = (", ".join(map(str, pair.pids)) for pair in (out, back))
        report = gpuckpt("swap", *words, "--keep-context")
        assert [left["context_kept"] for left in report["out"]] == [True, True]
        back.check()


def test_a_swap_the_wrong_way_round_says_so(start):
    here, away = start(), start()
    gpuckpt("suspend", away.pid)
    assert "nothing to swap" in product.run("swap", away.pid, here.pid).stdout


def test_a_process_cannot_be_on_both_sides(app):
    refused = product.run("swap", app.pid, app.pid)
    assert refused.returncode == 1 and "both leave and arrive" in refused.stderr


@pytest.mark.sim
def test_the_one_that_arrives_runs_before_the_others_context_goes(two, begin):
    here, away = two(2)
    here(sim, "Pause", "cuCheckpointProcessCheckpoint", 1)
    command = begin("swap", here.pid, away.pid, "--json")
    eventually(lambda: status(here)["phase"] == "driver_checkpoint")
    assert status(away)["state"] == "running" and intact(away, away.buffers)
    here(sim, "Pause", "cuCheckpointProcessCheckpoint", 0)
    report = json.load(command.stdout)
    assert 0 < report["arrived_seconds"] < report["seconds"] and not report["out"]["context_kept"]


@pytest.mark.sim
def test_blocks_with_data_get_the_free_room_before_blocks_of_zeros(start, fill_gpu, begin):
    def with_a_cache(cu):
        for _ in range(10):
            cu.cuMemsetD8Async(cu.get("cuMemAlloc_v2", BLOCK), 0, BLOCK, 0)
        return cu.filled(BLOCK, BLOCK)

    away, here = start(GPUCKPT_STREAMS=2), start()
    buffers = away(with_a_cache)
    gpuckpt("suspend", away.pid)
    here(Cuda.filled, *[BLOCK] * 12)
    leave_free(fill_gpu, here, 900 * MiB)
    here(sim, "Pause", "cuMemcpyDtoHAsync_v2", 1)
    before = away(sim, "Calls", "cuMemcpyHtoDAsync_v2")
    command = begin("swap", here.pid, away.pid)
    eventually(
        lambda: away(sim, "Calls", "cuMemcpyHtoDAsync_v2") - before >= 2 * BLOCK // (4 * MiB)
    )
    assert status(away)["copied_bytes"] < 12 * BLOCK
    here(sim, "Pause", "cuMemcpyDtoHAsync_v2", 0)
    assert command.wait() == 0 and intact(away, buffers)

"""Programs that share a GPU through the daemon. A context and the headroom take 64 MiB each."""

import ctypes
import os
import signal
import threading
import time

import pytest

from tests.support import (
    OUT_OF_MEMORY,
    RELAXED,
    Array,
    complaint,
    end_capture,
    eventually,
    frozen_but_for,
    in_thread,
    intact,
    sim,
    status,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, GiB, MiB, ints
from tools.devkit.product import gpuckpt
from tools.devkit.services import workloads

pytestmark = pytest.mark.sim
BLOCK = 16 * MiB


@pytest.fixture(autouse=True)
def small_card(fill_gpu):
    fill_gpu(leave=400 * MiB)


def load(cu, mebibytes, seed=1):
    return cu.filled(*[BLOCK] * (mebibytes * MiB // BLOCK), seed=seed)


def try_to_allocate(cu, size):
    return cu.code("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size)


def keep_busy(cu):
    """Launches until `cu.stop` is set."""
    cu.stop, (cell,) = threading.Event(), cu.filled(8)

    def work():
        while not cu.stop.wait(0.005):
            cu.fill(cell.address, 8, 1)

    in_thread(cu, work)


def tiers():
    return {name: workload["tier"] for name, workload in workloads().items()}


def moves():
    return [(move["name"], move["to"]) for move in gpuckpt("top")["moves"]]


@pytest.mark.parametrize("keeper", [False, True], ids=["alone", "with its keeper"])
def test_programs_that_do_not_fit_together_start_and_wake_in_turn(
    start_daemon, sharer, fill_gpu, keeper
):
    fill_gpu(leave=(400 + 128 * keeper) * MiB)
    start_daemon(keeper=keeper)
    eventually(lambda: not keeper or product.run("keeper", "status").returncode == 0)
    programs = []
    for seed, name in enumerate("abc"):
        programs.append((app := sharer(name), app(load, 192, 100 * seed)))
    for app, buffers in programs * 2:
        assert intact(app, buffers)
        assert list(tiers().values()).count("running") == 1
        assert status(app)["keeper"]["in_use"] == keeper


def test_the_least_recently_used_gives_up_only_what_is_needed(daemon, sharer, fill_gpu):
    fill_gpu(leave=600 * MiB)
    old, recent = sharer("old"), sharer("recent")
    buffers = {app: app(load, 128) for app in (old, recent)}
    eventually(lambda: workloads()["recent"]["idle_seconds"] > 0.5)
    sharer("new")(load, 128)
    assert tiers() == {"old": "context_kept", "recent": "running", "new": "running"}
    assert 64 * MiB <= status(old)["holdings"][0]["resident_bytes"] < 128 * MiB
    assert all(intact(app, its) for app, its in buffers.items())


@pytest.mark.parametrize("discards", [0, 1])
def test_a_cache_is_dropped_first_if_the_program_allows_it(daemon, sharer, discards):
    def mark(cu, cache):
        import gpuckpt

        cu.marked = [Array(it.address, (it.size,)) for it in cache]
        for array in cu.marked:
            gpuckpt.discardable(array)

    app = sharer("server", GPUCKPT_DISCARD=discards)
    weights, cache = app(load, 32), app(load, 192, 50)
    app(mark, cache)
    sharer("other")(load, 96)
    assert tiers()["server"] == ("trimmed" if discards else "context_kept")
    assert intact(app, weights) and intact(app, cache) != discards


@pytest.mark.parametrize("keeps", [0, 1])
def test_a_context_leaves_last_and_only_if_the_program_allows_it(daemon, sharer, keeps):
    app = sharer("small", GPUCKPT_KEEP_CONTEXT=keeps)
    buffers = app(load, 16)
    assert sharer("large")(try_to_allocate, 300 * MiB) == (OUT_OF_MEMORY if keeps else 0)
    assert tiers()["small"] == ("running" if keeps else "on_host")
    assert intact(app, buffers)


def test_a_program_that_cannot_be_checkpointed_keeps_its_context(daemon, sharer):
    app = sharer("managed")
    app(lambda cu: cu.get("cuMemAllocManaged", MiB, 1))
    buffers = app(load, 128)
    assert sharer("large")(try_to_allocate, 250 * MiB) == 0
    assert tiers()["managed"] == "context_kept" and intact(app, buffers)


@pytest.mark.parametrize("kind", ["plain", "pitched", "pool", "handle", "context"])
def test_every_way_to_take_memory_gets_its_room(daemon, sharer, kind):
    app = sharer("holder")
    buffers = app(load, 256)
    size, pitch = 200 * MiB, ctypes.c_size_t
    sharer("taker")(
        {
            "plain": lambda cu: cu.get("cuMemAlloc_v2", size),
            "pitched": lambda cu: cu.get(
                "cuMemAllocPitch_v2", ctypes.byref(pitch()), MiB, size // MiB, 4
            ),
            "pool": lambda cu: cu.get("cuMemAllocAsync", size, 0),
            "handle": lambda cu: cu.get("cuMemCreate", size, ints(1, 0, 1, 0, 0, 0, 0, 0), 0),
            "context": lambda cu: [cu.get("cuCtxCreate_v2", 0, 0) for _ in range(3)],
        }[kind]
    )
    assert status(app)["holdings"][0]["resident_bytes"] <= 80 * MiB and intact(app, buffers)


def test_a_program_that_has_not_opted_in_is_never_moved(daemon, sharer, start):
    bystander = start(GPUCKPT_NAME="bystander")
    bystander(load, 192)
    assert sharer("taker")(try_to_allocate, 192 * MiB) == OUT_OF_MEMORY
    assert workloads()["bystander"]["sharing"] is None and not moves()


@pytest.mark.parametrize("size", [GiB, 5 * GiB, 2**64 - 1])
def test_an_allocation_that_can_never_fit_fails_and_moves_nobody(start_daemon, sharer, size):
    start_daemon(turn="1h")
    (busy := sharer("busy"))(load, 64)
    busy(keep_busy)
    assert sharer("taker")(try_to_allocate, size) == OUT_OF_MEMORY
    assert not moves()


def test_the_free_memory_that_a_program_sees_does_not_depend_on_its_neighbours(daemon, sharer):
    first = sharer("first")
    alone = first(Cuda.free_bytes)
    first(load, 192)
    second = sharer("second")
    assert second(Cuda.free_bytes) == alone == 336 * MiB
    second(load, 192)
    assert [app(Cuda.free_bytes) for app in (first, second)] == [alone - 192 * MiB] * 2
    assert tiers()["first"] != "running", "the question does not wake it"
    first.process.kill()
    assert second(Cuda.free_bytes) == alone - 192 * MiB


def test_a_busy_program_keeps_its_turn_and_the_wait_is_shown(start_daemon, sharer):
    start_daemon(turn="1h")
    waiter = sharer("waiter")
    buffers = waiter(load, 192)
    (busy := sharer("busy"))(load, 192)
    busy(keep_busy)
    assert not status(waiter)["waits_for_room"]
    waiter.send(Cuda.wrong_words, buffers)
    eventually(lambda: "s for another's turn to end" in product.run("top").stdout)
    assert not waiter.is_done(1)
    assert status(waiter).items() >= {"waits_for_room": True, "waiting_calls": 1}.items()
    assert "suspended (waits for room)" in product.run("status", waiter.pid).stdout
    busy(lambda cu: cu.stop.set())
    assert waiter.result() == 0


def test_busy_programs_take_whole_turns(start_daemon, sharer):
    start_daemon(turn="1s")
    for name in "ab":
        (app := sharer(name))(load, 160)
        app(keep_busy)
    eventually(lambda: [to for _, to in moves()].count("running") >= 5, 60)
    arrivals = [move for move in gpuckpt("top")["moves"] if move["to"] == "running"][-4:]
    for earlier, later in zip(arrivals, arrivals[1:], strict=False):
        assert earlier["name"] != later["name"]
        assert earlier["seconds_ago"] - later["seconds_ago"] >= 1


def test_a_higher_priority_is_served_first(start_daemon, sharer):
    start_daemon(turn="1h")
    low, high, busy = sharer("low"), sharer("high", GPUCKPT_PRIORITY=1), sharer("busy")
    buffers = {app: app(load, 192) for app in (low, high, busy)}
    busy(keep_busy)
    for count, app in enumerate((low, high), 1):
        app.send(Cuda.wrong_words, buffers[app])
        eventually(lambda count=count: len(gpuckpt("top")["waiters"]) == count)
    busy(lambda cu: cu.stop.set())
    assert (low.result(), high.result()) == (0, 0)
    assert [name for name, to in moves() if to == "running"][-2:] == ["high", "low"]


def test_programs_that_grow_at_once_all_finish(daemon, sharer):
    programs = [sharer(name, cuda=False) for name in "abc"]
    for app in programs:
        app.send(
            lambda cu: cu.start() and cu.wrong_words(load(cu, cu.free_bytes() * 3 // 5 // MiB))
        )
    assert [app.result() for app in programs] == [0] * 3


def test_an_allocation_in_a_capture_gets_its_room(daemon, sharer):
    def allocate_in_a_capture(cu):
        cu.cuStreamBeginCapture_v2(stream := cu.stream(), RELAXED)
        return try_to_allocate(cu, 192 * MiB), end_capture(cu, stream)[0]

    sharer("holder")(load, 192)
    assert sharer("capturing")(allocate_in_a_capture) == (0, 0)


def test_a_tree_moves_as_one(daemon, sharer):
    def start_worker(cu):
        from tools.devkit.remote import Remote

        cu.worker = Remote(preload=False)
        cu.worker(Cuda.start)
        return cu.worker.pid, cu.worker(load, 64, 30)

    parent = sharer("tree")
    buffers, (worker, theirs) = parent(load, 64), parent(start_worker)
    sharer("other")(load, 192)
    assert sorted(workloads()) == ["other", "tree"]
    assert [it["state"] for it in gpuckpt("status", "--tree", parent.pid)] == ["suspended"] * 2
    assert intact(parent, buffers) and gpuckpt("status", worker)["state"] == "running"
    assert parent(lambda cu: cu.worker(Cuda.wrong_words, theirs)) == 0


def test_what_is_suspended_by_hand_stays_so(daemon, sharer):
    app = sharer("held")
    buffers = app(load, 16)
    gpuckpt("suspend", app.pid, "--keep-context")
    app.send(Cuda.wrong_words, buffers)
    assert sharer("large")(try_to_allocate, 300 * MiB) == OUT_OF_MEMORY
    assert not app.is_done() and not moves()
    gpuckpt("resume", app.pid)
    assert app.result() == 0


def test_images_past_the_budget_go_to_the_disk_oldest_first(start_daemon, sharer, tmp_path):
    start_daemon("--host-budget", "250M")
    programs = []
    for name in "abc":
        programs.append((app := sharer(name, GPUCKPT_SPILL_DIR=tmp_path), app(load, 192)))
    eventually(lambda: tiers()["a"] == "on_disk")
    assert workloads()["a"]["image_bytes"] == 0 < workloads()["b"]["image_bytes"]
    assert all(intact(app, buffers) for app, buffers in programs)


def test_a_daemon_that_is_killed_under_waiters_loses_nothing(start_daemon, sharer):
    daemon = start_daemon(turn="1h")
    away, growing = sharer("away"), sharer("growing")
    buffers = away(load, 192)
    (busy := sharer("busy"))(load, 192)
    busy(keep_busy)
    away.send(Cuda.wrong_words, buffers)
    growing.send(lambda cu: cu.wrong_words(load(cu, 192)))
    eventually(lambda: len(gpuckpt("top")["waiters"]) == 2)
    daemon.kill()
    busy(lambda cu: cu.stop.set())
    assert not growing.is_done(1)
    daemon.start()
    assert (away.result(), growing.result()) == (0, 0)


def test_without_the_daemon_a_program_wakes_by_itself_once_there_is_room(daemon, sharer):
    app = sharer("away")
    buffers = app(load, 192)
    (other := sharer("other"))(load, 192)
    daemon.kill()
    app.send(Cuda.wrong_words, buffers)
    eventually(lambda: status(app)["waits_for_room"])
    other.process.kill()
    assert app.result() == 0


def test_where_no_daemon_has_run_the_program_runs_as_without_sharing(sharer):
    app = sharer("alone")
    assert intact(app, app(load, 192)) and not app.stderr()
    assert app(try_to_allocate, 192 * MiB) == OUT_OF_MEMORY
    assert app.stderr().count("start `gpuckpt daemon`") == 1
    assert "start `gpuckpt daemon`" in complaint("top")


def test_a_stopped_holder_is_reported_and_waited_for(daemon, sharer):
    stopped, taker = sharer("stopped"), sharer("taker")
    buffers = stopped(load, 192)
    eventually(lambda: workloads()["stopped"]["gpu_bytes"])
    os.kill(stopped.pid, signal.SIGSTOP)
    taker.send(try_to_allocate, 192 * MiB)
    eventually(lambda: "a workload that cannot be moved" in product.run("top").stdout)
    assert "no answer" in product.run("top").stdout
    assert {it["pid"]: it["state"] for it in gpuckpt("list")}[stopped.pid] == "unreachable"
    assert f'gpuckpt_answers{{pid="{stopped.pid}"}} 0' in product.run("metrics").stdout
    os.kill(stopped.pid, signal.SIGCONT)
    assert taker.result() == 0 and intact(stopped, buffers)


def test_others_take_turns_beside_a_paused_container(daemon, sharer, fill_gpu):
    fill_gpu(leave=500 * MiB)
    silent, *others = programs = [sharer(name) for name in ("silent", "a", "b")]
    buffers = {app: app(load, 16 if app is silent else 160) for app in programs}
    assert intact(silent, buffers[silent])
    # As in a frozen cgroup, its socket takes connections, and /proc does not show it as stopped.
    with frozen_but_for(silent.pid, silent.pid):
        eventually(lambda: not workloads()["silent"]["answers"])
        before = len(moves())
        for app in others * 3:
            assert intact(app, buffers[app])
        assert {name for name, _ in moves()[before:]} == {"a", "b"}
    eventually(lambda: workloads()["silent"]["answers"])
    assert intact(silent, buffers[silent])


def test_others_take_turns_beside_a_waiter_whose_resumes_find_no_room(daemon, sharer):
    def wake_in_vain(cu, buffers):
        sim(cu, "FailFrom", "cuMemCreate", 1, OUT_OF_MEMORY)
        cu.woken = in_thread(cu, lambda: cu.wrong_words(buffers))

    waiter, *others = programs = [sharer(name) for name in ("waiter", "a", "b")]
    buffers = {app: app(load, 160) for app in programs}
    waiter(wake_in_vain, buffers[waiter])
    eventually(lambda: daemon.log().count('cannot move "waiter"') >= 3, 60)
    for app in others * 3:
        assert intact(app, buffers[app])
    assert daemon.log().count('cannot move "waiter"') == 3, "each try holds the GPU for seconds"
    assert status(waiter)["waits_for_room"]
    assert "OUT_OF_MEMORY" in workloads()["waiter"]["last_error"]
    waiter(sim, "Fail", "cuMemCreate", 0, 0)
    assert waiter(lambda cu: cu.woken()) == 0


def test_an_allocation_waits_for_the_driver_to_take_an_ended_holders_memory_back(
    start_daemon, sharer, cards
):
    start_daemon(turn="1h")
    holder, taker = sharer("holder"), sharer("taker")
    holder(load, 192)
    holder(keep_busy)
    taker.send(try_to_allocate, 192 * MiB)
    eventually(lambda: "another's turn" in product.run("top").stdout)
    time.sleep(1.5)
    # From here on its memory counts as a stranger's, which outlasts it.
    before = int((cards / "0").read_text())
    (cards / "0").write_text(f"{before + 256 * MiB}\n")
    (cards / str(holder.pid)).write_text("0\n")
    os.kill(holder.pid, signal.SIGKILL)
    eventually(lambda: "memory that no sharing workload holds" in product.run("top").stdout)
    assert not taker.is_done(wait=0.3)
    (cards / "0").write_text(f"{before}\n")
    assert taker.result() == 0


def test_an_allocation_fails_in_the_end_if_the_holder_always_refuses(daemon, sharer):
    def refuse(cu):
        import gpuckpt

        gpuckpt.add_callbacks(lambda _: 1 / 0)

    holder, taker = sharer("holder"), sharer("taker")
    buffers = holder(load, 192)
    holder(refuse)
    taker.send(try_to_allocate, 192 * MiB)
    assert taker.is_done(wait=100) and taker.result() == OUT_OF_MEMORY and intact(holder, buffers)
    assert daemon.log().count("cannot move") <= 8


def test_the_daemons_keeper_comes_back_and_ends_with_the_daemon(start_daemon):
    def keeper():
        eventually(lambda: product.run("keeper", "status").returncode == 0)
        return gpuckpt("keeper", "status")["pid"]

    daemon = start_daemon(keeper=True)
    assert "already runs" in complaint("daemon")
    os.kill(first := keeper(), signal.SIGKILL)
    time.sleep(0.1)
    assert (second := keeper()) != first
    daemon.process.kill()
    eventually(lambda: not product.is_alive(second))


def test_a_program_that_starts_while_another_waits_goes_after_it(start_daemon, sharer):
    start_daemon(turn="1h")
    buffers = (waiter := sharer("waiter"))(load, 256)
    (busy := sharer("busy"))(load, 64)
    busy(keep_busy)
    waiter.send(Cuda.wrong_words, buffers)
    eventually(lambda: gpuckpt("top")["waiters"])
    (new := sharer("new", cuda=False)).send(lambda cu: cu.start() and None)
    eventually(lambda: [it["name"] for it in gpuckpt("top")["waiters"]] == ["waiter", "new"])
    busy(lambda cu: cu.stop.set())
    assert waiter.result() == 0 and new.result() is None


@pytest.mark.parametrize("mebibytes", [16, 96], ids=["in the headroom", "beyond it"])
@pytest.mark.parametrize("moment", ["before_suspend", "after_resume"])
def test_a_callback_that_allocates_does_not_wait_for_its_own_move(
    daemon, sharer, moment, mebibytes
):
    def register(cu):
        import gpuckpt

        def allocate(*_):
            cu.cuCtxSetCurrent(cu.context)
            if not cu.taken:
                cu.taken.append(cu.get("cuMemAlloc_v2", mebibytes * MiB))

        cu.taken = []
        gpuckpt.add_callbacks(**{moment: allocate})

    other, app = sharer("other"), sharer("app", GPUCKPT_TIMEOUT="1h")
    theirs, own = other(load, 160), app(load, 160)
    app(register)
    assert intact(other, theirs) and intact(app, own)
    eventually(lambda: app(lambda cu: cu.taken))
    assert intact(other, theirs)


def test_a_slow_callback_has_its_time_beside_an_allocation_that_waits(start_daemon, sharer):
    def register(cu):
        import gpuckpt

        gpuckpt.add_callbacks(lambda _: time.sleep(3))

    start_daemon(turn="1h")
    app, busy = sharer("app"), sharer("busy")
    app(register)
    busy(load, 192)
    busy(keep_busy)
    app.send(try_to_allocate, 192 * MiB)
    eventually(lambda: gpuckpt("top")["waiters"])
    assert gpuckpt("suspend", app.pid, "--keep-context")["state"] == "suspended"
    gpuckpt("resume", app.pid)
    busy(lambda cu: cu.stop.set())
    assert app.result() == 0

"""The logic of the plugins for vLLM and SGLang, on fake engines. tests/gpu has the real ones."""

import functools
import sys
import threading

import pytest

from tests.fake_engines import BLOCK, BLOCKS, LAYERS, start_sglang, start_vllm
from tests.support import await_state, complaint, cycle, eventually, failing, intact, sim, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt

ALL = set(range(1, BLOCKS))
both = pytest.mark.parametrize("serve", [start_vllm, start_sglang], ids=["vllm", "sglang"])


def zeroed(app):
    return app(lambda cu: cu.engine.zeroed())


def cached(app):
    return app(lambda cu: cu.engine.cached)


def await_step(app):
    steps = app(lambda cu: cu.engine.steps)
    eventually(lambda: app(lambda cu: cu.engine.steps) > steps + 1)


@both
def test_an_idle_engine_loses_all_but_its_null_block_and_only_when_asked(app, serve):
    app(serve)
    cycle(app)
    assert (zeroed(app), cached(app)) == ([set()] * LAYERS, ALL)
    cycle(app, "--discard")
    assert (zeroed(app), cached(app)) == ([ALL] * LAYERS, set())
    discarded = status(app)["last_suspend"]["discarded_bytes"]
    assert discarded == LAYERS * len(ALL) * BLOCK + 2 * MiB


@both
def test_requests_keep_their_blocks_and_the_prefix_cache_points_at_no_zeros(app, serve):
    app(serve)
    app(lambda cu: cu.engine.used.update({3, 4, 6, 15}))
    cycle(app, "--discard")
    # Block 5 is too short a run to save anything.
    assert zeroed(app) == [ALL - {3, 4, 5, 6, 15}] * LAYERS
    assert cached(app) == {3, 4, 6, 15}


@both
def test_of_pytorchs_blocks_only_the_free_ones_outside_graphs_go(app, serve):
    app(serve)
    cycle(app, "--discard")
    await_step(app)
    free, *others, taken = app(lambda cu: [*vars(cu.engine.torch).values()])
    assert app(Cuda.read, free.address, free.size) == bytes(free.size)
    assert intact(app, others) and not taken


@both
def test_a_request_that_arrives_meanwhile_wakes_the_engine_and_keeps_what_it_writes(app, serve):
    app(serve)
    gpuckpt("suspend", app.pid, "--discard", "--wake")
    app(lambda cu: cu.engine.work.append(lambda: cu.engine.take(8)))
    await_state(app, "running")
    await_step(app)
    assert status(app)["discardable_bytes"] == 0
    cycle(app, "--discard")
    assert intact(app, [app(lambda cu: cu.engine.written)])


@both
@pytest.mark.sim
def test_the_engine_takes_no_step_while_its_marks_stand_and_goes_on_after_a_failure(app, serve):
    app(serve)
    app(sim, "Pause", "cuMemcpyDtoHAsync_v2", 1)
    (command := threading.Thread(target=gpuckpt, args=("suspend", app.pid, "--discard"))).start()
    eventually(lambda: status(app)["phase"] == "copy_out")
    steps = app(lambda cu: cu.engine.steps)
    assert status(app)["discardable_bytes"] > 0 and app(lambda cu: cu.engine.steps) == steps
    app(sim, "Pause", "cuMemcpyDtoHAsync_v2", 0)
    command.join()
    gpuckpt("resume", app.pid)
    failed, _ = failing(app, 1, lambda: product.run("suspend", app.pid, "--discard"), "cuMemUnmap")
    await_step(app)
    assert (failed.returncode, status(app)["discardable_bytes"]) == (1, 0)


@both
def test_a_failure_while_marking_fails_the_suspend_and_leaves_no_mark(app, serve):
    app(serve)
    app(lambda cu: setattr(cu.engine.torch, "memory_snapshot", None))
    assert "'NoneType' object is not callable" in complaint("suspend", app.pid, "--discard")
    await_step(app)
    assert status(app)["discardable_bytes"] == 0 and zeroed(app) == [set()] * LAYERS


@both
def test_a_step_that_does_not_end_fails_the_suspend_and_drops_nothing(app, serve):
    def stall(cu):
        cu.released, stalled = threading.Event(), threading.Event()
        cu.engine.work.extend([stalled.set, cu.released.wait])
        stalled.wait()

    app(serve)
    app(stall)
    assert "callbacks failed" in complaint("suspend", app.pid, "--discard", "--timeout", "200ms")
    eventually(lambda: "has not finished its step" in app.stderr())
    app(lambda cu: cu.released.set())
    await_step(app)
    assert (zeroed(app), cached(app)) == ([set()] * LAYERS, ALL)
    cycle(app, "--discard")
    assert zeroed(app) == [ALL] * LAYERS


@pytest.mark.parametrize(
    ("serve", "options", "why"),
    [
        (start_vllm, {"version": "0.27.0"}, "gpuckpt knows vLLM 0.26.0, and this is 0.27.0"),
        (start_vllm, {"version": "0.26.0rc1"}, "and this is 0.26.0rc1"),
        (start_vllm, {"connector": "nixl"}, "a KV connector"),
        (start_vllm, {"nodes": 2}, "on other nodes"),
        (start_vllm, {"rows": 2}, "this model's layout"),
        (start_sglang, {"version": "1.0.1"}, "gpuckpt knows SGLang 0.5.17, and this is 1.0.1"),
        (start_sglang, {"ranks": 2}, "the ranks' radix caches"),
        (start_sglang, {"rows": 2}, "this model's layout"),
    ],
)
def test_what_a_plugin_does_not_know_is_kept_and_the_user_is_told(app, serve, options, why):
    app(functools.partial(serve, **options))
    said = product.run("suspend", app.pid, "--discard").stdout
    assert "the KV cache is not discarded, since" in said and why in said
    gpuckpt("resume", app.pid)
    assert (zeroed(app), cached(app)) == ([set()] * LAYERS, ALL)


def test_a_build_for_another_cuda_is_the_same_version(app):
    app(start_vllm, "0.26.0+cu129")
    cycle(app, "--discard")
    assert zeroed(app) == [ALL] * LAYERS


def test_without_the_library_the_plugins_import_nothing_and_say_nothing(start):
    def register(cu):
        from gpuckpt.engines import sglang, vllm

        return vllm.register(), sglang.register(), {"vllm", "sglang", "torch"} & set(sys.modules)

    plain = start(preload=False, cuda=False)
    assert (plain(register), plain.stderr()) == ((None, None, set()), "")

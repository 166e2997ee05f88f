"""vLLM, SGLang and llama.cpp, unchanged. Each one that is installed starts once, for all its tests.

The plugins need the wheel's entry points, so run these with INSTALLED_IN.
"""

import os

import pytest

from tests.servers import criu_works
from tools.devkit import engine_checks as checks
from tools.devkit import product
from tools.devkit.engines import ENGINES, Server

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=ENGINES, ids=lambda engine: engine.name)
def probe(request, tmp_path_factory):
    if not request.param.command():
        pytest.skip("the engine is not installed")
    folder, shape = tmp_path_factory.mktemp("engine"), os.environ.get("ENGINE_SHAPE", "8b")
    settings = {"GPUCKPT_IDLE": "8s", "GPUCKPT_DISCARD": 1, "GPUCKPT_RUNTIME_DIR": folder}
    with product.adopting_orphans(), Server(request.param, shape, folder, **settings) as server:
        yield checks.Probe(server)


def test_twenty_cycles_under_streams_fail_no_request_and_change_no_answer(probe):
    discarded = checks.cycles_under_load(probe, 20)
    assert [bool(size) for size in discarded] == [False, probe.server.engine.discards] * 10


def test_a_request_under_way_keeps_its_blocks_and_its_answer(probe):
    cycles = probe.server.gpuckpt("status")[0]["cycles"]
    checks.discard_under_a_request(probe.server)
    assert probe.server.gpuckpt("status")[0]["cycles"] == cycles + 1


def test_signals_work_on_the_top_process_and_on_the_engines(probe):
    engine = probe.server.gpuckpt("status")[0]
    for pid in (probe.server.pid, engine["pid"]):
        checks.cycle_by_signals(probe, pid)
    assert probe.server.gpuckpt("status")[0]["cycles"] == engine["cycles"] + 2
    assert "GPUCKPT_SUSPEND_SIGNAL" not in probe.server.log.read_text()


def test_an_idle_engine_leaves_without_its_cache_and_a_request_wakes_it(probe):
    assert bool(checks.idle_wake(probe)["discarded_bytes"]) == probe.server.engine.discards


def test_a_snapshot_comes_back_with_the_same_answers(probe, tmp_path):
    if not criu_works():
        pytest.skip("this needs root, and CRIU 4 on the PATH or in GPUCKPT_CRIU")
    checks.snapshot_and_restore(probe, tmp_path / "snapshot")
    assert probe.server.gpuckpt("status")[0]["state"] == "running"

"""What the command tells of processes and of the machine: metrics, traces and the doctor."""

import ctypes
import itertools
import json
import shutil
import subprocess
from collections import defaultdict

import pytest

from tests.support import TRACKED, cycle, fill, sim, status
from tools.devkit import product
from tools.devkit.product import gpuckpt

PR_SET_NAME = 15


def test_prometheus_reads_the_metrics_whatever_a_program_is_called(keeper, start):
    if not shutil.which("promtool"):
        pytest.skip("this needs Prometheus's promtool")
    running, away = start(), start(GPUCKPT_KEEPER=1)
    running(lambda cu: ctypes.CDLL(None).prctl(PR_SET_NAME, b'a"} 7\n\\x\xff'))
    fill(away)
    cycle(away)
    gpuckpt("suspend", away.pid)
    text = product.run("metrics").stdout
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stderr.strip()) == (0, "")
    samples = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    resume_seconds = status(away)["last_resume"]["seconds"]
    for name, value in {
        f'process_info{{pid="{running.pid}",program="a\\"}} 7\\n\\\\x\ufffd"}}': 1,
        f'state{{pid="{running.pid}",state="suspended"}}': 0,
        f'state{{pid="{away.pid}",state="suspended"}}': 1,
        f'cycles_total{{pid="{away.pid}"}}': 1,
        f'tracked_bytes{{pid="{away.pid}"}}': TRACKED,
        f'keeper_in_use{{pid="{away.pid}"}}': 1,
        f'last_seconds{{command="resume",pid="{away.pid}"}}': pytest.approx(resume_seconds),
        "keeper_up": 1,
    }.items():
        assert float(samples[f"gpuckpt_{name}"]) == value
    manual = (product.ROOT / "docs/guides/monitoring.md").read_text()
    assert {
        name for name in (key.partition("{")[0] for key in samples) if f"`{name}`" not in manual
    } == set()


def tracks(path):
    """The events of each process's tracks, in order. Those of one track must not overlap."""
    events, names, found = json.loads(path.read_text())["traceEvents"], {}, defaultdict(list)
    for event in events:
        if event["name"] == "thread_name":
            names[event["tid"]] = event["pid"], event["args"]["name"]
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"])):
        found[names[event["tid"]]].append(event)
    for first, second in itertools.chain(*map(itertools.pairwise, found.values())):
        assert first["ts"] + first["dur"] <= second["ts"]
    return found


@pytest.mark.parametrize("direct", [0, 1])
def test_a_trace_has_each_phase_and_each_byte_of_each_stream(start, tmp_path, direct):
    programs = [start(GPUCKPT_STREAMS=2, GPUCKPT_DIRECT=direct) for _ in range(2)]
    pids, path = [program.pid for program in programs], tmp_path / "a trace.json"
    for program in programs:
        fill(program)
    for command, copy in (("suspend", "copy_out"), ("resume", "copy_in")):
        reports = gpuckpt(command, *pids, "--trace", path)
        found = tracks(path)
        for report in reports:
            last, phases = report[f"last_{command}"], found[report["pid"], "phases"]
            assert {e["name"] for e in phases} == {phase["name"] for phase in last["phases"]}
            streams = [key for key in found if key[0] == report["pid"] and "stream" in key[1]]
            chunks = [event for key in streams for event in found[key]]
            assert sum(chunk["args"]["bytes"] for chunk in chunks) == last["sent_bytes"]
            (phase,) = (event for event in phases if event["name"] == copy)
            assert all(0 <= chunk["ts"] - phase["ts"] <= phase["dur"] for chunk in chunks)


def test_a_trace_shows_the_keeper_beside_the_drivers_restore(keeper, start, tmp_path):
    fill(app := start(GPUCKPT_KEEPER=1))
    gpuckpt("suspend", app.pid)
    back = gpuckpt("resume", app.pid, "--trace", tmp_path / "trace")["last_resume"]
    found = tracks(tmp_path / "trace")
    (order,), phases = found[app.pid, "GPU 0 keeper"], found[app.pid, "phases"]
    assert order["args"]["bytes"] == back["sent_bytes"]
    assert order["ts"] < next(e["ts"] for e in phases if e["name"] == "driver_restore")


@pytest.mark.sim
def test_a_failed_command_has_a_trace_and_a_bad_path_starts_none(app, tmp_path):
    refused = product.run("suspend", app.pid, "--trace", tmp_path / "missing/trace")
    assert "cannot write the trace" in refused.stderr and status(app)["state"] == "running"
    app(sim, "Fail", "cuCheckpointProcessCheckpoint", 1, 999)
    assert product.run("suspend", app.pid, "--trace", tmp_path / "trace").returncode == 1
    names = [event["name"] for event in tracks(tmp_path / "trace")[app.pid, "phases"]]
    assert names.index("driver_checkpoint") < names.index("open")


def findings(*launcher, **variables):
    command = [*launcher, product.COMMAND, "doctor", "--json"]
    done = subprocess.run(command, env=product.environment(False, **variables), capture_output=True)
    report = json.loads(done.stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert all((f["fix"] is None) == (f["level"] == "ok") for f in found.values())
    assert done.returncode == any(f["level"] == "problem" for f in found.values())
    return found, report["gpus"]


def test_the_doctor_measures_the_link_and_says_what_to_expect(keeper):
    found, (gpu, *_) = findings("taskset", "-c", "0")
    assert {"huge pages", "lock limit", "cgroup limit", "GPU 0 NUMA", "CRIU"} < set(found)
    assert {found[check]["level"] for check in ("driver", "NVML", "library", "keeper")} == {"ok"}
    assert "can checkpoint" in found["driver"]["found"] and "GB/s" in found["GPU 0 link"]["found"]
    assert found["cores"]["found"].startswith("1 usable") and "--cpus" in found["cores"]["fix"]
    assert gpu["resume_seconds"] > gpu["resume_bytes"] / gpu["link_bytes_per_second"]
    assert "to resume in about" in product.run("doctor").stdout


@pytest.mark.sim
def test_the_doctor_names_what_is_missing_and_keeps_off_a_full_gpu(fill_gpu):
    fill_gpu()
    found, gpus = findings(
        GPUCKPT_CRIU="/nowhere", GPUCKPT_RUNTIME_DIR="/proc/no", GPUCKPT_LIB="/no"
    )
    assert "GPU is full" in found["GPU 0 link"]["found"] and gpus[0]["resume_seconds"] is None
    for check, fix in [
        ("CRIU", "install CRIU"),
        ("runtime folder", "GPUCKPT_RUNTIME_DIR"),
        ("keeper", "gpuckpt keeper"),
        ("library", "libgpuckpt.so"),
    ]:
        assert fix in found[check]["fix"]
    found, _ = findings(LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="")
    assert found["driver"]["level"] == "problem"

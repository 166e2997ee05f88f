"""`gpuckpt run --repo` and `gpuckpt serve` start from snapshots, and take them."""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import pty
import signal
import subprocess
import threading
import urllib.request
from pathlib import Path

import pytest

from tests.servers import CRIU, await_end, await_steps, hold, undisturbed_losses
from tests.support import eventually, in_thread
from tools.devkit import job, product, stand_in
from tools.devkit.cuda import GiB, MiB
from tools.devkit.product import descendants, gpuckpt
from tools.devkit.services import Router

pytestmark = pytest.mark.sim
CLONE3 = 435


@pytest.fixture
def line(servers, tmp_path):
    """Starts the one line of a deployment."""

    def line(command, *flags, repo=tmp_path / "repo", **variables):
        places = [f"--repo={repo}", f"--cache={tmp_path / 'cache'}"]
        return servers.launch(command, options=[*places, "--name=x", *map(str, flags)], **variables)

    return line


def said(server, words):
    eventually(lambda: words in server.log.read_text() or server.process.poll() is not None)
    assert words in server.log.read_text()


def terminate(server):
    """To the whole group, as a terminal or a batch system does."""
    tree = descendants(server.pid)
    os.killpg(server.pid, signal.SIGTERM)
    code = server.process.wait(60)
    await_end(tree)
    return code


def loaded_at(port):
    body = json.dumps({"model": stand_in.NAME}).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body) as response:
        answer = json.load(response)
    assert answer["choices"][0]["text"] == "right"
    return answer["start"]


def test_a_server_is_started_once_and_then_restored_while_its_command_fits(line, tmp_path):
    port, pid_file = product.free_port(), tmp_path / "pid"
    (config := tmp_path / "config.yaml").write_text("a: 1")
    words = [*(word.format(port=port) for word in stand_in.command()), f"--config={config}"]
    flags = [
        "--snapshot-when-ready",
        f"localhost:{port}/health",
        "--pid-file",
        pid_file,
        "--match-env=OTHER,SIZE",
    ]

    def run(reason, words=words, more=(), **variables):
        pid_file.unlink(missing_ok=True)
        said(server := line(words, *flags, *more, **variables), reason)
        eventually(lambda: pid_file.exists() and pid_file.read_text())
        assert int(pid_file.read_text()) in descendants(server.pid)[1:]
        loaded = loaded_at(port)
        assert terminate(server) == 128 + signal.SIGTERM
        return loaded

    first = run("starting the command; ")
    assert run("restored snapshot", HOSTNAME="another") == first
    second = run("it is of another command", [*words, "more"])
    assert (third := run("another value of SIZE", SIZE=1)) not in (first, second)
    assert run("restored snapshot", more=["--env=SIZE=1"]) == third
    assert run("the newest that fits") == first
    config.write_text("a: 2")
    assert run("starting the command") not in (first, second, third)
    assert len(gpuckpt("repo", "list", tmp_path / "repo")) == 4


def test_a_snapshot_that_was_taken_by_hand_fits_its_command(servers, line, tmp_path):
    losses = tmp_path / "losses"
    started = servers.start_job(losses, 3)
    gpuckpt(
        "snapshot",
        started.pid,
        "--name=x",
        *(f"--{it}={tmp_path / it}" for it in ("repo", "cache")),
    )
    os.unlink(f"{losses}.hold")
    again = line(job.command(losses, 20))
    assert again.process.wait(60) == 0 and "restored snapshot" in again.log.read_text()
    assert losses.read_text() == undisturbed_losses(tmp_path)


@pytest.mark.parametrize("are_pids_taken", [False, True])
def test_a_job_that_is_preempted_again_and_again_logs_an_undisturbed_runs_losses(
    servers, line, tmp_path, are_pids_taken
):
    losses, flags = tmp_path / "losses", ["--snapshot-every", "1h", "--keep", 2]
    for step in (3, 6, 9):
        hold(losses, step)
        run = line(job.command(losses, 20), *flags)
        await_steps(losses, step)
        said(run, "restored snapshot" if step > 3 else "starting the command")
        root = descendants(run.pid)[1 + (step > 3)]
        is_apart = os.readlink(f"/proc/{root}/ns/pid") != os.readlink("/proc/self/ns/pid")
        assert is_apart == (are_pids_taken and step > 3)
        assert terminate(run) == 128 + signal.SIGTERM and "it has ended" in run.log.read_text()
        if are_pids_taken and step == 3:
            take_pid(servers, root)
    assert len(gpuckpt("repo", "list", tmp_path / "repo")) == 2
    os.unlink(f"{losses}.hold")
    last = line(job.command(losses, 20), *flags)
    assert last.process.wait(60) == 0 and "finished" in last.lines()
    assert losses.read_text() == undisturbed_losses(tmp_path)
    assert not any(tmp_path.glob("losses.before-restore*")) and not any(
        tmp_path.glob("cache/staging/*")
    )


def take_pid(servers, pid):
    """Another process gets that pid."""
    wanted = ctypes.c_int(pid)
    arguments = (ctypes.c_uint64 * 11)(
        0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(wanted), 1
    )
    if (child := ctypes.PyDLL(None).syscall(CLONE3, arguments, ctypes.sizeof(arguments))) == 0:
        os.execvp("sleep", ["sleep", "600"])
    assert child == pid
    servers.callback(os.waitpid, pid, 0)
    servers.adopt(pid, None)


def test_a_job_that_is_killed_goes_on_from_its_latest_periodic_snapshot(line, tmp_path):
    losses, flags = tmp_path / "losses", ["--snapshot-every", "300ms", "--keep", 1]
    run = line(job.command(losses, 400), *flags)
    eventually(lambda: run.log.read_text().count("it runs on") >= 2)
    await_steps(losses, losses.read_text().count("\n") + 3)
    tree = descendants(run.pid)
    run.process.kill()
    run.process.wait()
    await_end(tree)
    again = line(job.command(losses, 400), *flags)
    assert again.process.wait(100) == 0 and "restored snapshot" in again.log.read_text()
    assert losses.read_text() == undisturbed_losses(tmp_path, 400)
    assert losses.read_text().startswith((tmp_path / "losses.before-restore-1").read_text())


def test_sigterm_in_the_middle_of_a_snapshot_loses_nothing(line, tmp_path):
    hold(losses := tmp_path / "losses", 5)
    run = line(job.command(losses, 20), "--snapshot-every", "200ms")
    await_steps(losses, 5)
    eventually(lambda: any(tmp_path.glob("cache/staging/*/snapshot/gpu/*")))
    assert terminate(run) == 128 + signal.SIGTERM and "it has ended" in run.log.read_text()
    os.unlink(f"{losses}.hold")
    assert line(job.command(losses, 20)).process.wait(60) == 0
    assert losses.read_text() == undisturbed_losses(tmp_path)


def test_a_job_never_goes_back_past_a_snapshot_that_was_taken_by_hand(line, tmp_path):
    losses, flags = tmp_path / "losses", ["--snapshot-every=1h", "--match-env=SEED"]
    places = [f"--{it}={tmp_path / it}" for it in ("repo", "cache")]
    hold(losses, 3)
    run = line(job.command(losses, 20), *flags, SEED=1)
    await_steps(losses, 3)
    by_hand = ["snapshot", (tree := descendants(run.pid))[1], "--name=x", *places]
    newest = gpuckpt(*by_hand, "--leave-running")["id"]
    gpuckpt("snapshot", tree[1], "--name=other", *places)
    run.process.wait()
    await_end(tree)
    said(again := line(job.command(losses, 20), *flags, SEED=1), f"snapshot {newest[:12]} ")
    said(again, "the newest that fits")
    assert terminate(again) == 128 + signal.SIGTERM
    other = line(job.command(losses, 20), *flags[:1], "--match-env=SEED,RATE", SEED=1, RATE=2)
    assert other.process.wait(60) == 1 and "another value of RATE" in other.log.read_text()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_replacement_waits_for_the_last_snapshot(line, gateway, tmp_path, is_killed):
    def hold_the_record(request, ask):
        if request.command == "PUT" and "/snapshots/" in request.path:
            is_storing.set()
            may_store.wait()
        return ask()

    losses, is_storing, may_store = tmp_path / "losses", threading.Event(), threading.Event()
    start = functools.partial(
        line, job.command(losses, 20), "--snapshot-every=1h", repo=f"s3://models/last-{is_killed}"
    )
    hold(losses, 5)
    first, gateway.meddle = start(), hold_the_record
    await_steps(losses, 5)
    first.process.terminate()
    try:
        assert is_storing.wait(60)
        if is_killed:
            tree = first.kill()
            first.process.wait()
            await_end(tree)
            said(start(), "starting the command")
            assert not any(tmp_path.glob("cache/staging/*")), "its memory is given back"
            return
        said(second := start(), "waiting for a snapshot")
    finally:
        may_store.set()
    assert first.process.wait(60) == 128 + signal.SIGTERM
    hold(losses, 99)
    assert second.process.wait(60) == 0 and "restored snapshot" in second.log.read_text()
    assert losses.read_text() == undisturbed_losses(tmp_path)


def test_a_server_starts_plainly_beside_a_bucket_that_never_answers(line, gateway):
    over = threading.Event()
    gateway.meddle = lambda request, ask: over.wait() and (503, {}, b"")
    try:
        server = line(["sh", "-c", "exit 7"], repo="s3://models/silent")
        assert server.process.wait(100) == 7 and "has not answered" in server.log.read_text()
    finally:
        over.set()


def test_only_a_job_with_periodic_snapshots_refuses_to_start_afresh_after_trouble(line, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/repository.json").write_text("?")
    server = line(["sh", "-c", "echo $KEY; exit 7"], "--env", "KEY=a b")
    assert (
        server.process.wait(30) == 7
        and "a b" in server.lines()
        and "is damaged" in server.lines()[0]
    )
    refused = line(["sh", "-c", "exit 7"], "--snapshot-every=1h")
    assert refused.process.wait(30) == 1 and "is not started afresh" in refused.log.read_text()


def test_a_job_does_not_go_back_for_a_missing_file_or_a_silent_bucket(line, gateway, tmp_path):
    def run(**variables):
        words = ["sh", "-c", 'exec "$@" 3<"$0"', data, *job.command(losses, 20)]
        return line(words, "--snapshot-every=1h", repo="s3://models/strict", **variables)

    (data := tmp_path / "data").write_text("a dataset")
    for step in (3, 6):
        hold(losses := tmp_path / "losses", step)
        started = run()
        await_steps(losses, step)
        said(started, "restored" if step > 3 else "starting")
        assert terminate(started) == 128 + signal.SIGTERM
    data.rename(tmp_path / "away")
    said(refused := run(), f'"{data}" is missing')
    assert refused.process.wait(30) == 1
    (tmp_path / "away").rename(data)
    said(refused := run(CUDA_VISIBLE_DEVICES=1), "another value of CUDA_VISIBLE_DEVICES")
    assert refused.process.wait(30) == 1
    gateway.meddle = lambda request, ask: (403, {}, b"")
    assert run().process.wait(30) == 1 and losses.read_text().count("\n") == 6


def test_a_job_that_could_not_be_saved_is_not_started(line):
    refused = line(["sh", "-c", "exit 7"], "--snapshot-every=1h", GPUCKPT_CRIU="/none")
    assert refused.process.wait(30) == 1 and "could not be saved" in refused.log.read_text()


def test_without_a_last_snapshot_the_whole_job_gets_sigterm_and_the_exit_code_says_so(line):
    run = line(["sh", "-c", "echo started; sleep 600; true"], "--snapshot-every=1h")
    said(run, "started")
    eventually(lambda: len(descendants(run.pid)) == 4)
    assert terminate(run) == 1 and "without a last snapshot" in run.log.read_text()


def test_ctrl_c_reaches_a_job_below_a_shell(servers, tmp_path):
    ours, theirs = pty.openpty()
    flags = [f"--repo={tmp_path}/repo", f"--cache={tmp_path}/cache", "--name=x"]
    words = ["setsid", "--ctty", product.COMMAND, "run", *flags, "bash", "-c", "sleep 600; true"]
    with subprocess.Popen(words, stdin=theirs) as run:
        servers.adopt(run.pid, None)
        eventually(lambda: b"sleep" in b"".join(map(name_of, descendants(run.pid))))
        os.write(ours, b"\x03")
        assert run.wait(30) == 128 + signal.SIGINT
    for end in (ours, theirs):
        os.close(end)


def name_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_bytes()
    return b""


def test_a_job_is_resumed_after_a_snapshot_that_is_killed(line, tmp_path):
    kill_once = f'[ "$1" = dump ] && mkdir {tmp_path}/killed && kill -9 $PPID && exit'
    (criu := tmp_path / "criu").write_text(f'#!/bin/sh\n{kill_once}\nexec {CRIU} "$@"\n')
    criu.chmod(0o700)
    hold(losses := tmp_path / "losses", 5)
    run = line(job.command(losses, 20), "--snapshot-every=500ms", GPUCKPT_CRIU=criu)
    said(run, "has been resumed")
    said(run, "it runs on")
    os.unlink(f"{losses}.hold")
    assert run.process.wait(60) == 0 and losses.read_text() == undisturbed_losses(tmp_path)


def test_the_router_starts_again_from_its_servers_snapshots(servers, fill_gpu, tmp_path):
    fill_gpu(leave=500 * MiB)
    models = {name: {"command": stand_in.command(8, 192)} for name in ("a", "b/c")}
    models["a"]["env"] = {"STAND_IN_REUSE": "port"}
    config = {"models": models, "repo": tmp_path / "repo", "cache": tmp_path / "cache"}
    starts = []
    for _ in range(2):
        with Router(tmp_path / "models.toml", config, CUDA_VISIBLE_DEVICES=0) as router:
            answers = [router.post({"model": name})[1] for name in [*models] * 2]
            assert [it["choices"][0]["text"] for it in answers] == ["right"] * 4, router.log()
            starts.append([it["start"] for it in answers])
            tree, log = descendants(router.process.pid), router.log()
            with stand_in.connected(int(answers[0]["headers"]["host"].rpartition(":")[2])):
                router.kill()
        await_end(tree)
    assert starts[0] == starts[1] and log.count("restored snapshot") == 2, log


@pytest.mark.parametrize(
    "past", [{}, {"CUDA_VISIBLE_DEVICES": "0,2", "ONCE_USED": 1}], ids=["new to it", "once used"]
)
def test_a_restore_onto_another_gpu_has_a_busy_neighbour_make_room(
    servers, daemon, sharer, cards, tmp_path, past
):
    def stay_busy(cu):
        cu.buffers = cu.filled(*[16 * MiB] * 12)
        in_thread(cu, lambda: [cu.wrong_words(cu.buffers[:1]) for _ in itertools.count()])

    (cards / "0").write_text(f"0 0 {4 * GiB - 400 * MiB}\n")
    server = servers.start(192, GPUCKPT_SHARE=1, **past)
    right, tree = servers.start(192).ask(), descendants(server.pid)
    gpuckpt("snapshot", server.pid, "--to", tmp_path / "snapshot")
    server.process.wait()
    await_end(tree)
    (neighbour := sharer("neighbour", CUDA_VISIBLE_DEVICES=2))(stay_busy)
    copy = servers.restore(tmp_path / "snapshot", "--device-map=0=2")
    assert copy.ask() == right
    assert "neighbour" in [move["name"] for move in gpuckpt("top")["moves"]]
    assert neighbour(lambda cu: cu.wrong_words(cu.buffers)) == 0

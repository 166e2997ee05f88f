"""The cuda-checkpoint command, for scripts and for CRIU's plugin."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.servers import CRIU, await_end, crius_turn
from tests.support import (
    UNKNOWN,
    await_rest,
    await_state,
    cycle,
    eventually,
    fill,
    frozen_but_for,
    intact,
    paused,
    sim,
    status,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import descendants, gpuckpt


def tool(*words):
    """The exit code, and stdout and stderr together, as the plugin reads them."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([product.DROP_IN, *map(str, words)], timeout=30, **pipes)
    return done.returncode, done.stdout


def act(action, pid, *flags):
    assert tool("--action", action, "--pid", pid, *flags) == (0, "")


def state(pid):
    return tool("--get-state", "-p", pid)[1].strip()


def test_the_actions_and_states_are_the_stock_tools(either):
    buffers, pid = fill(either), either.pid
    wrong = 'Could not restore on process ID {}: "the operation cannot be performed in the present'
    for action, then in {
        "lock": "locked",
        "checkpoint": "checkpointed",
        "restore": "locked",
        "unlock": "running",
    }.items():
        if action != "restore":
            code, line = tool("--action", "restore", "--pid", pid)
            assert code == 1 and line.startswith(wrong.format(pid))
        act(action, pid)
        assert state(pid) == then
    for then in ("checkpointed", "running"):
        assert (tool("--toggle", "--pid", pid), state(pid)) == ((0, ""), then)
    act("lock", pid, "--timeout", 5000)
    act("unlock", pid)
    assert intact(either, buffers)


def test_a_preloaded_process_gets_the_fast_path(app):
    buffers = fill(app)
    tool("--toggle", "--pid", app.pid)
    assert status(app)["last_suspend"]["bytes"] == 30 * MiB
    tool("--toggle", "--pid", app.pid)
    assert (status(app)["state"], status(app)["cycles"]) == ("running", 1)
    await_rest(app)
    assert intact(app, buffers) and app.stderr() == ""


@pytest.mark.parametrize("actions", ["checkpoint restore unlock", "unlock"])
def test_the_plugins_sequence_passes_with_the_other_threads_stopped(app, actions):
    buffers = fill(app)
    assert "--action" in tool("-h")[1][:2047]
    thread = int(tool("--get-restore-tid", "--pid", app.pid)[1])
    assert state(thread) == "running"
    act("lock", app.pid, "--timeout", 10000)
    app.send(Cuda.wrong_words, buffers)
    with frozen_but_for(app.pid, thread):
        for action in actions.split():
            assert tool("--get-restore-tid", "--pid", app.pid) == (0, f"{thread}\n")
            act(action, app.pid)
        assert state(thread) == "running"
    assert app.result() == 0
    await_state(app, "running")
    assert status(app)["last_resume"]["bytes"] == 30 * MiB
    cycle(app)
    assert intact(app, buffers)


def test_a_lock_that_times_out_says_why_and_leaves_the_process_running(app):
    app(Cuda.spin, 2)
    code, line = tool("--action", "lock", "--pid", app.pid, "-t", 50)
    assert code == 1 and line.startswith(f"Could not lock on process ID {app.pid}: ")
    assert "work on the GPU to finish" in line and state(app.pid) == "running"


def test_wrong_use_exits_with_1_and_one_line(start):
    idle = start(cuda=False).pid
    assert tool("--get-restore-tid", "-p", idle) == (
        1,
        f"Could not find restore thread for process ID {idle}\n",
    )
    for words in (
        ["--toggle"],
        ["-p", 1],
        ["--action", "sleep", "-p", 1],
        ["--action", "restore", "-p", 1, "-d", "0=1"],
    ):
        code, text = tool(*words)
        assert (code, text.count("\n")) == (1, 1), text


@pytest.mark.sim
def test_a_device_map_is_followed(app):
    buffers = fill(app)
    tool("--toggle", "--pid", app.pid)
    (old,) = status(app)["gpus"]
    act("restore", app.pid, "--device-map", f"{old}={old.replace('a0', 'a2')}")
    act("unlock", app.pid)
    assert intact(app, buffers) and gpuckpt("suspend", app.pid)["gpus"] == [old.replace("a0", "a2")]


@pytest.mark.parametrize("to_file", [False, True])
def test_crius_own_plugin_dumps_and_restores_a_server(servers, tmp_path, on_gpu, to_file):
    def criu(action, *flags):
        options = ["-D", tmp_path, "--libdir", plugins, "--link-remap", "-o", f"{action}.log"]
        # Without a GPU, the plugin runs only under this switch of CRIU's own tests.
        variables = {
            "PATH": f"{product.DROP_IN.parent}:{os.environ['PATH']}",
            **({} if on_gpu else {"CRIU_FAULT": 138}),
        }
        done = subprocess.run(
            [CRIU, action, *options, *flags], env=product.environment(False, **variables)
        )
        assert done.returncode == 0, (tmp_path / f"{action}.log").read_text()

    if not (plugin := Path(CRIU).absolute().with_name("cuda_plugin.so")).exists():
        pytest.skip("this needs CRIU's cuda_plugin.so beside criu")
    (plugins := tmp_path / "plugins").mkdir()
    (plugins / "cuda_plugin.so").symlink_to(plugin)
    undisturbed, server = (
        servers.start(),
        servers.start(GPUCKPT_STORE=tmp_path / "gpu" if to_file else ""),
    )
    tree = descendants(server.pid)
    servers.enter_context(crius_turn())
    criu("dump", "--tree", str(server.pid), "--leave-running")
    assert server.ask() == undisturbed.ask()
    criu("dump", "--tree", str(server.pid))
    await_end(tree)
    criu("restore", "--restore-detached")
    assert server.ask() == undisturbed.ask()
    eventually(lambda: gpuckpt("status", "--tree", server.pid)[0]["cycles"] == 2)
    assert len(list(tmp_path.glob("gpu/*"))) == 2 * to_file, "each dump keeps its image"


@pytest.mark.sim
def test_after_an_unlock_from_outside_a_resume_that_fails_is_tried_again(app, start):
    buffers, driver = fill(app), start(preload=False)
    act("lock", app.pid)
    app(sim, "Fail", "cuMemCreate", 1, UNKNOWN)
    assert driver(Cuda.checkpoint, "Unlock", app.pid) == 0
    await_state(app, "running")
    assert "copy_in failed" in app.stderr() and intact(app, buffers)


@pytest.mark.sim
def test_a_lock_whose_caller_has_timed_out_is_undone(app, spawn):
    buffers = fill(app)
    with paused(app, "cuMemcpyDtoHAsync_v2") as await_call:
        caller = spawn(product.DROP_IN, "--action", "lock", "--pid", str(app.pid), preload=False)
        await_call()
        caller.kill()
        caller.wait()
    assert intact(app, buffers) and "raise CRIU's --timeout" in app.stderr()


@pytest.mark.root
@pytest.mark.parametrize("caller", ["tool", "api"])
def test_a_process_in_another_network_namespace_is_never_left_to_the_driver(
    keeper, start, app, caller
):
    served = start(launcher=["unshare", "--net"], GPUCKPT_KEEPER=1)
    buffers = fill(served)
    for command in ("suspend", "resume"):
        enter = ["nsenter", f"--target={served.pid}", "--net", product.COMMAND]
        subprocess.run([*enter, command, str(served.pid)], check=True)

    no_entry = ["setpriv", "--bounding-set=-sys_admin"]
    if caller == "tool":
        words = [*no_entry, product.DROP_IN, "--toggle", "--pid", str(served.pid)]
        refused = subprocess.run(words, capture_output=True, text=True)
        assert refused.returncode == 1 and "another network namespace" in refused.stderr
    else:
        outsider = start(launcher=no_entry)
        assert outsider(Cuda.checkpoint, "Lock", served.pid) != 0
        assert "another network namespace" in outsider.stderr()

    for action in ("Lock", "Checkpoint", "Restore", "Unlock"):
        if caller == "tool":
            act(action, served.pid)
        else:
            assert app(Cuda.checkpoint, action, served.pid) == 0
    assert intact(served, buffers)


def test_launch_job_goes_to_the_stock_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{product.DROP_IN.parent}:{tmp_path}")
    code, line = tool("--launch-job", "server", "--help")
    assert code == 1 and "needs NVIDIA's cuda-checkpoint" in line
    (tmp_path / "cuda-checkpoint").write_text('#!/bin/sh\necho stock "$@"\n')
    (tmp_path / "cuda-checkpoint").chmod(0o755)
    assert tool("-j", "server", "--help") == (0, "stock -j server --help\n")

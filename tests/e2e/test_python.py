"""The Python package, and the C header whose functions it calls."""

import ctypes
import json
import os
import subprocess
import threading

import pytest

import gpuckpt
from tests.support import TRACKED, fill, intact, sim, status
from tools.devkit import product


def test_a_process_cycles_itself(app, tmp_path):
    def there_and_back(cu):
        away = gpuckpt.suspend(keep_context=True, to=tmp_path / "my images", timeout=5)
        return away, gpuckpt.status(os.getpid()), gpuckpt.resume()

    buffers = fill(app)
    away, asked, back = app(there_and_back)
    assert (away.state, away.pid, away.tracked_bytes) == ("suspended", app.pid, TRACKED)
    assert away.json["context_kept"] and "my images" in asked.json["image_files"][0]
    assert (back.state, back.cycles) == ("running", 1) and intact(app, buffers)


def test_a_process_without_the_library_cycles_another(app, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{product.COMMAND.parent}:{os.environ['PATH']}")
    buffers = fill(app)
    with pytest.raises(KeyError), gpuckpt.suspended(app.pid, to=tmp_path / "--force") as away:
        assert away.state == status(app)["state"] == "suspended"
        with gpuckpt.suspended(app.pid):
            pass
        assert gpuckpt.status(app.pid).state == "suspended"
        raise KeyError
    assert gpuckpt.status(app.pid).state == "running" and intact(app, buffers)
    assert gpuckpt.suspend(app.pid, wake=True, timeout=2.5).wakes and intact(app, buffers)


def test_each_failure_is_an_exception_with_its_cause(start, monkeypatch):
    monkeypatch.setenv("PATH", f"{product.COMMAND.parent}:{os.environ['PATH']}")
    plain = start(preload=False)
    with pytest.raises(
        gpuckpt.Error, match=f"process {plain.pid}: it was started without"
    ) as caught:
        gpuckpt.suspend(plain.pid)
    assert caught.value.pid == plain.pid
    with pytest.raises(gpuckpt.Error, match="expected a process id"):
        gpuckpt.status(-1)
    with pytest.raises(gpuckpt.Error, match="restart it with `gpuckpt run"):
        gpuckpt.suspend()
    for wrong in ({"timeout": 0}, {"timeout": "30s"}, {"wait": "1m"}):
        with pytest.raises(ValueError, match="is not a number of seconds"):
            gpuckpt.resume(plain.pid, **wrong)
    with pytest.raises(RuntimeError, match="Error: process .* it has not started CUDA"):
        start(cuda=False)(lambda cu: gpuckpt.suspend())


def wait_in_python(cu):
    return gpuckpt.resume(wait=60).state


def wait_in_c(cu):
    options = gpuckpt._library.Options(wait_ms=60_000)
    return gpuckpt._library.call("resume", 0, ctypes.byref(options))["state"]


@pytest.mark.alone
@pytest.mark.parametrize("wait", [wait_in_python, wait_in_c])
def test_a_full_gpu_is_its_own_exception_and_can_be_waited_for(fill_gpu, start, wait):
    def refused(cu):
        try:
            gpuckpt.resume()
        except gpuckpt.NoRoomError as error:
            return str(error), error.cuda_error

    buffers = fill(app := start())
    app(lambda cu: gpuckpt.suspend())
    free_gpu = fill_gpu()
    message, code = app(refused)
    assert "coming back needs" in message and "can be resumed" in message and code == 2
    app.send(wait)
    assert not app.is_done(0.5)
    free_gpu()
    assert app.result() == "running" and intact(app, buffers)


def test_a_forked_child_is_pointed_to_its_parent(app):
    def ask_in_a_child(cu):
        if not (child := os.fork()):
            try:
                gpuckpt.status()
            except gpuckpt.Error as error:
                os._exit("give its parent's pid" in str(error))
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert app(ask_in_a_child) == 1


@pytest.mark.sim
def test_a_failed_restore_is_its_own_exception(app):
    app(lambda cu: gpuckpt.suspend())
    app(sim, "Fail", "cuCheckpointProcessRestore", 1, 999)
    with pytest.raises(RuntimeError, match="HarmedError"):
        app(lambda cu: gpuckpt.resume())


def synchronise_on_a_thread(cu, library):
    def work():
        cu.go.wait()
        library.cuCtxSynchronize()

    cu.go, cu.thread = threading.Event(), threading.Thread(target=work)
    cu.thread.start()


def test_a_thread_that_waits_with_the_gil_does_not_bar_the_resume(app):
    def block(cu):
        synchronise_on_a_thread(cu, ctypes.PyDLL("libcuda.so.1"))
        with gpuckpt.suspended():
            cu.go.set()
            cu.thread.join()
        return gpuckpt.status()

    buffers = fill(app)
    assert app(block).cycles == 1 and intact(app, buffers)


def test_a_thread_that_waits_without_the_gil_wakes_nothing(app):
    app(lambda cu: (synchronise_on_a_thread(cu, cu.library), gpuckpt.suspend(), cu.go.set()))
    assert app(lambda cu: (cu.thread.join(1), cu.thread.is_alive())[1])
    assert status(app)["state"] == "suspended"
    app(lambda cu: (gpuckpt.resume(), cu.thread.join()))


def test_the_command_resumes_a_process_whose_gil_is_held_at_the_gate(app):
    product.gpuckpt("suspend", app.pid)
    app.send(lambda cu: ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize())
    assert not app.is_done(0.5) and status(app)["state"] == "suspended"
    product.gpuckpt("resume", app.pid)
    assert app.result() == 0


@pytest.mark.parametrize("suspends_again", [False, True])
def test_a_block_that_uses_the_gpu_does_not_wait_for_itself(app, suspends_again):
    def use(cu):
        with gpuckpt.suspended():
            if suspends_again:
                gpuckpt.suspend()
            return cu.wrong_words(buffers)

    buffers = fill(app)
    assert app(use) == 0 and status(app)["cycles"] == 1


def test_a_c_program_makes_the_same_calls(tmp_path):
    program, driver = tmp_path / "api", product.SIMULATED_DRIVER / "libcuda.so.1"
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-I", product.ROOT / "include"]
    source = product.ROOT / "tests/programs/api.c"
    subprocess.run(["cc", *flags, source, "-o", program, product.SHIM, driver], check=True)
    said = subprocess.check_output([program], env=product.environment(True), text=True)
    too_early, away, bad_flag, back, asked = map(json.loads, said.splitlines())
    assert "has not started CUDA" in too_early["error"]["message"]
    assert away["last_suspend"]["discarded_bytes"] == 3 and away["context_kept"]
    assert "does not apply" in bad_flag["error"]["message"]
    assert back["state"] == "running" and (asked["cycles"], asked["discardable_bytes"]) == (1, 0)

"""Being preloaded changes nothing for a program, and misses none of its calls."""

import ctypes
import ctypes.util
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import (
    NOT_INITIALIZED,
    await_rest,
    cycle,
    eventually,
    fill,
    intact,
    status,
    threads_named,
)
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import SHIM, gpuckpt


def test_every_route_to_the_allocator_is_tracked(build, spawn):
    program = spawn(build("routes", cuda=True))
    addresses = sorted(map(int, program.stdout.readline().split()))
    assert len(addresses) == 7
    assert [a["address"] for a in gpuckpt("inspect", program.pid)["allocations"]] == addresses


@pytest.mark.sim
@pytest.mark.parametrize("route", ["dlsym", "cuGetProcAddress_v2"])
def test_a_function_of_a_later_driver_is_gated_and_gets_its_arguments(app, route):
    def call(cu):
        function = cu.library.cuFutureFunction
        if route != "dlsym":
            address = ctypes.c_void_p()
            cu.cuGetProcAddress_v2(b"cuFutureFunction", ctypes.byref(address), 99000, 0, None)
            function = ctypes.CFUNCTYPE(ctypes.c_int)(address.value)
        out, floats = ctypes.c_double(), (ctypes.c_float(0.75), ctypes.c_double(0.25))
        return function(ctypes.byref(out), *map(ctypes.c_int64, range(1, 10)), *floats), out.value

    # With the context kept, nothing but the gate holds a call.
    gpuckpt("suspend", app.pid, "--keep-context")
    app.send(call)
    assert not app.is_done(wait=0.2)
    gpuckpt("resume", app.pid)
    assert app.result() == (0, 123456789.5)


@pytest.mark.parametrize("first", [True, False])
def test_another_library_gets_its_own_rtld_next(start, build, first):
    libraries = [build("interposer", shared=True), str(SHIM)]
    app = start(LD_PRELOAD=":".join(libraries if first else reversed(libraries)))
    assert app(lambda cu: os.getppid()) == os.getpid() + 1000000


def test_a_plugin_finds_its_own_functions(either, build):
    def look_up(cu, path):
        plugin = ctypes.CDLL(path)
        by_scope = [plugin.call(name) for name in (b"cudnnCreate", b"cuPluginOwn", b"cuNothing")]
        return by_scope, plugin.cudnnCreate(), plugin.cuPluginOwn()

    assert either(look_up, build("plugin", shared=True)) == ([41, 42, -1], 41, 42)


def test_our_exports_do_not_pass_for_a_driver_that_is_not_loaded(spawn):
    probe = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuInit'))"
    assert spawn(sys.executable, "-c", probe).stdout.read() == "False\n"


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
def test_another_allocator_is_preloaded_too(start, allocator, first):
    libraries = [ctypes.util.find_library(allocator), str(SHIM)]
    if not libraries[0]:
        assert not os.environ.get("CI"), f"{allocator} is not installed"
        pytest.skip(f"{allocator} is not installed")
    app = start(LD_PRELOAD=" ".join(libraries if first else reversed(libraries)))
    buffers = fill(app)
    cycle(app)
    assert intact(app, buffers)
    assert app.stderr() == ""


def test_shells_and_compilers_behave_as_usual(tmp_path):
    (tmp_path / "a.c").write_text("int main(void) { return 7; }")
    script = "cc a.c -o a && ./a; echo $? | tr 7 8; ls /proc/$$/fd /proc/$$/task | wc -l"
    script += "; grep SigCgt /proc/self/status"
    if shutil.which("nvidia-smi"):
        script += "; nvidia-smi -L"

    def shell(preload):
        env = product.environment(preload)
        done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True)
        return done.returncode, done.stdout, done.stderr

    assert shell(True) == shell(False)
    assert shell(True)[1].startswith(b"8\n")


def test_a_process_that_never_starts_cuda_gets_no_thread_socket_or_handler(start):
    def footprint(cu):
        with open("/proc/self/status") as lines:
            handlers = [line for line in lines if line.startswith("SigCgt")]
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), handlers

    app = start(cuda=False)
    assert app(footprint) == start(preload=False, cuda=False)(footprint)
    assert app.stderr() == ""


def test_forked_workers_leave_the_parent_alone(app):
    def fork_worker(cu):
        wait, release = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(cu.code("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), 4 * MiB))
        return pid, release

    def end_worker(cu, pid, release):
        os.write(release, b".")
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    buffers = fill(app)
    early = app(fork_worker)
    gpuckpt("suspend", app.pid)
    late = app(fork_worker)
    assert product.host_bytes(late[0], "VmSize") < product.host_bytes(app.pid, "VmSize") - 30 * MiB
    assert "has not started CUDA" in product.run("status", late[0]).stderr
    os.kill(early[0], signal.SIGUSR2)
    assert [app(end_worker, *worker) for worker in (early, late)] == [NOT_INITIALIZED] * 2
    assert status(app)["state"] == "suspended"
    gpuckpt("resume", app.pid)
    cycle(app)
    assert intact(app, buffers)


@pytest.mark.parametrize("before_cuda", [True, False])
def test_the_application_keeps_its_own_handler(start, before_cuda):
    def handle(cu):
        cu.seen = []
        signal.signal(signal.SIGUSR1, lambda number, _: cu.seen.append(number))

    app = start(cuda=not before_cuda)
    app(handle)
    app(Cuda.start)
    app.process.send_signal(signal.SIGUSR1)
    eventually(lambda: app(lambda cu: cu.seen) == [signal.SIGUSR1])
    now = status(app)
    assert now["state"] == "running"
    assert now["suspend_signal"] == {"signal": "SIGUSR1", "active": False}
    assert now["resume_signal"] == {"signal": "SIGUSR2", "active": True}
    assert "off (the application handles" in product.run("status", app.pid).stdout


def test_under_run_a_signal_before_cuda_kills_nothing(start):
    app = start(preload=False, cuda=False, launcher=[product.COMMAND, "run", "--"])
    app.process.send_signal(signal.SIGUSR1)
    eventually(lambda: "has not started CUDA" in app.stderr())
    app(Cuda.start)
    assert intact(app, fill(app))
    assert status(app)["state"] == "running"


def test_our_threads_take_no_signal_that_the_application_waits_for(app):
    await_rest(app)
    masks = [int(thread["SigBlk"], 16) for thread in threads_named(app, "gpuckpt")]
    assert [mask >> (signal.SIGTERM - 1) & 1 for mask in masks] == [1, 1]


def test_disabled_it_steps_aside(start):
    app = start(GPUCKPT_DISABLE="On")
    assert intact(app, fill(app))
    assert "GPUCKPT_DISABLE" in product.run("suspend", app.pid).stderr


def test_bad_settings_get_a_line_each_and_stop_nothing(start):
    app = start(GPUCKPT_CHUNK_SIZE="huge", GPUCKPT_STREMS=2)
    buffers = fill(app)
    cycle(app)
    assert intact(app, buffers)
    assert sorted(app.stderr().splitlines()) == [
        'gpuckpt: GPUCKPT_CHUNK_SIZE="huge" is not a size from 64K to 256M; using the default',
        "gpuckpt: GPUCKPT_STREMS is not a setting and is ignored; did you mean GPUCKPT_STREAMS?",
    ]

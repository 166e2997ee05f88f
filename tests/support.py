"""Helpers of the end-to-end tests. Those that take `cu` run inside a program."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from tools.devkit.cuda import Cuda, GiB, KiB, MiB
from tools.devkit.product import gpuckpt, run

# Below, at and off the mapping granularity, and over several transfers.
SIZES = (64 * KiB, 2 * MiB, 5 * MiB + 8, 22 * MiB)
TRACKED = 30 * MiB

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 1, 2, 3, 201
DEINITIALIZED, ILLEGAL_STATE, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 4, 401, 600, 700, 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, UNKNOWN = 900, 901, 999
# glibc would otherwise keep the simulated kernels' large buffers, in the arena of each thread.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 128 * KiB}
NOBODY, PR_SET_DUMPABLE = 65534, 4
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, ALL_THREADS = 17, 0x4206, 0x4207, 1 << 30
GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def socket_name(pid):
    return f"\0gpuckpt/{os.stat(f'/proc/{pid}/ns/pid').st_ino}/{pid}"


def exchange(name, *pieces):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(name)
        for piece in pieces:
            connection.sendall(piece)
        return json.loads(connection.makefile().readline())


def status(app):
    return gpuckpt("status", app.pid)


def await_state(app, state):
    eventually(lambda: status(app)["state"] == state)


def threads_named(app, *prefixes):
    """The fields in /proc of each thread whose name starts so."""
    threads = []
    for task in Path(f"/proc/{app.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = (line.partition(":") for line in (task / "status").read_text().splitlines())
            threads.append({field: value.strip() for field, _, value in lines})
    return [thread for thread in threads if thread["Name"].startswith(prefixes)]


def open_files(pid):
    """What each descriptor leads to. A command's connection may close while they are read."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files[int(link.name)] = os.readlink(link)
    return files


@contextlib.contextmanager
def new_namespaces(flags, script):
    """Sets them up with a shell `script`, and gives the words that run a command in them."""
    words = ["unshare", *flags, "sh", "-ec", f"{script}\necho; exec sleep infinity"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline()
            yield ["nsenter", f"--target={holder.pid}", *flags]
        finally:
            holder.kill()


def await_rest(app):
    """Wait until the library's lasting threads have started, and its passing ones have ended.

    A thread names itself once it runs. Tidying outlasts a command, and so can the simulated
    driver's threads for its streams.
    """

    def names():
        return sorted(thread["Name"] for thread in threads_named(app, "gpuckpt", "sim-stream"))

    eventually(lambda: names() == ["gpuckpt-control", "gpuckpt-signals"])


def cycle(app, *flags):
    assert gpuckpt("suspend", app.pid, *flags)["state"] == "suspended"
    assert gpuckpt("resume", app.pid)["state"] == "running"


def become(cu, user):
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)


def set_dumpable(cu, is_dumpable):
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0)


def request(app, command, **fields):
    """The reply to one request on the control socket."""
    line = json.dumps({"version": 1, "command": command, **fields})
    return exchange(socket_name(app.pid), f"{line}\n".encode())


@contextlib.contextmanager
def paused(program, call):
    """Makes a driver call of the program's wait, and gives a function that waits for it to come."""
    before = program(sim, "Calls", call)
    program(sim, "Pause", call, True)
    try:
        yield lambda: eventually(lambda: program(sim, "Calls", call) > before)
    finally:
        program(sim, "Pause", call, False)


def ptrace(request, thread):
    return ctypes.CDLL(None).ptrace(request, thread, None, None) == 0


@contextlib.contextmanager
def frozen_but_for(pid, spared):
    """Holds all threads of a process but one, as a debugger does."""
    held = []
    while new := {int(task) for task in os.listdir(f"/proc/{pid}/task")} - {spared, *held}:
        for thread in new:
            if ptrace(PTRACE_SEIZE, thread) and ptrace(PTRACE_INTERRUPT, thread):
                held += [thread] * os.WIFSTOPPED(os.waitpid(thread, ALL_THREADS)[1])
    try:
        yield
    finally:
        for thread in held:
            ptrace(PTRACE_DETACH, thread)


def fill(app):
    return app(Cuda.filled, *SIZES)


def of_every_kind(cu):
    """An allocation, a handle that is mapped read-only, and pool memory."""
    handle, address = cu.create(2 * MiB), cu.reserve(2 * MiB)
    buffers = [cu.fill(cu.map(address, 2 * MiB, handle), 2 * MiB, 5)]
    cu.cuCtxSynchronize()
    cu.cuMemUnmap(address, 2 * MiB)
    cu.map(address, 2 * MiB, handle, access=1)
    return [*buffers, cu.fill(cu.get("cuMemAllocAsync", 2 * MiB, 0), 2 * MiB, 6), *cu.filled(8)]


def leave_free(fill_gpu, program, size, on_gpu=False):
    """The simulated card's filler does not count what the programs hold."""
    return fill_gpu(leave=size + (0 if on_gpu else 4 * GiB - program(Cuda.free_bytes)))


def intact(app, buffers):
    return app(Cuda.wrong_words, buffers) == 0


def sim(cu, function, name="", *numbers):
    """Call one of the simulated driver's controls."""
    control = getattr(cu.library, f"sim{function}")
    control.restype = ctypes.c_uint64
    return control(name.encode(), *map(ctypes.c_uint64, numbers))


def in_thread(cu, work):
    """Start `work` on a thread of the program, and return a function that waits for its result."""
    results = []

    def body():
        cu.cuCtxSetCurrent(cu.context)
        results.append(work())

    thread = threading.Thread(target=body, daemon=True)
    thread.start()
    return lambda: thread.join() or results[0]


def end_capture(cu, stream, name="cuStreamEndCapture"):
    """The call's result, and the graph."""
    graph = ctypes.c_uint64()
    return cu.code(name, stream, ctypes.byref(graph)), graph.value


def capture_for(cu, seconds, stream=None):
    """The result of an empty capture."""
    cu.cuStreamBeginCapture_v2(stream := stream or cu.stream(), RELAXED)
    time.sleep(seconds)
    return end_capture(cu, stream)[0]


def block_stream_until_a_later_call(cu, stream=None):
    libc, cu.semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(32)
    libc.sem_init(cu.semaphore, 0, 0)
    cu.cuLaunchHostFunc(stream or cu.stream(), libc.sem_wait, cu.semaphore)


def unblock(cu):
    cu.free_bytes()
    ctypes.CDLL(None).sem_post(cu.semaphore)


class Array:
    """What the CUDA array interface asks for."""

    def __init__(self, address, shape, strides=None, typestr="|u1"):
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
            "version": 3,
        }


def left_to_driver(app):
    """The bytes for each reason."""
    return {left["reason"]: left["bytes"] for left in gpuckpt("inspect", app.pid)["left_to_driver"]}


def refusal(app, *flags):
    """The line with which a suspend is refused before anything happens."""
    refused = run("suspend", app.pid, *flags)
    assert refused.returncode == 1 and "check failed" in refused.stderr, refused
    return refused.stderr


def complaint(*words):
    """The one line with which the command fails."""
    done = run(*words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done
    return done.stderr


def called_by(program, work):
    """The driver functions that the program calls during `work`."""

    def counts(cu):
        names = ctypes.string_at(sim(cu, "Called")).decode().split()
        return {name: sim(cu, "Calls", name) for name in names}

    before = program(counts)
    work()
    return [name for name, count in program(counts).items() if count > before.get(name, 0)]


def failing(program, nth, work, call="*", lasting=False):
    """Runs `work` while the program's nth call fails, and if `lasting` all later ones too.

    Also returns whether that call came.
    """
    program(sim, "FailFrom" if lasting else "Fail", call, nth, UNKNOWN)
    at = program(sim, "Calls", call) + nth
    result = work()
    has_struck = program(sim, "Calls", call) >= at
    program(sim, "Fail", call, 0, 0)
    return result, has_struck


def survived(*words):
    """Runs a command that may fail, but harms the process only if the driver's restore has."""
    done = run(*words)
    harmed = "cuCheckpointProcessRestore returned" in done.stderr
    assert done.returncode in ({3} if harmed else {0, 1}), done
    return done


def resources(app, on_gpu):
    """What a leak would change."""
    threads, descriptors = (len(os.listdir(f"/proc/{app.pid}/{what}")) for what in ("task", "fd"))
    return threads, descriptors, app(Cuda.free_bytes), on_gpu or app(sim, "Objects")

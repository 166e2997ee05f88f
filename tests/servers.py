"""Starts and asks tests/programs/server.py, and the copies of it that CRIU restores."""

import contextlib
import fcntl
import functools
import os
import shutil
import signal
import subprocess
import sys

from tests.support import eventually
from tools.devkit import job, product
from tools.devkit.product import descendants, gpuckpt

CRIU = os.environ.get("GPUCKPT_CRIU") or shutil.which("criu") or "criu"


@functools.cache
def criu_works():
    with contextlib.suppress(OSError):
        version = subprocess.run([CRIU, "--version"], capture_output=True, text=True).stdout
        is_new = int(version.split()[1].split(".")[0]) >= 4
        return is_new and subprocess.run([CRIU, "check"], capture_output=True).returncode == 0
    return False


@contextlib.contextmanager
def crius_turn():
    """Keeps other dumps and restores waiting, since CRIU's links have the same names in each."""
    shared = os.open("/dev/shm", os.O_RDONLY)
    try:
        fcntl.flock(shared, fcntl.LOCK_EX)
        yield
    finally:
        os.close(shared)


class Server:
    def __init__(self, pid, log):
        self.pid, self.log = pid, log

    def lines(self):
        return self.log.read_text().splitlines()

    def ask(self):
        before = len(self.lines())
        os.kill(self.pid, signal.SIGHUP)
        eventually(lambda: len(self.lines()) > before)
        return self.lines()[before]

    def kill(self):
        for pid in (tree := descendants(self.pid)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return tree


class Servers(contextlib.ExitStack):
    """Each ends with the test."""

    def __init__(self, folder):
        super().__init__()
        self.enter_context(product.adopting_orphans())
        self.logs = (folder / f"{number}.log" for number in range(100))

    def adopt(self, pid, log):
        self.callback(Server(pid, log).kill)
        return Server(pid, log)

    def launch(self, command, launcher=(), options=(), **variables):
        with (log := next(self.logs)).open("w") as output:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                [*launcher, product.COMMAND, "run", *options, "--", *command],
                env=product.environment(False, **variables),
                start_new_session=True,
                **defaults,
            )
        self.callback(process.wait)
        server = self.adopt(process.pid, log)
        server.process = process
        return server

    def start_job(self, losses, held_after, steps=20, device_mib=20, host_mib=0, **options):
        """Starts tools/devkit/job.py, which waits after that step until its hold is removed."""
        hold(losses, held_after)
        started = self.launch(job.command(losses, steps, device_mib, host_mib), **options)
        await_steps(losses, held_after)
        return started

    def start(self, mebibytes=8, launcher=(), options=(), **variables):
        command = [sys.executable, "-m", "tests.programs.server", str(mebibytes)]
        server = self.launch(command, launcher, options, **variables)
        eventually(lambda: server.lines())
        assert server.lines() == ["ready"]
        return server

    def restore(self, source, *flags):
        report = gpuckpt("restore", source, "--log", log := next(self.logs), *flags)
        server = self.adopt(report["pid"], log)
        server.report = report
        return server


def hold(losses, step):
    (partial := losses.with_name("hold")).write_text(str(step))
    partial.rename(f"{losses}.hold")


def await_steps(losses, count):
    eventually(lambda: losses.exists() and losses.read_text().count("\n") >= count)


def undisturbed_losses(folder, steps=20, device_mib=20, host_mib=0):
    command = job.command(losses := folder / "undisturbed", steps, device_mib, host_mib)
    subprocess.run(command, env=product.environment(False), check=True)
    return losses.read_text()


def await_end(pids):
    """Wait until these pids are free."""
    eventually(lambda: product.reap(pids))

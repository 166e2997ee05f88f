"""Runs a command as an unprivileged container would: in new namespaces, without capabilities.

Usage: python3 -m tools.devkit.namespaces COMMAND...
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator

SIOCSIFFLAGS, IFF_UP, CLONE_NEWNET = 0x8914, 1, 0x40000000
UNSHARE = ["unshare", "--pid", "--net", "--ipc", "--uts", "--mount-proc", "--kill-child"]
LAUNCHER = [*UNSHARE, sys.executable, "-m", "tools.devkit.namespaces"]
SETPRIV = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]


def bring_loopback_up() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


@contextlib.contextmanager
def network_of(pid: int) -> Iterator[None]:
    """Moves the calling thread, and what it starts, into a process's network namespace."""

    def enter(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{pid}/ns/net") as theirs:
        enter(theirs.fileno())
        try:
            yield
        finally:
            enter(own.fileno())


if __name__ == "__main__":
    bring_loopback_up()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    # A runtime opens it again too, since CRIU knows no file from the mounts of another namespace.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.execvp("setpriv", [*SETPRIV, *sys.argv[1:]])

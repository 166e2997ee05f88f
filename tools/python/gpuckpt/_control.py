"""Suspends, resumes and asks, through the library or the command."""

from __future__ import annotations

import contextlib
import ctypes
import math
import numbers
import operator
import os
import time
from collections.abc import Iterator
from typing import Any

from gpuckpt import _command, _library
from gpuckpt._replies import NoRoomError, Status

RETRY_SECONDS = 0.2


def suspend(
    pid: int | None = None,
    *,
    keep_context: bool = False,
    discard: bool = False,
    wake: bool = False,
    to: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> Status:
    """Move the process's GPU memory to the host, or to a file in the folder `to`.

    The options are those of `gpuckpt suspend`, and `timeout` is in seconds. A process that suspends
    itself wakes if one of its threads comes to wait for the GPU while it holds the GIL, since no
    other thread could call `resume` then.
    """
    return _suspend(pid, to, timeout, 0, keep_context=keep_context, discard=discard, wake=wake)


def resume(
    pid: int | None = None,
    *,
    wait: float = 0,
    from_folder: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> Status:
    """Bring the process back. If the GPU is full, wait so many seconds for room."""
    _check_seconds("wait", wait, 0, math.inf)
    # The library could wait too, but nothing would interrupt that.
    deadline = time.monotonic() + wait
    while True:
        try:
            return _carry_out("resume", pid, from_folder, timeout, _library.Options())
        except NoRoomError:
            if not time.monotonic() < deadline:
                raise
        time.sleep(RETRY_SECONDS)


def status(pid: int | None = None) -> Status:
    """The process's state. It answers in every state."""
    other = _other(pid)
    return Status.of(
        _library.call("status", 0) if other is None else _command.call("status", other)
    )


@contextlib.contextmanager
def suspended(
    pid: int | None = None,
    *,
    keep_context: bool = False,
    discard: bool = False,
    to: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    wait: float = 600,
) -> Iterator[Status]:
    """Keep the process suspended for a `with` block, and resume it however that ends.

    A process that was suspended before stays so. One that suspends itself wakes early if the block
    uses the GPU.
    """
    _check_seconds("wait", wait, 0, math.inf)
    before = status(pid)
    try:
        flags = _library.WAKE_FOR_CALLER
        yield _suspend(pid, to, timeout, flags, keep_context=keep_context, discard=discard)
    finally:
        # An interrupt can come between the suspend's end and its return.
        if (before.state != "suspended" or before.wakes) and status(pid).state != "running":
            resume(pid, wait=wait, timeout=timeout)


def _suspend(
    pid: int | None,
    to: str | os.PathLike[str] | None,
    timeout: float | None,
    flags: int,
    **switches: bool,
) -> Status:
    chosen = {name: True for name, is_on in switches.items() if is_on}
    flags |= sum(getattr(_library, name.upper()) for name in chosen)
    options = _library.Options(flags=flags, is_in_the_way=_library.HOLDS_THE_GIL)
    return _carry_out("suspend", pid, to, timeout, options, **chosen)


def _carry_out(
    name: str,
    pid: int | None,
    folder: str | os.PathLike[str] | None,
    timeout: float | None,
    options: _library.Options,
    **flags: Any,
) -> Status:
    """The library takes `options`, and the command `flags`."""
    _check_seconds("timeout", 1 if timeout is None else timeout, 0.001, 86_400)
    path = None if folder is None else os.path.abspath(os.path.expanduser(folder))
    if path is not None and "\0" in path:
        raise ValueError(f"{path!r} is not a path")
    other = _other(pid)
    if other is not None:
        flags["to" if name == "suspend" else "from"] = path
        return Status.of(_command.call(name, other, timeout=timeout, **flags))
    options.timeout_ms = round(1000 * (timeout or 0))
    options.folder = None if path is None else os.fsencode(path)
    return Status.of(_library.call(name, 0, ctypes.byref(options)))


def _check_seconds(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise ValueError(f"{name}={value!r} is not a number of seconds from {least} to {most}")


def _other(pid: int | None) -> int | None:
    return None if pid is None or operator.index(pid) == os.getpid() else operator.index(pid)

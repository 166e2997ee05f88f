"""The preloaded library, which serves the calling process. See gpuckpt.h."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from gpuckpt._replies import Error, read

KEEP_CONTEXT, DISCARD, WAKE, WAKE_FOR_CALLER = 1, 2, 4, 8
# The library calls it on each thread that is about to wait for the GPU.
HOLDS_THE_GIL = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p)


class Options(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_uint32),
        ("timeout_ms", ctypes.c_uint32),
        ("wait_ms", ctypes.c_uint32),
        ("folder", ctypes.c_char_p),
        ("is_in_the_way", ctypes.c_void_p),
        ("reserved", ctypes.c_uint64 * 4),
    )


class Suspension(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_uint32),
        ("timeout_ms", ctypes.c_uint32),
        ("message", ctypes.c_char * 504),
    )


BeforeSuspend = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(Suspension))
AfterResume = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Callbacks(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("before_suspend", BeforeSuspend),
        ("after_resume", AfterResume),
        ("data", ctypes.c_void_p),
        ("after_restore", AfterResume),
        ("reserved", ctypes.c_uint64 * 3),
    )


@functools.cache
def load() -> ctypes.CDLL:
    """Its calls release the GIL."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "gpuckpt_suspend"):
        raise Error(
            "this process was started without libgpuckpt.so, or with an older one; "
            "restart it with `gpuckpt run -- COMMAND`"
        )
    return library


def call(name: str, *arguments: object) -> dict[str, Any]:
    """Call a function whose last parameter is the reply."""
    library, reply = load(), ctypes.c_char_p()
    if not hasattr(library, f"gpuckpt_{name}"):
        raise Error("this process has an older libgpuckpt.so; restart it with this release's")
    try:
        library[f"gpuckpt_{name}"](*arguments, ctypes.byref(reply))
        return read(reply.value or b"")
    finally:
        library.free(reply)

"""Callbacks before a suspend and after a resume."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from gpuckpt import _library


@dataclass(frozen=True)
class Suspension:
    """The suspend that is about to happen. The callback has `timeout` seconds."""

    keep_context: bool
    discard: bool
    wake: bool
    timeout: float


class Callbacks:
    """A registered pair of callbacks. Dropping it does not remove them; a `with` block does."""

    def __init__(
        self,
        before_suspend: Callable[[Suspension], object] | None,
        after_resume: Callable[[], object] | None,
        name: str,
        after_restore: Callable[[], object] | None = None,
    ) -> None:
        for callback in (before_suspend, after_resume, after_restore):
            if callback is not None and not callable(callback):
                raise TypeError(f"a {type(callback).__name__} is not a callback")
        self._before_suspend, self._after_resume = before_suspend, after_resume
        self._after_restore = after_restore
        self._key, self._id = next(_keys), ctypes.c_uint64()
        pair = _library.Callbacks(_encode(name), _before_suspend, _after_resume, self._key)
        if after_restore:
            pair.after_restore = _after_restore
        _registered[self._key] = self
        try:
            _library.call("add_callbacks", ctypes.byref(pair), ctypes.byref(self._id))
        except BaseException:
            del _registered[self._key]
            raise
        # The library must not enter an interpreter that is shutting down.
        atexit.register(self.remove)

    def remove(self) -> None:
        """Call neither again. This waits for one that is running."""
        if _registered.pop(self._key, None):
            atexit.unregister(self.remove)
            _library.call("remove_callbacks", self._id)

    def __enter__(self) -> Callbacks:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def add_callbacks(
    before_suspend: Callable[[Suspension], object] | None = None,
    after_resume: Callable[[], object] | None = None,
    *,
    name: str = "the application",
    after_restore: Callable[[], object] | None = None,
) -> Callbacks:
    """Have `before_suspend` called before each suspend of this process, whoever asks for it.

    If it raises, or does not return in time, the suspend fails. A string that it returns is shown
    to the user. Once it has returned, `after_resume` follows when the process runs again. Both run
    on a thread of gpuckpt's, beside the program's threads, and may use the GPU. In a copy that has
    been started from a snapshot, `after_restore` comes right before `after_resume`.
    """
    return Callbacks(before_suspend, after_resume, name, after_restore)


_keys = itertools.count(1)
_registered: dict[int, Callbacks] = {}


def _encode(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="replace")


def _call_before_suspend(key: int, pointer: ctypes._Pointer[_library.Suspension]) -> int:
    # ctypes would print an exception that got out, and return an arbitrary result.
    told, entry = pointer.contents, _registered.get(key)
    try:
        suspension = Suspension(
            keep_context=bool(told.flags & _library.KEEP_CONTEXT),
            discard=bool(told.flags & _library.DISCARD),
            wake=bool(told.flags & _library.WAKE),
            timeout=told.timeout_ms / 1000,
        )
        note = entry._before_suspend(suspension) if entry and entry._before_suspend else None
        code, message = 0, note if isinstance(note, str) else ""
    except BaseException as error:
        traceback.print_exc()
        code, message = 1, traceback.format_exception_only(type(error), error)[-1]
    told.message = _encode(message)[: _library.Suspension.message.size - 1]
    return code


def _call_after_resume(key: int) -> None:
    entry = _registered.get(key)
    if entry and entry._after_resume:
        entry._after_resume()


def _call_after_restore(key: int) -> None:
    entry = _registered.get(key)
    if entry and entry._after_restore:
        entry._after_restore()


_after_restore = _library.AfterResume(_call_after_restore)
_before_suspend = _library.BeforeSuspend(_call_before_suspend)
_after_resume = _library.AfterResume(_call_after_resume)

"""What the plugins share: when they act, and how they hold an engine between two steps."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import Any

import gpuckpt

POLL_SECONDS = 0.005

# Runs on the engine's thread between two steps. It marks what no request needs, and gives the stack
# what lifts the marks. It returns a note for the user, or None.
MarkUnused = Callable[[contextlib.ExitStack], "str | None"]


def is_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "gpuckpt_add_callbacks")


def check_version(engine: str, version: str, known: str) -> bool:
    """Whether the plugin knows this version. If not, it says so now and at each discarding suspend.

    The plugins rely on the engines' internals, and a wrong guess there would change results.
    """
    if version.partition("+")[0] == known:
        return True
    decline(engine, f"gpuckpt knows {engine} {known}, and this is {version}")
    return False


def decline(engine: str, why: str) -> None:
    note = f"the KV cache is not discarded, since {why}"
    print(f"gpuckpt: {engine}: {note}", file=sys.stderr, flush=True)
    gpuckpt.add_callbacks(lambda suspension: note if suspension.discard else None, name=engine)


def type_name(value: Any) -> str:
    """A subclass, or a class of the same name elsewhere, may behave otherwise."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


class Pause:
    """One discarding suspend's hold on the engine."""

    def __init__(self, mark_unused: MarkUnused) -> None:
        self._mark_unused = mark_unused
        self.marked: Future[str | None] = Future()
        self.ended = threading.Event()

    def run(self) -> None:
        """Keep the engine's thread here while the marks stand, so that it uses no marked byte.

        The thread goes on once the process is suspended, so that its next CUDA call can wake it.
        """
        if not self.marked.set_running_or_notify_cancel():
            return
        with contextlib.ExitStack() as marks:
            try:
                self.marked.set_result(self._mark_unused(marks))
            except Exception as error:
                self.marked.set_exception(error)
                return
            while not self.ended.wait(POLL_SECONDS) and gpuckpt.status().state != "suspended":
                pass


def discard_between_steps(
    engine: str, mark_unused: MarkUnused, submit: Callable[[Pause], None]
) -> gpuckpt.Callbacks:
    """Register the callbacks. `submit` has the engine's thread run a pause between two steps."""
    pauses: list[Pause] = []

    def after_resume() -> None:
        while pauses:
            pauses.pop().ended.set()

    def before_suspend(suspension: gpuckpt.Suspension) -> str | None:
        if not suspension.discard:
            return None
        pauses.append(pause := Pause(mark_unused))
        try:
            submit(pause)
            return pause.marked.result(suspension.timeout)
        except BaseException as error:
            pause.marked.cancel()
            after_resume()
            if isinstance(error, TimeoutError):
                raise RuntimeError("the engine has not finished its step in time") from None
            raise

    return gpuckpt.add_callbacks(before_suspend, after_resume, name=engine)

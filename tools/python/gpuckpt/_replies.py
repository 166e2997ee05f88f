"""The JSON of the command and of the library, as results and exceptions."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

OUT_OF_MEMORY = 2


class Error(RuntimeError):
    """A call failed. The message gives the cause, and says where that has left the process."""

    pid: int | None = None
    cuda_error: int | None = None


class NoRoomError(Error):
    """The GPU or the host is too full. The call may succeed later."""


class HarmedError(Error):
    """The process may need a restart."""


@dataclass(frozen=True)
class Status:
    """A process at one moment. `json` has every field of `gpuckpt status --json`."""

    pid: int
    state: Literal["running", "suspending", "suspended", "resuming", "locked"]
    wakes: bool
    tracked_bytes: int
    cycles: int
    json: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, reply: dict[str, Any]) -> Status:
        names = ("pid", "state", "wakes", "tracked_bytes", "cycles")
        return cls(**{name: reply[name] for name in names}, json=reply)


def read(text: bytes) -> dict[str, Any]:
    """A reply, unless it reports a failure."""
    reply: dict[str, Any] = json.loads(text)
    failure = reply.get("error")
    if failure is None:
        return reply
    kind = NoRoomError if failure["cuda_error"] == OUT_OF_MEMORY else Error
    whose = f"process {failure['pid']}: " if failure["pid"] else ""
    error = (HarmedError if failure["harmed"] else kind)(whose + failure["message"])
    error.pid, error.cuda_error = failure["pid"], failure["cuda_error"]
    raise error

"""Take a CUDA process off its GPU, and bring it back.

The process must have been started with `gpuckpt run`. A `pid` of None is the calling process.
"""

from gpuckpt._callbacks import Callbacks, Suspension, add_callbacks
from gpuckpt._control import resume, status, suspend, suspended
from gpuckpt._marks import Mark, discardable
from gpuckpt._replies import Error, HarmedError, NoRoomError, Status

__all__ = [
    "Callbacks",
    "Error",
    "HarmedError",
    "Mark",
    "NoRoomError",
    "Status",
    "Suspension",
    "add_callbacks",
    "discardable",
    "resume",
    "status",
    "suspend",
    "suspended",
]

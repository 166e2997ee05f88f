"""Marks memory that a suspend need not save."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from gpuckpt import _library
from gpuckpt._arrays import span_of
from gpuckpt._replies import Error


class Mark:
    """A range that is discardable until it is lifted, or its array dies.

    Dropping the mark does not lift it. As a context manager, it is lifted at the block's end.
    """

    def __init__(self, array: Any) -> None:
        self.address, self.size = span_of(array)
        mark = ctypes.c_uint64()
        # A PyTorch tensor can be given other memory, and its old memory must not be reused then.
        storage = array.untyped_storage() if hasattr(array, "untyped_storage") else None
        try:
            self._end = weakref.finalize(array, _lift, mark, storage)
        except TypeError:
            # Nothing tells of such an array's death, so it lives until the mark is lifted.
            self._end = weakref.finalize(Mark, _lift, mark, array)
        try:
            if self.size:
                where = ctypes.c_uint64(self.address), ctypes.c_size_t(self.size)
                _library.call("mark_discardable", *where, ctypes.byref(mark))
        except BaseException:
            self.lift()
            raise

    def lift(self) -> None:
        """Have suspends save the bytes again."""
        self._end()

    def __enter__(self) -> Mark:
        if not self._end.alive:
            raise Error("the mark has ended already; keep its array in a variable, a view too")
        return self

    def __exit__(self, *_: object) -> None:
        self.lift()


def discardable(array: Any) -> Mark:
    """Let a suspend with `discard=True` drop the array's bytes, which then come back as zeros.

    The array is any object with the CUDA array interface or DLPack. Other suspends save it.
    """
    return Mark(array)


def _lift(mark: ctypes.c_uint64, _kept: object) -> None:
    if mark.value:
        _library.load().gpuckpt_lift_mark(mark)

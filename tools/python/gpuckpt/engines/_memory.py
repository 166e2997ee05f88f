"""Marks the device memory that an engine can do without: free KV blocks, and PyTorch's cache."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpuckpt import _library

# A suspend saves memory in tiles of this size, so a shorter range of zeros would save nothing.
TILE = 2 << 20
# PyTorch's id of the pool that is neither a CUDA graph's nor a `MemPool`.
DEFAULT_POOL = (0, 0)


class Cache(NamedTuple):
    """Device memory that is a row of equal blocks."""

    address: int
    block_bytes: int


def cache_of(tensor: Any, blocks: int) -> Cache | None:
    """The tensor's storage, if the tensor's first axis divides all of that into `blocks` blocks."""
    storage, rows = tensor.untyped_storage(), tensor.shape[0]
    if rows % blocks or rows * tensor.stride(0) * tensor.element_size() != storage.nbytes():
        return None
    return Cache(storage.data_ptr(), storage.nbytes() // blocks)


def runs_between(used: Iterable[int], blocks: int) -> list[range]:
    """The runs of blocks that are not in `used`."""
    edges = [-1, *sorted(used), blocks]
    return [range(low + 1, high) for low, high in zip(edges, edges[1:]) if high > low + 1]


def mark_blocks(
    marks: contextlib.ExitStack, caches: Iterable[Cache], runs: Sequence[range]
) -> None:
    for address, block_bytes in caches:
        for run in runs:
            _mark(marks, address + run.start * block_bytes, len(run) * block_bytes)


def mark_pytorchs_cache(marks: contextlib.ExitStack) -> None:
    """Mark the free blocks of PyTorch's allocator.

    Each is allocated first, so that no other thread is given it. That never takes a block from a
    CUDA graph's pool, where a replay uses blocks that the allocator counts as free.
    """
    import torch

    if torch.cuda.get_allocator_backend() != "native":
        return
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) != DEFAULT_POOL:
            continue
        for block in segment["blocks"]:
            if block["state"] == "inactive" and block["size"] >= TILE:
                place = segment["device"], segment["stream"]
                address = torch.cuda.caching_allocator_alloc(block["size"], *place)
                marks.callback(torch.cuda.caching_allocator_delete, address)
                _mark(marks, address, block["size"])


def _mark(marks: contextlib.ExitStack, address: int, size: int) -> None:
    """Memory that cannot be marked, as that of a sleeping engine, is left as it is."""
    if size < TILE:
        return
    library, mark = _library.load(), ctypes.c_uint64()
    where = ctypes.c_uint64(address), ctypes.c_size_t(size)
    if library.gpuckpt_mark_discardable(*where, ctypes.byref(mark), None) == 0:
        marks.callback(library.gpuckpt_lift_mark, mark)

"""The plugin for SGLang. Its scheduler has both the radix cache and the KV cache."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any

from gpuckpt.engines import _memory, _plugin

ENGINE, KNOWN_VERSION = "SGLang", "0.5.17"
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
MEM_CACHE = "sglang.srt.mem_cache."
PREFIX_CACHES = {"radix_cache.RadixCache", "chunk_cache.ChunkCache"}
ALLOCATORS = {
    "allocator.token.TokenToKVPoolAllocator",
    "allocator.paged.PagedTokenToKVPoolAllocator",
}
# Each with the attributes that list its tensors.
POOLS = {
    "memory_pool.MHATokenToKVPool": ("k_buffer", "v_buffer"),
    "memory_pool.MLATokenToKVPool": ("kv_buffer",),
}

_pauses: collections.deque[_plugin.Pause] = collections.deque()


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    if not _plugin.is_preloaded():
        return
    import sglang

    if _plugin.check_version(ENGINE, sglang.__version__, KNOWN_VERSION):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"{SCHEDULER}.run_event_loop", _attach, HookType.BEFORE)
        HookRegistry.register(f"{SCHEDULER}.process_input_requests", _run_pauses, HookType.BEFORE)


def _attach(scheduler: Any) -> None:
    if obstacle := _obstacle(scheduler):
        _plugin.decline(ENGINE, obstacle)
    else:
        mark_unused = functools.partial(_mark_unused, scheduler)
        _plugin.discard_between_steps(ENGINE, mark_unused, _pauses.append)


def _run_pauses(*_: object, **__: object) -> None:
    """Each round of the event loop starts here, also when it is idle."""
    while _pauses:
        _pauses.popleft().run()


def _kind(part: Any) -> str:
    return _plugin.type_name(part).removeprefix(MEM_CACHE)


def _obstacle(scheduler: Any) -> str | None:
    allocator = scheduler.token_to_kv_pool_allocator
    if scheduler.ps.tp_size > 1 or scheduler.ps.pp_size > 1:
        return "the ranks' radix caches must change in the same step"
    if scheduler.disaggregation_mode.value != "null":
        return "another server may still be reading free pages"
    for part, known in ((scheduler.tree_cache, PREFIX_CACHES), (allocator, ALLOCATORS)):
        if _kind(part) not in known:
            return f"gpuckpt does not know {_plugin.type_name(part)}"
    if _kind(allocator.get_kvcache()) not in POOLS or None in _caches(allocator):
        return "gpuckpt does not know this model's layout"
    return None


def _page_count(allocator: Any) -> int:
    """Page 0 takes the writes of padding tokens, and is never free."""
    return int(allocator.size // allocator.page_size + 1)


def _caches(allocator: Any) -> set[_memory.Cache | None]:
    pool = allocator.get_kvcache()
    tensors = (tensor for name in POOLS[_kind(pool)] for tensor in getattr(pool, name))
    return {_memory.cache_of(tensor, _page_count(allocator)) for tensor in tensors}


def _mark_unused(scheduler: Any, marks: contextlib.ExitStack) -> None:
    import numpy
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams

    prefixes, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
    # The prefixes of running requests are locked, and stay.
    prefixes.evict(EvictParams(num_tokens=prefixes.evictable_size()))
    is_used: Any = numpy.ones(_page_count(allocator), dtype=bool)
    for free in (allocator.free_pages, allocator.release_pages):
        is_used[free.cpu().numpy()] = False
    runs = _memory.runs_between(is_used.nonzero()[0].tolist(), len(is_used))
    _memory.mark_blocks(marks, filter(None, _caches(allocator)), runs)
    _memory.mark_pytorchs_cache(marks)

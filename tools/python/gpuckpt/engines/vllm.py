"""The plugin for vLLM. The engine core knows which blocks are free, and its workers have them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

from gpuckpt.engines import _memory, _plugin

ENGINE, KNOWN_VERSION = "vLLM", "0.26.0"
SCHEDULERS = {
    "vllm.v1.core.sched.scheduler.Scheduler",
    "vllm.v1.core.sched.async_scheduler.AsyncScheduler",
}
# On one node, their workers are the engine core's own process, or its children.
EXECUTORS = {
    "vllm.v1.executor.uniproc_executor.UniProcExecutor",
    "vllm.v1.executor.multiproc_executor.MultiprocExecutor",
}

# In a worker: what lifts its marks.
_marks = contextlib.ExitStack()


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    if not _plugin.is_preloaded():
        return
    import vllm

    if _plugin.check_version(ENGINE, vllm.__version__, KNOWN_VERSION):
        from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc

        _attach_before_the_loop(EngineCoreProc)
        _attach_before_the_loop(DPEngineCoreProc)


def _attach_before_the_loop(core_class: Any) -> None:
    loop = core_class.run_busy_loop

    @functools.wraps(loop)
    def run_busy_loop(core: Any) -> Any:
        _attach(core)
        return loop(core)

    core_class.run_busy_loop = run_busy_loop


def _attach(core: Any) -> None:
    """A pause travels through the queue of client requests, which is read between two steps."""
    from vllm.v1.engine import EngineCoreRequestType

    # An engine core whose workers are other processes may never start CUDA. Only a process that has
    # takes part in a suspend. This makes no context.
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    if obstacle := _obstacle(core):
        _plugin.decline(ENGINE, obstacle)
        return
    handle_request = core._handle_client_request

    def handle(kind: Any, request: Any) -> None:
        if isinstance(request, _plugin.Pause):
            request.run()
        else:
            handle_request(kind, request)

    core._handle_client_request = handle
    _plugin.discard_between_steps(
        ENGINE,
        functools.partial(_mark_unused, core),
        lambda pause: core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, pause)),
    )


def _obstacle(core: Any) -> str | None:
    for part, known in ((core.scheduler, SCHEDULERS), (core.model_executor, EXECUTORS)):
        if _plugin.type_name(part) not in known:
            return f"gpuckpt does not know {_plugin.type_name(part)}"
    if core.vllm_config.parallel_config.nnodes > 1:
        return "some workers are on other nodes"
    if core.scheduler.connector is not None:
        return "a KV connector may still be reading free blocks"
    if _plugin.type_name(core) != "vllm.v1.engine.core.EngineCoreProc":
        return "data-parallel engines that step together cannot be paused one by one"
    return None


def _mark_unused(core: Any, marks: contextlib.ExitStack) -> str | None:
    pool = core.scheduler.kv_cache_manager.block_pool
    blocks = len(pool.blocks)
    if not all(_call_workers(core, _knows_the_layout, blocks)):
        return "the KV cache is not discarded, since gpuckpt does not know this model's layout"
    used = _evict_free_blocks(pool)
    marks.callback(_call_workers, core, _lift_in_worker)
    _call_workers(core, _mark_in_worker, blocks, _memory.runs_between(used, blocks))
    return None


def _evict_free_blocks(pool: Any) -> set[int]:
    """Take them out of the prefix cache, and return the others."""
    if pool.get_num_free_blocks() == len(pool.blocks) - 1 and pool.reset_prefix_cache():
        return {pool.null_block.block_id}
    # A reference count would not do: the null block and attention sinks have none.
    free = {block.block_id for block in pool.free_block_queue.get_all_free_blocks()}
    pool.evict_blocks(free)
    return set(range(len(pool.blocks))) - free


def _call_workers(core: Any, function: Callable[..., object], *arguments: object) -> list[object]:
    """A failure travels as a value. If a worker raised, the others' replies would stay unread."""
    replies = core.collective_rpc(_try_in_worker, args=(function, *arguments))
    for _, failure in replies:
        if failure:
            raise RuntimeError(f"a worker has failed: {failure}")
    return [result for result, _ in replies]


def _try_in_worker(
    worker: Any, function: Callable[..., object], *arguments: object
) -> tuple[object, str | None]:
    try:
        return function(worker, *arguments), None
    except Exception as error:
        return None, repr(error)


def _caches(worker: Any, blocks: int) -> set[_memory.Cache | None]:
    """Layers may share a storage. One with a recurrent state has a list of tensors."""
    layers = worker.model_runner.kv_caches
    return {None if isinstance(one, list) else _memory.cache_of(one, blocks) for one in layers}


def _knows_the_layout(worker: Any, blocks: int) -> bool:
    return None not in _caches(worker, blocks)


def _mark_in_worker(worker: Any, blocks: int, runs: list[range]) -> None:
    _memory.mark_blocks(_marks, filter(None, _caches(worker, blocks)), runs)
    _memory.mark_pytorchs_cache(_marks)


def _lift_in_worker(_worker: Any) -> None:
    _marks.close()

"""Small engines with the internals of vLLM and SGLang that the plugins touch, on device memory.

Each has a thread that runs its loop. `install` makes them importable under the real names.
"""

import collections
import queue
import sys
import threading
import time
from types import ModuleType, SimpleNamespace

import numpy

from tools.devkit.cuda import Buffer, MiB

BLOCKS, BLOCK, LAYERS = 16, MiB, 2


def install(name, **members):
    """Classes get the module's name, as the plugins check that."""
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        module = sys.modules.setdefault(full := ".".join(parts[:end]), ModuleType(full))
    for member in filter(lambda member: isinstance(member, type), members.values()):
        member.__module__ = name
    vars(module).update(members)
    return module


def named(module, name, **attributes):
    return vars(install(module, **{name: type(name, (), attributes)}))[name]()


class Tensor:
    """Bytes, in rows."""

    def __init__(self, buffer, rows):
        self.buffer, self.shape = buffer, (rows, buffer.size // rows)

    def untyped_storage(self):
        return SimpleNamespace(
            nbytes=lambda: self.buffer.size, data_ptr=lambda: self.buffer.address
        )

    def stride(self, _axis):
        return self.shape[1]

    def element_size(self):
        return 1


class Torch:
    """An allocator with a free and a used block in its default pool, and a graph's free block."""

    def __init__(self, cu):
        self.free, self.used, self.graphs = cu.filled(*[2 * MiB] * 3, seed=50)
        self.taken = set()
        install("torch", cuda=self)

    def get_allocator_backend(self):
        return "native"

    def memory_snapshot(self):
        def segment(pool, *states):
            blocks = [{"state": state, "size": 2 * MiB} for state in states]
            return {"segment_pool_id": pool, "device": 0, "stream": 7, "blocks": blocks}

        return [segment((0, 0), "active_allocated", "inactive"), segment((0, 1), "inactive")]

    def caching_allocator_alloc(self, size, device, stream):
        assert (size, device, stream, self.taken) == (2 * MiB, 0, 7, set())
        self.taken.add(self.free.address)
        return self.free.address

    def caching_allocator_delete(self, address):
        self.taken.remove(address)


class Engine:
    """Requests hold the `used` blocks. The prefix cache points at the `cached` ones."""

    def __init__(self, cu, rows):
        self.cu, self.torch = cu, Torch(cu)
        self.caches = cu.filled(*[BLOCKS * BLOCK] * LAYERS)
        self.tensors = [Tensor(cache, rows) for cache in self.caches]
        self.used, self.cached = set(), set(range(1, BLOCKS))
        self.work = collections.deque()
        cu.cuCtxSynchronize()

    def start(self, loop):
        def run():
            self.cu.cuCtxSetCurrent(self.cu.context)
            loop()

        self.steps = 0
        threading.Thread(target=run, daemon=True).start()
        while not self.steps:
            time.sleep(0.001)

    def step(self):
        self.steps += 1
        while self.work:
            self.work.popleft()()
        time.sleep(0.001)

    def take(self, number):
        """A new request gets a block, and writes to it."""
        self.used.add(number)
        self.cached.discard(number)
        buffer = Buffer(self.caches[0].address + number * BLOCK, BLOCK, 99)
        self.cu.fill(*buffer)
        self.cu.cuCtxSynchronize()
        self.written = buffer

    def zeroed(self):
        """For each layer, the blocks that hold zeros."""
        layers = (self.cu.read(cache.address, cache.size) for cache in self.caches)
        is_zero = (~numpy.frombuffer(it, "u1").reshape(BLOCKS, -1).any(1) for it in layers)
        return [set(blocks.nonzero()[0].tolist()) for blocks in is_zero]


class BlockPool:
    def __init__(self, engine):
        self.engine, self.free_block_queue = engine, self
        self.blocks = [SimpleNamespace(block_id=number) for number in range(BLOCKS)]
        self.null_block = self.blocks[0]

    def get_num_free_blocks(self):
        return len(self.get_all_free_blocks())

    def get_all_free_blocks(self):
        return [block for block in self.blocks[1:] if block.block_id not in self.engine.used]

    def reset_prefix_cache(self):
        if not self.engine.used:
            self.engine.cached.clear()
        return not self.engine.used

    def evict_blocks(self, ids):
        self.engine.cached -= ids


def start_vllm(cu, version="0.26.0", rows=BLOCKS, connector=None, nodes=1):
    from gpuckpt.engines.vllm import register

    def run_busy_loop(core):
        while True:
            while not core.input_queue.empty():
                core._handle_client_request(*core.input_queue.get())
            engine.step()

    cu.engine = engine = Engine(cu, rows)
    install("vllm", __version__=version)
    install("vllm.v1.engine", EngineCoreRequestType=SimpleNamespace(WAKEUP="wakeup"))
    named("vllm.v1.engine.core", "DPEngineCoreProc", run_busy_loop=run_busy_loop)
    core = named("vllm.v1.engine.core", "EngineCoreProc", run_busy_loop=run_busy_loop)
    worker = SimpleNamespace(model_runner=SimpleNamespace(kv_caches=engine.tensors))
    core.input_queue, core._handle_client_request = queue.Queue(), lambda _, work: work()
    core.collective_rpc = lambda method, args=(): [method(worker, *args)]
    core.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(nnodes=nodes))
    core.model_executor = named("vllm.v1.executor.uniproc_executor", "UniProcExecutor")
    core.scheduler = named("vllm.v1.core.sched.scheduler", "Scheduler", connector=connector)
    core.scheduler.kv_cache_manager = SimpleNamespace(block_pool=BlockPool(engine))
    register()
    engine.start(core.run_busy_loop)


def start_sglang(cu, version="0.5.17", rows=BLOCKS * 4, ranks=1):
    """Its pages have four tokens."""
    from gpuckpt.engines.sglang import register

    def pages(numbers):
        return SimpleNamespace(cpu=lambda: SimpleNamespace(numpy=lambda: numpy.array(numbers, int)))

    def free_pages(_):
        return pages([*set(range(1, BLOCKS)) - engine.used - engine.cached])

    def evict(params):
        engine.cached -= set(sorted(engine.cached - engine.used)[: params.num_tokens // 4])

    def hook(name, *arguments):
        if function := hooks.get(f"sglang.srt.managers.scheduler.Scheduler.{name}"):
            assert function(scheduler, *arguments) is None

    def run_event_loop():
        hook("run_event_loop")
        while True:
            hook("process_input_requests", [])
            engine.step()

    cu.engine = engine = Engine(cu, rows)
    hooks, caches = {}, "sglang.srt.mem_cache."
    install("sglang", __version__=version)
    registry = SimpleNamespace(
        register=lambda target, function, _: hooks.update({target: function})
    )
    kinds = SimpleNamespace(BEFORE="before")
    install("sglang.srt.plugins.hook_registry", HookRegistry=registry, HookType=kinds)
    install(caches + "base_prefix_cache", EvictParams=lambda **it: SimpleNamespace(**it))
    pool = named(caches + "memory_pool", "MHATokenToKVPool")
    pool.k_buffer, pool.v_buffer = engine.tensors[:1], engine.tensors[1:]
    name, free = "PagedTokenToKVPoolAllocator", property(free_pages)
    allocator = named(caches + "allocator.paged", name, free_pages=free, release_pages=pages([]))
    allocator.size, allocator.page_size, allocator.get_kvcache = (BLOCKS - 1) * 4, 4, lambda: pool
    tree = named(caches + "radix_cache", "RadixCache")
    tree.evict, tree.evictable_size = evict, lambda: 4 * len(engine.cached - engine.used)
    scheduler = SimpleNamespace(
        ps=SimpleNamespace(tp_size=ranks, pp_size=1),
        disaggregation_mode=SimpleNamespace(value="null"),
        tree_cache=tree,
        token_to_kv_pool_allocator=allocator,
    )
    register()
    engine.start(run_event_loop)

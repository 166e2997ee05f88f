"""Programs that know nothing of gpuckpt, and print a digest of their state after each step.

Usage: python3 -m tests.gpu.workloads NAME
"""

import hashlib
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor


def deterministic_torch():
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    return torch


def convolutional(train):
    torch = deterministic_torch()
    nn = torch.nn
    blocks = [(nn.Conv2d(n, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU()) for n in (3, 96, 96)]
    head = (
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(96 * 64, 2048),
        nn.Dropout(),
        nn.Linear(2048, 10),
    )
    model = nn.Sequential(*itertools.chain(*blocks), *head).cuda().train(train)
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(1000, 3, 32, 32), torch.randn(1000, 10))
    # Workers are forked anew for each epoch, and the last batch has another shape.
    loader = torch.utils.data.DataLoader(data, 96, shuffle=True, num_workers=2, pin_memory=True)
    while True:
        for images, targets in loader:
            with torch.set_grad_enabled(train):
                outputs = model(images.cuda(non_blocking=True))
            if train:
                optimizer.zero_grad()
                (outputs - targets.cuda(non_blocking=True)).square().mean().backward()
                optimizer.step()
            yield outputs.detach().cpu().numpy()
        torch.cuda.empty_cache()


def inference():
    return convolutional(train=False)


def training():
    return convolutional(train=True)


def churn():
    torch = deterministic_torch()
    rng, live = random.Random(1), []
    while True:
        for _ in range(20):
            size = rng.randrange(1, 40) << rng.choice((13, 20, 20))
            live.append(torch.rand(size, device="cuda"))
            if len(live) > 12:
                del live[rng.randrange(12)]
        torch.cuda.empty_cache()
        yield torch.stack([tensor.sum() for tensor in live]).cpu().numpy()


def compiled():
    torch = deterministic_torch()
    weight, x = torch.randn(2, 2048, 2048, device="cuda")
    step = torch.compile(lambda x: torch.sin(x @ weight / 16), mode="reduce-overhead")
    for turn in itertools.count():
        torch.compiler.cudagraph_mark_step_begin()
        x = step(x).clone()
        if turn == 5:
            from torch._inductor.cudagraph_trees import get_manager

            assert get_manager(0, create_if_none_exists=False).roots, "no CUDA graph is in use"
        yield x.cpu().numpy()


def triton_threads():
    torch = deterministic_torch()
    from tests.gpu.triton_kernel import stir

    lanes = [(torch.cuda.Stream(), torch.arange(1 << 21, device="cuda") + n) for n in range(4)]
    stir[(2048,)](lanes[0][1], 1024)
    torch.cuda.synchronize()

    def work(stream, words):
        with torch.cuda.stream(stream):
            for _ in range(50):
                stir[(2048,)](words, 1024)
            return words.cpu()

    with ThreadPoolExecutor(4) as threads:
        while True:
            yield torch.cat(list(threads.map(work, *zip(*lanes, strict=True)))).numpy()


def nccl(size=1 << 22):
    torch = deterministic_torch()
    group = torch.distributed
    group.init_process_group("nccl", store=group.HashStore(), rank=0, world_size=1)
    x, gathered = torch.randn(2, size, device="cuda")
    while True:
        group.all_reduce(x, group.ReduceOp.AVG)
        group.all_gather_into_tensor(gathered, x)
        x = torch.sin(3 * gathered)
        yield x.cpu().numpy()


def nccl_without_pause():
    """PyTorch's watchdog calls CUDA only if a collective has begun since its last look."""
    return nccl(size=256)


def jax_training():
    import jax
    import numpy

    weight, x = jax.random.normal(jax.random.key(0), (2, 2048, 2048))
    gradient = jax.grad(lambda weight: jax.numpy.sin(x @ weight / 16).sum())
    step = jax.jit(lambda weight: weight - 0.01 * gradient(weight))
    while True:
        weight = step(weight)
        yield numpy.asarray(weight)


def cupy_transforms():
    import cupy

    weight, x = cupy.random.RandomState(0).rand(2, 1024, 1024)
    while True:
        x = cupy.sin(cupy.fft.fft2(x @ weight).real)
        cupy.get_default_memory_pool().free_all_blocks()
        yield x.get()


def add_one(tensors, done):
    import torch

    for tensor in iter(tensors.get, None):
        tensor += 1
        torch.cuda.synchronize()
        del tensor
        done.put(True)


def shared_tensors():
    torch = deterministic_torch()
    processes = torch.multiprocessing.get_context("spawn")
    tensors, done = processes.Queue(), processes.Queue()
    processes.Process(target=add_one, args=(tensors, done), daemon=True).start()
    small, large = (torch.zeros(size, device="cuda") for size in (100, 5 << 20))
    for turn in itertools.count(1):
        for tensor in (small, large[7:]):
            tensors.put(tensor)
            done.get()
            assert (tensor == turn).all()
        yield large.cpu().numpy()


def child_of_family(inbox, outbox):
    import torch

    own = torch.zeros(1 << 20, device="cuda")
    outbox.put(own)
    tensors = [own, *inbox.get()]
    for turn, expected in iter(inbox.get, None):
        assert all((tensor == expected).all() for tensor in tensors[1:]), turn
        for tensor in tensors:
            tensor += 1
        torch.cuda.synchronize()
        outbox.put(True)


def family():
    """A parent and two children add to the parent's tensors in turn, and it reads theirs."""
    torch = deterministic_torch()
    processes = torch.multiprocessing.get_context("spawn")
    shared = [torch.zeros(size, device="cuda") for size in (100, 5 << 20)]
    children = [(processes.Queue(), processes.Queue()) for _ in range(2)]
    for queues in children:
        processes.Process(target=child_of_family, args=queues, daemon=True).start()
        queues[0].put(shared)
    theirs = [outbox.get() for _, outbox in children]
    for turn in itertools.count():
        for index, (inbox, outbox) in enumerate(children):
            inbox.put((turn, 3 * turn + index))
            outbox.get(timeout=60)
        assert all((tensor == turn + 1).all() for tensor in theirs)
        for tensor in shared:
            tensor += 1
            assert (tensor == 3 * turn + 3).all()
        yield torch.cat([shared[0], theirs[0][:9], theirs[1][-9:]]).cpu().numpy()


if __name__ == "__main__":
    for state in globals()[sys.argv[1]]():
        print(hashlib.sha256(state.tobytes()).hexdigest(), flush=True)

"""Frameworks go idle and wake, and their arrays can be discarded."""

import sys
import threading
import time

import pytest

import gpuckpt as package
from tests.gpu.test_server import PROMPTS, ask
from tests.support import await_state, status
from tools.devkit.product import gpu_used_mib

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]


@pytest.mark.alone
def test_the_server_goes_idle_holds_nothing_and_answers_with_no_command(spawn):
    idle = gpu_used_mib()
    server = spawn(sys.executable, "-m", "tools.devkit.llama", "0", GPUCKPT_IDLE="2s")
    port = int(server.stdout.readline())
    expected = {token: ask(port, token) for token in PROMPTS}
    for token in PROMPTS[:3]:
        await_state(server, "suspended")
        assert gpu_used_mib() <= idle
        start = time.perf_counter()
        assert ask(port, token) == expected[token]
        print(f"answered after {time.perf_counter() - start:.2f} s")
    assert status(server)["cycles"] >= 3


def in_torch(cu):
    import torch

    x, event = torch.randn(2048, 2048, device="cuda"), torch.cuda.Event()
    cu.work = lambda: (x @ x).sum().item()
    cu.poll = lambda: (
        event.query(),
        torch.cuda.current_stream().query(),
        torch.cuda.mem_get_info(),
    )
    event.record()


def in_jax(cu):
    import jax

    x = jax.random.normal(jax.random.key(1), (2048, 2048))
    cu.work, cu.poll = lambda: float((x @ x).sum()), lambda: jax.devices()[0].memory_stats()


def in_cupy(cu):
    import cupy

    x = cupy.random.rand(2048, 2048)
    cu.work, cu.poll = lambda: float((x @ x).sum()), lambda: cupy.cuda.Stream.null.done


def on_a_new_thread(cu):
    results = []
    (thread := threading.Thread(target=lambda: results.append(cu.work()))).start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("framework", [in_torch, in_jax, in_cupy])
def test_a_framework_polls_without_waking_and_wakes_from_any_thread(start, framework):
    app = start(cuda=False, GPUCKPT_IDLE="1s", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    app(framework)
    expected = app(lambda cu: (cu.work(), cu.poll())[0])
    for work in (lambda cu: cu.work(), on_a_new_thread):
        await_state(app, "suspended")
        cycles = status(app)["cycles"]
        app(lambda cu: cu.poll() and None)
        assert status(app)["cycles"] == cycles
        app.send(work)
        assert app.is_done(40) and app.result() == expected


def test_tensors_of_each_kind_are_discarded_exactly_and_their_memory_is_safe_afterwards(start):
    def discard(cu):
        import cupy
        import torch

        wholes = [
            torch.ones(4, 1 << 20, device="cuda").to(dtype)
            for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn)
        ]
        weight, array = torch.nn.Parameter(torch.ones(9, 9, device="cuda")), cupy.ones(1 << 20)
        parts = [*(whole[1:3].T for whole in wholes), weight, array]
        dead, moved = torch.ones(1 << 22, device="cuda"), torch.ones(1 << 22, device="cuda")
        for part in (*parts, dead, moved):
            package.discardable(part)
        address, moved.data = dead.data_ptr(), torch.ones(1, device="cuda")
        del dead
        heirs = [torch.ones(1 << 22, device="cuda") for _ in range(2)]
        with package.suspended(discard=True):
            pass
        return (
            [whole.float().mean(1).tolist() for whole in wholes],
            (weight.sum().item(), float(array.sum())),
            heirs[0].data_ptr() == address and all(heir.all() for heir in heirs),
        )

    assert start(cuda=False)(discard) == ([[1, 0, 0, 1]] * 3, (0, 0), True)

"""PyTorch under the daemon, whose context the CUDA runtime makes, and whose allocator retries."""

import subprocess
import sys

import pytest

from tests.support import intact
from tools.devkit import product
from tools.devkit.cuda import GiB, MiB
from tools.devkit.services import workloads

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.timeout(300)]
PROGRAM = """
import torch
free, _ = torch.cuda.mem_get_info()
print(free >> 30, torch.ones(3 << 30, dtype=torch.uint8, device="cuda")[::1 << 20].sum().item())
"""


def take_nearly_all(cu):
    """It stops short of the headroom, for which it would ask the daemon."""
    return cu.filled(*[64 * MiB] * ((cu.free_bytes() - 320 * MiB) // (64 * MiB)))


def test_pytorch_starts_on_a_gpu_that_has_no_room_for_its_context(fill_gpu, daemon, sharer):
    fill_gpu(leave=8 * GiB)
    buffers = (holder := sharer("holder"))(take_nearly_all)
    words = [product.COMMAND, "run", "--", sys.executable, "-c", PROGRAM]
    said = subprocess.check_output(words, env=product.environment(False, GPUCKPT_SHARE=1))
    free, total = map(int, said.split())
    assert free >= 6 and total == 3072
    assert workloads()["holder"]["tier"] != "running" and intact(holder, buffers)

"""One of two NCCL ranks. It prints a digest of each step's result.

Usage: python3 -m tests.gpu.nccl_rank RANK STORE_FILE
"""

import hashlib
import sys

import torch
from torch import distributed

rank = int(sys.argv[1])
distributed.init_process_group("nccl", f"file://{sys.argv[2]}", rank=rank, world_size=2)
x = torch.randn(1 << 16, device="cuda", generator=torch.Generator("cuda").manual_seed(rank))
while True:
    distributed.all_reduce(x)
    print(hashlib.sha256(x.cpu().numpy()).hexdigest(), flush=True)
    x = torch.sin((3 + rank) * x)

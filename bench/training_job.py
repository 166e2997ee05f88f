"""Trains a stack of linear layers with Adam, and prints a digest. It knows nothing of gpuckpt.

Usage: python3 -m bench.training_job BYTES STEPS SEED [LOG]

LOG gets each step's loss and time.
"""

import hashlib
import os
import sys
import time
from typing import TextIO

import torch

WIDTH, BATCH = 8192, 256
# A weight, its gradient and Adam's two moments, in fp32.
LAYER_BYTES = 4 * 4 * WIDTH * WIDTH


def train(size: int, steps: int, seed: int, log: TextIO) -> str:
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True)
    layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(size // LAYER_BYTES)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    optimizer, digest = torch.optim.Adam(parameters, lr=1e-5, fused=True), hashlib.sha256()
    for _ in range(steps):
        x = torch.randn(BATCH, WIDTH, device="cuda")
        for layer in layers:
            x = x + torch.tanh(layer(x)) / len(layers)
        optimizer.zero_grad(set_to_none=False)
        (loss := x.square().mean()).backward()
        optimizer.step()
        digest.update(repr(loss.item()).encode())
        print(repr(loss.item()), time.time(), file=log)
    for parameter in parameters:
        digest.update(repr(parameter.detach().view(torch.int32).sum().item()).encode())
    return digest.hexdigest()


if __name__ == "__main__":
    size, steps, seed, path = [*sys.argv[1:], os.devnull][:4]
    with open(path, "w", buffering=1) as log:
        print(train(int(size), int(steps), int(seed), log))

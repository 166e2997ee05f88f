"""Runs once in a Python process that was started from a snapshot. See replica.rs."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any


def apply(text: bytes) -> None:
    replica = json.loads(text)
    os.environ.update(replica["env"])
    if replica["reseed"] is None:
        return

    def seed_after(state: object) -> int:
        # Generators that were in step, as those of tensor-parallel ranks are, stay so.
        mixed = hashlib.sha256(f"{replica['reseed']}{state}".encode())
        return int.from_bytes(mixed.digest()[:8], "little") >> 1

    def reseed(module: str, work: Callable[[Any], object]) -> None:
        try:
            if module in sys.modules:
                work(sys.modules[module])
        except Exception as error:
            print(f"gpuckpt: {module} was not reseeded: {error}", file=sys.stderr)

    def reseed_numpy(random: Any) -> None:
        _, words, *rest = random.get_state()
        random.seed(divmod(seed_after((words.tolist(), rest)), 1 << 32))

    def reseed_torch(torch: Any) -> None:
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(seed_after(generator.get_state().tolist()))

    reseed("random", lambda random: random.seed(seed_after(random.getstate())))
    reseed("numpy.random", reseed_numpy)
    reseed("torch", reseed_torch)

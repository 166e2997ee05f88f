"""A stand-in for a training job. Each step changes a tenth of its device memory, and logs a loss.

Usage: python3 -m tools.devkit.job LOG STEPS DEVICE_MIB HOST_MIB

LOG is opened with "w", and gets the same lines in every run. While the file LOG.hold has a number,
the job waits after that step.
"""

import contextlib
import random
import sys
import time
import zlib
from pathlib import Path

from tools.devkit.cuda import Cuda, MiB


def command(log: Path, steps: int, device_mib: int = 20, host_mib: int = 0) -> list[str]:
    return [sys.executable, "-m", __name__, *map(str, (log, steps, device_mib, host_mib))]


def is_held(log: str, step: int) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return step >= int(Path(f"{log}.hold").read_text())
    return False


def train(log: str, steps: int, device_mib: int, host_mib: int) -> None:
    cu, rng = Cuda(), random.Random(1)
    cu.start()
    *frozen, trained = cu.filled(*[device_mib * MiB // 10] * 10)
    noise = rng.randbytes(MiB)
    data = [n.to_bytes(8, "little") + noise for n in range(host_mib)]
    with open(log, "w", buffering=1) as losses:
        for step in range(1, steps + 1):
            cu.launch("stir", trained.address, trained.size // 8, 1)
            print(step, cu.digest([trained])[0][:16], rng.random(), file=losses)
            time.sleep(0.01)
            while is_held(log, step):
                time.sleep(0.01)
        print("end", cu.wrong_words(frozen), sum(map(zlib.crc32, data)), file=losses)
    print("finished")


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))

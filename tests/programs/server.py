"""A front process and a GPU worker. At each SIGHUP the front prints the worker's next answer."""

import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Client, Listener

import gpuckpt
from tests.floats import weights
from tests.support import Array
from tools.devkit.cuda import Buffer, Cuda, MiB


def work(requests, answers):
    cu = Cuda()
    if device := os.environ.get("ONCE_USED"):
        cu.start(int(device))
        cu.cuDevicePrimaryCtxRelease_v2(int(device))
    cu.start()
    buffers = cu.filled(int(sys.argv[1]) * MiB, MiB)
    buffers.append(Buffer(cu.holding(weights("bf16", 2 * MiB) + bytes(2 * MiB)), 4 * MiB, 0))
    if "DISCARDABLE" in os.environ:
        cu.marked = Array(buffers[0].address, (buffers[0].size,))
        gpuckpt.discardable(cu.marked)
    answers.send("ready")
    while requests.acquire():
        cu.launch("stir", buffers[0].address, MiB // 8, 1)
        answers.send("".join(digest[:8] for digest in cu.digest(buffers)))


def main():
    context = multiprocessing.get_context("spawn")
    requests, (answers, theirs) = context.Semaphore(0), context.Pipe(duplex=False)
    if "OVER_TCP" in os.environ:
        with Listener(("127.0.0.1", 0)) as listener:
            theirs, answers = Client(listener.address), listener.accept()
    context.Process(target=work, args=(requests, theirs), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals := {signal.SIGHUP, signal.SIGTERM})
    while True:
        os.write(1, f"{answers.recv()}\n".encode())
        if signal.sigwait(signals) == signal.SIGTERM:
            sys.exit(42)
        requests.release()


if __name__ == "__main__":
    main()

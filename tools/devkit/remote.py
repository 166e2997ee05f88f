"""A Python process that runs the functions it is sent, with a `Cuda` as their first argument."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from tools.devkit import product
from tools.devkit.cuda import Cuda

T = TypeVar("T")


class Remote:
    """The controlling end. `remote(function, *arguments)` returns the function's result."""

    def __init__(self, preload: bool, launcher: Sequence[str] = (), **variables: object) -> None:
        self._pipe, theirs = Pipe()
        self._errors = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", __name__, str(theirs.fileno())],
                env=product.environment(preload, **variables),
                pass_fds=[theirs.fileno()],
                stderr=self._errors,
            )
        self.pid = self.process.pid

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        self.send(function, *arguments)
        result: T = self.result()
        return result

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a function without waiting for it."""
        self._pipe.send_bytes(cloudpickle.dumps((function, arguments)))

    def is_done(self, wait: float = 0) -> bool:
        return self._pipe.poll(wait)

    def result(self) -> Any:
        try:
            failure, value = self._pipe.recv()
        except EOFError:
            failure, value = f"it ended with {self.process.wait()}", None
        if failure:
            raise RuntimeError(f"in process {self.pid}: {failure}\n{self.stderr()}")
        return value

    def stderr(self) -> str:
        # A seek on the open file would move the place where the program writes.
        return Path(self._errors.name).read_text()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._pipe.close()
        self._errors.close()


def serve(pipe: Connection) -> None:
    cu = Cuda()
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, arguments = pickle.loads(message)
            pipe.send((None, function(cu, *arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

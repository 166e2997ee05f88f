"""A keeper in the runtime folder that the environment names."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from tools.devkit import product


class Keeper:
    """It answers once it is made, and ends with its `with` block."""

    def __init__(self, *flags: str, **variables: object) -> None:
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self._command = [str(product.COMMAND), "keeper", *flags]
        self._environment = product.environment(False, **variables)
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._environment, stderr=self._log)
        while product.run("keeper", "status").returncode:
            if self.process.poll() is not None:
                raise RuntimeError(f"the keeper has ended: {self.log()}")
            time.sleep(0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def status(self) -> Any:
        return product.gpuckpt("keeper", "status")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()

"""The gpuckpt command, which reaches other processes."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from gpuckpt._replies import Error, read


def find() -> str:
    """The one that was installed with this package, even if that is not on the PATH."""
    prefixes = list(Path(__file__).parents)[1:5]
    folders = [*(str(prefix / "bin") for prefix in prefixes), *os.get_exec_path()]
    found = shutil.which("gpuckpt", path=os.pathsep.join(folders))
    if found is None:
        raise Error("the gpuckpt command was not found; put it on the PATH")
    return found


def call(name: str, pid: int, **flags: object) -> dict[str, Any]:
    """A flag that is None or False is left out."""
    words = [find(), name, "--json"]
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    done = subprocess.run([*words, "--", str(pid)], stdin=subprocess.DEVNULL, capture_output=True)
    if not done.stdout:
        said = done.stderr.decode(errors="replace").partition("\n")[0]
        raise Error(said or f"the gpuckpt command ended with {done.returncode}")
    return read(done.stdout)

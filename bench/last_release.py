"""The last release's command and library, which `make last-release` builds for comparisons."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from tools.devkit import product

# It must be an optimised build, with `gpuckpt` and `libgpuckpt.so` side by side.
FOLDER = Path(os.environ.get("LAST_RELEASE", product.ROOT / "target/released/release"))


def library() -> Path:
    if not (path := FOLDER / "libgpuckpt.so").exists():
        raise RuntimeError(f"{path} is missing; run `make last-release`, or set LAST_RELEASE")
    return path


def gpuckpt(*words: object) -> Any:
    command = library().with_name("gpuckpt")
    return json.loads(subprocess.check_output([command, *map(str, words), "--json"]))

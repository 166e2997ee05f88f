"""The last release's command and library, which `make last-release` builds for comparisons."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from tools.devkit import product

# It must be an optimised build, with `gpuckpt` and `libgpuckpt.so` side by side.
FOLDER = Path(os.environ.get("LAST_RELEASE", product.ROOT / "target/released/release"))
SHIM = FOLDER / "libgpuckpt.so"


def gpuckpt(*words: object) -> Any:
    if not SHIM.exists():
        raise RuntimeError(f"{SHIM} is missing; run `make last-release`, or set LAST_RELEASE")
    return json.loads(subprocess.check_output([FOLDER / "gpuckpt", *map(str, words), "--json"]))

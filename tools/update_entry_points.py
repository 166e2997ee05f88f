"""Add the functions of a CUDA driver, or of a toolkit's stub, to the shim's exports.

Usage: python3 tools/update_entry_points.py PATH/TO/libcuda.so...
"""

import re
import subprocess
import sys
from pathlib import Path

LIST = Path(__file__).resolve().parents[1] / "src/shim/entry_points.txt"


def main(libraries: list[str]) -> None:
    names = set(LIST.read_text().split())
    for library in libraries:
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--", library], text=True)
        names.update(re.findall(r" T (cu[A-Z]\w*)", symbols))
    LIST.write_text("".join(f"{name}\n" for name in sorted(names)))


if __name__ == "__main__":
    main(sys.argv[1:])

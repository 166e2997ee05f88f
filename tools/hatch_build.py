"""Puts what `make install` installs into the wheel, so that pip lays it out alike."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if missing := [tool for tool in ("cargo", "cc", "make") if not shutil.which(tool)]:
            raise SystemExit(f"building gpuckpt needs Rust 1.91, cc and make; install {missing[0]}")
        self.folder = tempfile.TemporaryDirectory()
        prefix, glibc = Path(self.folder.name), os.environ.get("FOR_GLIBC", "")
        variables = [f"PREFIX={prefix}", "DESTDIR=", f"FOR_GLIBC={glibc}"]
        subprocess.run(["make", "install", *variables], cwd=self.root, check=True)
        platform = f"manylinux_{glibc.replace('.', '_')}" if glibc else "linux"
        build_data["tag"], build_data["pure_python"] = f"py3-none-{platform}_x86_64", False
        build_data["shared_scripts"][str(prefix / "bin/gpuckpt")] = "gpuckpt"
        for name in ("include", "libexec", "share"):
            build_data["shared_data"][str(prefix / name)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()

"""Makes container images from this machine's own files, since a test reaches no registry."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.containers import PYTHON
from tests.servers import CRIU
from tools.devkit import product

# The driver comes with the image here, and the cards' folder with gpuckpt's runtime folder.
DRIVER = [
    "PATH=/usr/local/bin:/usr/bin:/bin:/driver",
    "LD_LIBRARY_PATH=/driver",
    "SIMCUDA_CARDS=/run/gpuckpt/cards",
]


def copy(source, root, place=None):
    """Also copies the shared libraries that it needs, into the loader's own folders."""
    source = Path(source)
    (target := root / str(place or source).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    listed = subprocess.run(["ldd", source], capture_output=True, text=True).stdout
    for library in map(Path, re.findall(r"\s(/\S+) \(0x", listed)):
        folder = root / ("lib64" if "ld-linux" in library.name else "lib/x86_64-linux-gnu")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / library.name).exists():
            shutil.copy(library, folder)


def add_busybox(root):
    copy(shutil.which("busybox"), root, "/bin/busybox")
    for name in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {
        "busybox"
    }:
        (root / "bin" / name).symlink_to("busybox")


def add_system(root):
    """What any distribution's image has, and the simulated driver."""
    add_busybox(root)
    for name in ("libcuda.so.1", "nvidia-smi"):
        copy(product.SIMULATED_DRIVER / name, root, f"/driver/{name}")
    (root / "driver/libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    copy(shutil.which("flock"), root, "/usr/bin/flock")
    for name in ("libdl.so.2", "libm.so.6", "libpthread.so.0"):
        copy(f"/lib/x86_64-linux-gnu/{name}", root)
    for name in ("tmp", "var/tmp", "run/gpuckpt/cards"):
        (root / name).mkdir(parents=True)
        (root / name).chmod(0o1777)


def gpuckpt(root):
    """As the Containerfile's last stage."""
    add_system(root)
    words = ["tools/install.sh", product.BINARIES]
    variables = product.environment(False, PREFIX="/usr/local", DESTDIR=root)
    subprocess.run(words, cwd=product.ROOT, env=variables, check=True)
    copy(product.COMMAND, root, "/usr/local/bin/gpuckpt")
    copy(CRIU, root, "/usr/local/bin/criu")


def workload(root):
    """It knows nothing of gpuckpt."""
    add_system(root)
    copy(PYTHON, root)
    script = "import sysconfig; print(sysconfig.get_path('stdlib'))"
    library = subprocess.check_output([PYTHON, "-c", script], text=True).strip()
    shutil.copytree(library, root / library[1:], ignore=shutil.ignore_patterns("test", "config-*"))
    for module in Path(library).glob("lib-dynload/*.so"):
        copy(module, root)
    shutil.copytree(product.ROOT / "tools/devkit", root / "app/tools/devkit")


def write_archive(fill, name, command, folder, archive):
    """One image, as `docker save` writes it."""
    (root := folder / name).mkdir()
    fill(root)
    layer = subprocess.check_output(["tar", "-C", root, "-c", "."])
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": [*DRIVER, "PYTHONPATH=/app", "STAND_IN_HOST=0.0.0.0"], "Cmd": command},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [
        {"Config": "config.json", "RepoTags": [f"localhost/{name}:0.1.0"], "Layers": ["layer.tar"]}
    ]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    with tarfile.open(archive, "w") as out:
        for file, data in files.items():
            (entry := tarfile.TarInfo(file)).size = len(data)
            out.addfile(entry, io.BytesIO(data))


def write_all(folder, to):
    to.mkdir()
    for fill, name in ((add_busybox, "pause"), (gpuckpt, "gpuckpt"), (workload, "workload")):
        write_archive(fill, name, ["/bin/sleep", "1000000"], folder, to / f"{name}.tar")

"""Suspending to a file."""

import ctypes
import json
import mmap
import os
import resource
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import pytest

from tests.floats import weights
from tests.support import cycle, eventually, fill, intact, sim, status
from tools.devkit import product
from tools.devkit.cuda import Cuda, MiB
from tools.devkit.product import gpuckpt, host_bytes

FIXTURE = Path(__file__).parents[1] / "fixtures/version-1.gpuckpt"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "my images"


@pytest.fixture
def mounted(store):
    """Puts a file system of some kind on the store."""

    def mount(*words):
        store.mkdir()
        if subprocess.run(["mount", *words, "none", store], capture_output=True).returncode:
            pytest.skip("mounting needs root")

    yield mount
    subprocess.run(["umount", "--lazy", store], capture_output=True)


def suspend_to(app, folder, *flags):
    (file,) = gpuckpt("suspend", app.pid, "--to", folder, *flags)["image_files"]
    return Path(file)


def flip(file, offset):
    with file.open("r+b") as image:
        image.seek(offset)
        byte = image.read(1)[0]
        image.seek(offset)
        image.write(bytes([byte ^ 16]))


def is_cached(file, offset):
    """Asks without reading: even a read that does not wait can bring the page in."""
    options, state = {"offset": offset, "access": mmap.ACCESS_COPY}, ctypes.c_ubyte()
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 1, **options) as page:
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(1), ctypes.byref(state)) == 0
    return bool(state.value & 1)


def test_the_memory_goes_to_a_private_file_and_not_to_the_host(start, store, on_gpu):
    app = start(GPUCKPT_STREAMS=2, GPUCKPT_VERIFY=1)
    buffers, held = app(Cuda.filled, 256 * MiB), weights("bf16", 2 * MiB) + bytes(2 * MiB)
    address = app(Cuda.holding, held)
    before = host_bytes(app.pid)
    file = suspend_to(app, store, "--keep-context")
    assert host_bytes(app.pid, "VmHWM") < before + 64 * MiB and status(app)["image_bytes"] == 0
    assert (list(store.iterdir()), file.stat().st_mode, store.stat().st_mode) == (
        [file],
        0o100600,
        0o40700,
    )
    (seen,) = gpuckpt("image", "verify", store)
    assert [seen[name] for name in ("pid", "bytes", "filled_bytes", "coded_bytes")] == [
        app.pid,
        260 * MiB,
        2 * MiB,
        2 * MiB,
    ]
    assert 257 * MiB < seen["file_bytes"] == file.stat().st_size < 257.5 * MiB
    assert str(file) in product.run("status", app.pid).stdout
    assert gpuckpt("resume", app.pid)["image_files"] == []
    assert intact(app, buffers) and app(Cuda.read, address, len(held)) == held


def test_the_disk_is_used_directly_unless_the_pages_are_cached(app, store):
    def read_from_disk():
        return int(Path(f"/proc/{app.pid}/io").read_text().split("read_bytes:")[1].split()[0])

    buffers, file = app(Cuda.filled, 64 * MiB), suspend_to(app, store, "--keep-context")
    if subprocess.check_output(["stat", "-fc%T", store]).strip() not in (b"ext2/ext3", b"xfs"):
        pytest.skip("this file system may have no direct I/O")
    gpuckpt("resume", app.pid)
    assert not is_cached(file, 32 * MiB) and read_from_disk() > 48 * MiB
    assert suspend_to(app, store, "--keep-context") == file
    before = file.read_bytes() and read_from_disk()
    assert is_cached(file, 32 * MiB)
    gpuckpt("resume", app.pid)
    assert read_from_disk() < before + 16 * MiB and intact(app, buffers)


def test_a_file_system_without_direct_io_is_used_through_the_cache(app, store, mounted):
    mounted("-t", "ramfs")
    buffers = fill(app)
    suspend_to(app, store)
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_the_setting_serves_every_suspend_and_two_processes_share_a_folder(start, store):
    apps = [start(GPUCKPT_STORE=f"'{store}/'\r") for _ in range(2)]
    buffers = [app(Cuda.filled, size) for app, size in zip(apps, (2 * MiB, 4 * MiB), strict=True)]
    for command in ("suspend", "resume") * 2:
        gpuckpt(command, *(app.pid for app in apps))
    assert sorted(seen["bytes"] for seen in gpuckpt("image", "info", store)) == [2 * MiB, 4 * MiB]
    assert all(map(intact, apps, buffers))


def test_the_image_of_a_suspended_process_moves_to_a_file_and_on_to_another(start, store, tmp_path):
    app = start(GPUCKPT_KEEP_IMAGE=1)
    buffers = fill(app)
    address = app(Cuda.holding, weights("fp32", 4 * MiB))
    cycle(app)
    app(Cuda.write, address, held := bytes(2 * MiB) + weights("bf16", 2 * MiB))
    gpuckpt("suspend", app.pid)
    first = suspend_to(app, store)
    assert status(app)["image_bytes"] == 0
    second = suspend_to(app, tmp_path / "other")
    first.unlink()
    second.parent.rename(tmp_path / "moved")
    assert "No such file" in product.run("resume", app.pid).stderr
    gpuckpt("resume", app.pid, "--from", tmp_path / "moved")
    cycle(app)
    assert intact(app, buffers) and app(Cuda.read, address, len(held)) == held


@pytest.mark.parametrize("limit", ["the disk", "a file"])
def test_a_full_disk_leaves_the_process_running_and_the_earlier_image_whole(
    app, store, mounted, limit
):
    if limit == "the disk":
        mounted("-t", "tmpfs", "-o", "size=40m")
    buffers, file = fill(app), suspend_to(app, store)
    gpuckpt("resume", app.pid)
    if limit == "a file":
        resource.prlimit(app.pid, resource.RLIMIT_FSIZE, (MiB, MiB))
    earlier, failed = (
        gpuckpt("image", "verify", file),
        product.run("suspend", app.pid, "--to", store),
    )
    assert (
        failed.returncode == 1
        and "a folder with room" in failed.stderr
        and "runs on" in failed.stderr
    )
    assert list(store.iterdir()) == [file] and gpuckpt("image", "verify", file) == earlier
    assert intact(app, buffers)


@pytest.mark.sim
@pytest.mark.parametrize("call", ["pwrite64", "fsync", "rename"])
def test_a_kill_or_an_error_at_any_point_of_a_write_leaves_a_whole_image(start, build, store, call):
    """Every call of the kind is struck in turn, first with an error and then with a kill."""
    preload = f"{product.SHIM}:{build('disk_faults', shared=True)}"
    for nth in range(1, 100):
        app = start(LD_PRELOAD=preload, GPUCKPT_STORE=store / str(nth), GPUCKPT_STREAMS=1)
        buffers = app(Cuda.filled, 10 * MiB)
        cycle(app)
        (earlier,) = gpuckpt("image", "verify", store / str(nth))

        def strike(kills, app=app, nth=nth):
            app(lambda cu: ctypes.CDLL(None).strike(call.encode(), nth, kills))
            return product.run("suspend", app.pid)

        if (failed := strike(kills=0)).returncode == 0:
            break
        assert app(sim, "Calls", "cuMemUnmap") == 1, "nothing was released before the sync"
        assert "No space left" in failed.stderr and intact(app, buffers)
        assert strike(kills=1).returncode == 3
        (left,) = gpuckpt("image", "verify", store / str(nth))
        assert (left == earlier) == ((call, nth) != ("fsync", 2))
    assert nth - 1 == {"pwrite64": 5, "fsync": 2, "rename": 1}[call]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file, _: os.truncate(file, file.stat().st_size - 1), "cut short"),
        (lambda file, _: os.truncate(file, 100), "cut short"),
        (lambda file, _: flip(file, 3), "not a gpuckpt image"),
        (lambda file, _: flip(file, 17), "its header is damaged"),
        (lambda file, _: flip(file, 5 * MiB), "its bytes for address"),
        (lambda file, _: flip(file, file.stat().st_size - 11), "its index is damaged"),
        (lambda file, other: shutil.copy(other, file), "belongs to another process"),
        (lambda file, _: file.unlink(), "No such file"),
        (lambda file, _: file.unlink() or os.mkfifo(file), "not a gpuckpt image"),
    ],
)
def test_a_resume_refuses_a_wrong_file_and_succeeds_with_the_right_one(start, store, damage, cause):
    app, other = start(), start()
    buffers, _ = fill(app), fill(other)
    right = (file := suspend_to(app, store)).read_bytes()
    damage(file, suspend_to(other, store))
    failed = product.run("resume", app.pid)
    assert failed.returncode == 1 and cause in failed.stderr and "can be resumed" in failed.stderr
    assert (status(app)["state"], status(app)["context_kept"]) == ("suspended", False)
    assert (cause in product.run("image", "verify", file).stderr) == ("another" not in cause)
    file.unlink(missing_ok=True)
    file.write_bytes(right)
    gpuckpt("resume", app.pid)
    assert intact(app, buffers)


def test_a_version_1_image_opens_without_a_gpu():
    done = product.run("image", "verify", FIXTURE, "--json", env={})
    (seen,) = json.loads(done.stdout)
    names = ("version", "bytes", "filled_bytes", "coded_bytes", "file_bytes", "verified")
    assert [seen[name] for name in names] == [
        1,
        2 * MiB,
        2 * MiB - (128 << 10),
        64 << 10,
        119808,
        True,
    ]


@pytest.mark.parametrize(
    ("version", "tile_size", "tiles", "data", "cause"),
    [
        (1, 2 * MiB, 1 << 60, 0, "header is damaged"),
        (1, 2 * MiB, 1, (1 << 64) - 4096, "header is damaged"),
        (1, 1 << 31, 1, 0, "header is damaged"),
        (1, 2 * MiB, 1 << 24, 1 << 45, "cut short"),
        (1, 2 * MiB, 1 << 24, 0, "index is damaged"),
        (2, 0, 0, 0, "use a newer gpuckpt"),
    ],
)
def test_absurd_sizes_are_refused_under_a_memory_cap(
    tmp_path, version, tile_size, tiles, data, cause
):
    header = struct.pack("<8sIIQQ", b"GPUCKPT", version, tile_size, tiles, data).ljust(4092, b"\0")
    (file := tmp_path / "image").write_bytes(header + struct.pack("<I", zlib.crc32(header)))
    os.truncate(file, 4096 + (32 << 24))

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (64 * MiB, 64 * MiB))

    refused = product.run("image", "verify", file, preexec_fn=cap, timeout=10)
    assert refused.returncode == 1 and cause in refused.stderr


def test_paths_are_read_as_people_type_them(app, tmp_path):
    fill(app)
    for typed, meant in [("a/./b/", "a/b"), ("~/c", "c"), ("d\r", "d")]:
        variables = {**os.environ, "HOME": str(tmp_path)}
        product.run("suspend", app.pid, f"--to={typed}", cwd=tmp_path, env=variables, check=True)
        eventually(lambda meant=meant: list((tmp_path / meant).iterdir()))
    assert product.run("suspend", app.pid, "--to", "s3://a/b").returncode == 2

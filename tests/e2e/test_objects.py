"""Snapshots go to a real S3 server on loopback, and come back."""

import itertools
import os
import shutil
import threading

import pytest

from tests.support import NOBODY, complaint
from tools.devkit import product
from tools.devkit.cuda import MiB
from tools.devkit.product import gpuckpt

pytestmark = pytest.mark.sim


@pytest.fixture
def snapshot(servers, tmp_path):
    """A snapshot with a file of several parts, and the answer that it is to give."""
    server = servers.start(40)
    gpuckpt("snapshot", server.pid, "--to", tmp_path / "snapshot", "--leave-running")
    return tmp_path / "snapshot", server.ask()


def test_a_snapshot_is_restored_from_s3_through_failing_requests(
    gateway, servers, snapshot, tmp_path
):
    def fail_some(request, ask):
        seen.append((request.command, "partNumber" in request.path))
        return (503, {}, b"") if next(turns) % 7 == 0 else ask()

    (folder, answer), seen, turns = snapshot, [], itertools.count()
    gateway.meddle = fail_some
    assert gpuckpt("push", folder, "s3://models/team a/llama/")["bytes"] > 40 * MiB
    assert seen.count(("PUT", True)) >= 3
    shutil.rmtree(folder)
    assert (
        servers.restore("s3://models/team a/llama", "--cache", tmp_path / "cache").ask() == answer
    )
    seen.clear()
    assert (
        servers.restore("s3://models/team a/llama", "--cache", tmp_path / "cache").ask() == answer
    )
    assert len(seen) <= 2, "the second restore reads only the listing"


def test_a_push_that_fails_leaves_the_earlier_snapshot(gateway, servers, snapshot, tmp_path):
    folder, answer = snapshot
    gpuckpt("push", folder, "s3://models/twice")
    gpuckpt("snapshot", servers.start(20).pid, "--to", tmp_path / "second")
    gateway.meddle = lambda request, ask: (
        (403, {}, b"no") if "partNumber=2" in request.path else ask()
    )
    failed = product.run("push", tmp_path / "second", "s3://models/twice")
    assert failed.returncode == 1 and "cannot push to s3://models/twice" in failed.stderr
    assert servers.restore("s3://models/twice", "--cache", tmp_path / "cache").ask() == answer


def test_damage_a_wrong_key_and_a_wrong_place_are_named(gateway, snapshot, tmp_path, monkeypatch):
    def refusal(url):
        return complaint("restore", url, "--cache", tmp_path / "cache", "--log", tmp_path / "log")

    def flip_a_bit(request, ask):
        code, headers, body = ask()
        return code, headers, bytes([body[0] ^ ("/criu/pages-" in request.path)]) + body[1:]

    gpuckpt("push", snapshot[0], "s3://models/damaged")
    gateway.meddle = flip_a_bit
    assert "is damaged; push the snapshot again" in refusal("s3://models/damaged")
    assert list((tmp_path / "cache").iterdir()) == []
    gateway.meddle = lambda request, ask: (403, {}, b"") if "/criu/" in request.path else ask()
    with monkeypatch.context() as without_criu:
        without_criu.setenv("GPUCKPT_CRIU", "/none")
        assert "install CRIU 4" in refusal("s3://models/damaged"), "before the bulk is fetched"
    assert "no snapshot is there" in refusal("s3://models/other")
    assert "not a finished snapshot" in product.run("push", tmp_path, "s3://models/other").stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "SignatureDoesNotMatch" in refusal("s3://models/damaged")


@pytest.mark.parametrize("way", ["PUT", "GET"])
def test_a_part_that_stalls_is_sent_again(gateway, servers, snapshot, tmp_path, way):
    def stall_once(request, ask):
        if request.command == way and "/gpu/" in request.path and next(turns) == 0:
            over.wait()
            return 500, {}, b""
        return ask()

    (folder, answer), turns, over = snapshot, itertools.count(), threading.Event()
    gateway.meddle = stall_once
    try:
        gpuckpt("push", folder, f"s3://models/stalled {way}")
        copy = servers.restore(f"s3://models/stalled {way}", "--cache", tmp_path / "cache")
    finally:
        over.set()
    assert copy.ask() == answer


def test_a_cache_that_another_user_can_change_is_never_used(gateway, servers, snapshot, tmp_path):
    url, cache = "s3://models/cached", tmp_path / "above/cache"
    gpuckpt("push", snapshot[0], url)
    servers.restore(url, "--cache", cache)
    for path in (cache.parent, cache, *cache.iterdir(), *cache.glob("*/criu/pages-1.img")):
        os.chown(path, NOBODY, -1)
        assert f'user nobody ({NOBODY}) can change "{path}"' in complaint(
            "restore", url, "--cache", cache
        )
        os.chown(path, 0, -1)


def test_a_damaged_snapshot_is_not_pushed(gateway, snapshot):
    os.truncate(snapshot[0] / "criu/pages-1.img", 1)
    assert "cut short" in complaint("push", snapshot[0], "s3://models/never")

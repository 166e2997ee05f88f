"""A repository, in a folder and in a real S3 server: what it stores, and what harms it not."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.servers import CRIU, await_end
from tests.support import NOBODY, complaint, eventually, flip_a_bit
from tools.devkit import product
from tools.devkit.cuda import MiB
from tools.devkit.product import descendants, gpuckpt

pytestmark = pytest.mark.sim
NAME = "Org/model 1; $(x)"


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "a repo"


@pytest.fixture
def bucket(gateway, request):
    return f"s3://models/{request.node.originalname[5:40]}-{os.urandom(4).hex()}"


@pytest.fixture
def cache(tmp_path):
    yield tmp_path / "cache"
    for left in tmp_path.glob("cache/staging/*/snapshot"):
        subprocess.run(["umount", "--lazy", left])


@pytest.fixture
def save(cache):
    def save(server, place, *flags, name=NAME):
        flags = ["--repo", place, "--name", name, "--cache", cache, *flags]
        return gpuckpt("snapshot", server.pid, *flags)

    return save


@pytest.fixture
def restore(servers, cache):
    def restore(place, *flags):
        return servers.restore(f"--repo={place}", "--name", NAME, "--cache", cache, *flags)

    return restore


def records(repo):
    return [json.loads(path.read_text()) for path in sorted(repo.glob("snapshots/*"))]


def chunks_of(record, start):
    files = (chunks for path, chunks in record["files"].items() if path.startswith(start))
    return {digest: size for chunks in files for digest, size in chunks}


def chunk_file(repo, record, start):
    digest = max(chunks_of(record, start).items(), key=lambda chunk: chunk[1])[0]
    return repo / "chunks" / digest[:2] / digest


def test_a_history_is_listed_restored_removed_and_collected(servers, save, restore, repo, cache):
    server = servers.start()
    first, answers = save(server, repo, "--leave-running"), [server.ask()]
    tree = descendants(server.pid)
    second = save(server, repo)
    await_end(tree)
    assert second["new_bytes"] < second["bytes"] - 8 * MiB and not any(cache.glob("staging/*"))
    listed = gpuckpt("repo", "list", repo)
    assert [(it["id"], it["name"]) for it in listed] == [(it["id"], NAME) for it in (first, second)]
    assert listed[0]["gpuckpt_version"] == product.run("--version").stdout.split()[1]

    older = restore(repo, "--id", first["id"][:6].upper())
    assert older.ask() == answers[0]
    newest = restore(repo)
    assert newest.ask() == older.ask()
    assert newest.report["fetched_bytes"] <= second["new_bytes"], "the cache has the rest"

    assert gpuckpt("repo", "gc", repo)["bytes"] == 0
    assert gpuckpt("repo", "remove", repo, NAME, "--keep", 1)["ids"] == [first["id"]]
    assert gpuckpt("repo", "gc", repo)["bytes"] > 0
    assert gpuckpt("repo", "verify", repo)["snapshots"] == 1
    gpuckpt("repo", "remove", repo, NAME)
    gpuckpt("repo", "gc", repo)
    assert [it.name for it in repo.rglob("*") if it.is_file()] == ["repository.json"]
    assert "has no snapshot of" in complaint(
        "restore", "--repo", repo, "--name", NAME, "--cache", cache
    )
    assert not any(cache.glob("checkouts/*"))


def test_snapshots_that_share_nine_tenths_store_those_once(servers, save, repo, tmp_path):
    for steps in (1, 2, 3):
        save(servers.start_job(tmp_path / f"losses{steps}", steps, device_mib=40), repo)
    each = [chunks_of(record, "gpu/") for record in records(repo)]
    one, three = sum(each[0].values()), sum((each[0] | each[1] | each[2]).values())
    assert one >= 40 * MiB and 1.19 * one <= three <= 1.3 * one


def test_keeping_the_newest_counts_each_command_apart(servers, save, repo):
    one, other = servers.start(2), servers.start(4)
    ids = [save(it, repo, "--leave-running")["id"] for it in (one, other, one, other)]
    ids.append(save(one, repo, "--leave-running", "--keep=2")["id"])
    assert [it["id"] for it in gpuckpt("repo", "list", repo)] == ids[1:]
    assert gpuckpt("repo", "remove", repo, NAME, "--keep=1")["ids"] == ids[1:3]


def test_a_copy_sends_only_what_the_bucket_lacks(servers, save, restore, repo, bucket, gateway):
    def count(request, ask):
        sent.append(len(request.body) + len(str(request.headers)) + len(request.requestline))
        return ask()

    sent, gateway.meddle, server = [], count, servers.start(40)
    size = save(server, repo, "--leave-running")["bytes"]
    assert gpuckpt("repo", "copy", repo, bucket, NAME)["new_bytes"] > 40 * MiB
    sent.clear()
    assert gpuckpt("repo", "copy", repo, f"{bucket}/", NAME)["new_bytes"] == 0
    assert 0 < sum(sent) < size / 100
    assert (
        len(gpuckpt("repo", "list", bucket)) == gpuckpt("repo", "verify", bucket)["snapshots"] == 1
    )
    assert restore(bucket).ask() == server.ask()


def test_a_snapshots_folder_is_copied_in_once(servers, restore, repo, gateway, tmp_path):
    server, folder = servers.start(), tmp_path / "folder"
    gpuckpt("snapshot", server.pid, "--to", folder, "--leave-running")
    for _ in range(2):
        gpuckpt("repo", "copy", folder, repo, NAME)
    assert len(records(repo)) == 1 and restore(repo).ask() == server.ask()
    assert "give it as --repo" in complaint("restore", repo)
    assert "is one snapshot" in complaint("repo", "list", folder)
    assert "has other files" in complaint("repo", "copy", folder, tmp_path, NAME)
    (folder / "gpu").symlink_to((folder / "gpu").rename(tmp_path / "elsewhere"))
    for command in (
        ["repo", "copy", folder, repo, "linked"],
        ["push", folder, "s3://models/never"],
    ):
        assert f'"{folder}/gpu" is a link' in complaint(*command)


def test_criu_runs_while_the_gpu_images_arrive(servers, save, restore, repo, bucket, gateway):
    def withhold(request, ask):
        if request.path.rpartition("/")[2] in images:
            eventually(lambda: product.is_alive(pid))
            waited.append(request.path)
        return ask()

    server, waited = servers.start(), []
    pid, tree = server.pid, descendants(server.pid)
    save(server, repo)
    await_end(tree)
    gpuckpt("repo", "copy", repo, bucket, NAME)
    images, gateway.meddle = chunks_of(records(repo)[0], "gpu/"), withhold
    assert len(restore(bucket).ask()) == 24 and len(waited) == len(images)


@pytest.mark.parametrize("outage", ["refuses", "hangs"])
def test_a_warm_cache_serves_while_the_bucket_is_down(
    servers, save, restore, bucket, gateway, cache, outage
):
    def fail(request, ask):
        outage == "hangs" and over.wait()
        return 503, {}, b""

    server, over = servers.start(), threading.Event()
    save(server, bucket, "--leave-running")
    assert Path(gpuckpt("repo", "fetch", bucket, NAME, "--cache", cache)["folder"], "gpu").is_dir()
    gateway.meddle = fail
    try:
        assert restore(bucket).ask() == server.ask()
    finally:
        over.set()


def test_the_cache_stays_under_its_limit_and_is_repaired(servers, save, restore, repo, cache):
    server = servers.start()
    saved = [save(server, repo, "--leave-running") for _ in range(3)]
    limit = int(2.5 * saved[-1]["bytes"])
    for one in (saved[0], saved[1], saved[0], saved[2]):
        gpuckpt(
            "repo", "fetch", repo, NAME, "--id", one["id"], "--cache", cache, "--cache-limit", limit
        )
    kept = {path.name.split("-")[3] for path in cache.glob("checkouts/*")}
    assert kept == {saved[0]["id"], saved[2]["id"]}
    flags = ["--id", saved[1]["id"], "--cache", cache, "--cache-limit", "1M"]
    assert "raise --cache-limit" in complaint("restore", "--repo", repo, "--name", NAME, *flags)

    answer = server.ask()
    for pattern in ("snapshot.json", "criu/files.img", "criu/pages-1.img", "gpu/*.gpuckpt"):
        (path,) = cache.glob(f"checkouts/*{saved[2]['id']}*/snapshot/{pattern}")
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"damage")
        copy = restore(repo)
        assert (copy.report["id"], copy.ask()) == (saved[2]["id"], answer)


def test_a_removed_snapshot_gives_its_chunks_to_the_next_before_it_leaves_the_cache(
    servers, save, restore, repo, cache
):
    server = servers.start()
    save(server, repo, "--leave-running")
    restore(repo)
    second = save(server, repo, "--leave-running", "--keep", 1)
    assert restore(repo).report["fetched_bytes"] <= second["new_bytes"] < second["bytes"] - 8 * MiB
    assert [path.name.split("-")[3] for path in cache.glob("checkouts/*")] == [second["id"]]


def test_the_cache_makes_way_on_a_full_disk(servers, save, repo, tmp_path):
    server = servers.start()
    saved = [save(server, repo, "--leave-running") for _ in range(2)]
    (small := tmp_path / "small").mkdir()
    size = f"size={int(1.5 * saved[1]['bytes'])},mode=711"
    subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", small], check=True)
    servers.callback(subprocess.run, ["umount", "--lazy", small])
    for one in saved:
        flags = ["--id", one["id"], "--cache", small, "--cache-limit", "1T"]
        gpuckpt("repo", "fetch", repo, NAME, *flags)
    assert [path.name.split("-")[3] for path in small.glob("checkouts/*")] == [saved[1]["id"]]


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: os.truncate(path, 5), os.unlink],
    ids=["flipped", "cut", "lost"],
)
def test_damage_to_each_kind_of_file_is_named_and_spares_the_rest(
    servers, save, restore, repo, cache, damage
):
    other, server = servers.start(2), servers.start()
    earlier, answer = save(other, repo, "--leave-running"), other.ask()
    later = save(server, repo, "--leave-running")
    old, new = records(repo)
    victims = [
        (repo / "chunks" / it[:2] / it)
        for start in ("snapshot.json", "criu/files", "criu/pages", "gpu/")
        for it in [min(set(chunks_of(new, start)) - set(chunks_of(old, "")))]
    ]
    for path in victims + [max(repo.glob("snapshots/*"))] * (damage != os.unlink):
        whole = path.read_bytes()
        damage(path)
        said = complaint("repo", "verify", repo)
        assert (
            path.name in said and later["id"][:12] in said and "1 other snapshots are whole" in said
        )
        subprocess.run(["rm", "-r", cache], check=True)
        assert path.name in complaint(
            "restore", "--repo", repo, "--name", NAME, "--id", later["id"], "--cache", cache
        )
        copy = restore(repo)
        assert (copy.report["id"], copy.ask()) == (earlier["id"], answer)
        if path.parent.name == "snapshots":
            assert "nothing was deleted" in complaint("repo", "gc", repo)
        path.write_bytes(whole)
    damage(repo / "repository.json")
    assert "its repository.json is" in complaint("repo", "list", repo)


def test_the_next_snapshot_mends_a_chunk_that_was_found_damaged(servers, save, repo):
    server = servers.start()
    save(server, repo, "--leave-running")
    flip_a_bit(chunk_file(repo, records(repo)[0], "gpu/"))
    complaint("repo", "verify", repo)
    save(server, repo, "--leave-running")
    assert gpuckpt("repo", "verify", repo)["snapshots"] == 2 and not any(repo.glob("damaged/*"))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("victim", ["snapshot", "copy", "gc"])
def test_a_command_that_is_killed_at_any_step_leaves_every_snapshot_whole(
    servers, save, restore, repo, bucket, gateway, cache, victim
):
    def kill_at_a_new_step(request, ask):
        path = request.path.replace("%2F", "/")
        kinds = ("repository.json", "chunks", "snapshots", "claims", "damaged", "unfinished")
        step = (
            request.command,
            next((kind for kind in kinds if kind in path), "delete"),
            "list-type" in path,
        )
        reply = ask()
        with turn:
            if step not in steps and process.poll() is None:
                steps.add(step)
                process.kill()
                process.wait()
        return reply

    server, steps, turn = servers.start(2), set(), threading.Lock()
    earlier, answer = save(server, bucket, "--leave-running"), server.ask()
    save(server, repo if victim == "copy" else bucket, "--leave-running", name="other")
    victim == "gc" and gpuckpt("repo", "remove", bucket, "other")
    words = {
        "snapshot": [
            "snapshot",
            server.pid,
            "--repo",
            bucket,
            "--name=other",
            "--cache",
            cache,
            "--leave-running",
        ],
        "copy": ["repo", "copy", repo, bucket, "other"],
        "gc": ["repo", "gc", bucket],
    }
    relay, code = gateway.meddle, None
    while code != 0:
        with turn:
            gateway.meddle = kill_at_a_new_step
            process = subprocess.Popen([product.COMMAND, *map(str, words[victim])])
        assert (code := process.wait()) in (0, -signal.SIGKILL)
        gateway.meddle = relay
        assert gpuckpt("repo", "verify", bucket)["snapshots"] >= 1
    assert len(steps) >= 7 and not any(cache.glob("staging/*"))
    gpuckpt("repo", "gc", bucket)
    assert restore(bucket, "--id", earlier["id"]).ask() == answer != server.ask()


def test_a_server_outlives_a_snapshot_that_is_killed_while_it_is_off_the_gpu(
    servers, save, restore, repo, cache, tmp_path
):
    (criu := tmp_path / "criu").write_text(
        f'#!/bin/sh\n[ "$1" != dump ] && exec {CRIU} "$@"\nkill -9 $PPID\n'
    )
    criu.chmod(0o700)
    server, flags = servers.start(), ["--repo", repo, "--name", NAME, "--cache", cache]
    killed = product.run(
        "snapshot", server.pid, *flags, env={**os.environ, "GPUCKPT_CRIU": str(criu)}
    )
    (left,) = cache.glob("staging/*/snapshot")
    assert killed.returncode == -signal.SIGKILL and left.is_mount()
    save(servers.start(), repo, name="another")
    gpuckpt("resume", "--tree", server.pid)
    save(server, repo, "--leave-running")
    assert not left.exists() and restore(repo).ask() == server.ask()


def test_a_server_ends_only_once_its_snapshot_is_stored(servers, bucket, gateway, cache):
    server = servers.start()
    gateway.meddle = lambda request, ask: (403, {}, b"") if "/snapshots/" in request.path else ask()
    said = complaint("snapshot", server.pid, "--repo", bucket, "--name", NAME, "--cache", cache)
    assert "cannot store it" in said and "The server runs on" in said and len(server.ask()) == 24
    assert not any(cache.glob("staging/*"))


def test_a_suspended_server_stays_so_and_does_not_need_the_cache(
    servers, save, restore, repo, cache
):
    server = servers.start()
    gpuckpt("suspend", "--tree", server.pid)
    save(server, repo, "--leave-running")
    assert not any(cache.glob("staging/*"))
    assert gpuckpt("status", "--tree", server.pid)[0]["state"] == "suspended"
    gpuckpt("resume", "--tree", server.pid)
    assert restore(repo).ask() == server.ask()


def test_a_repository_that_another_user_can_change_needs_a_flag(
    servers, save, restore, repo, cache
):
    server = servers.start()
    save(server, repo, "--leave-running")
    assert repo.stat().st_mode & 0o777 == 0o700
    for path in (repo, repo / "snapshots", *repo.glob("snapshots/*")):
        os.chown(path, NOBODY, -1)
        said = complaint("restore", "--repo", repo, "--name", NAME, "--cache", cache)
        assert f'user nobody ({NOBODY}) can change "{path}"' in said and "--trust-others" in said
        os.chown(path, 0, -1)
    cache.chmod(0o777)
    flags = ["--repo", repo, "--name=x", "--cache", cache]
    assert "every user can change" in complaint("snapshot", server.pid, *flags)
    cache.chmod(0o711)
    repo.chmod(0o777)
    assert "every user can change" in complaint("snapshot", server.pid, "--repo", repo, "--name=x")
    assert restore(repo, "--trust-others").ask() == server.ask()
    assert gpuckpt("repo", "verify", repo, "--trust-others")["snapshots"] == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["restore", "--repo", "x"], "--name"),
        (["restore", "--repo", "https://x", "--name", "a"], "expected a folder, or s3://"),
        (["repo", "remove", "x", "a" * 257], "1 to 256 bytes"),
        (["run", "--snapshot-every", "5m", "--", "true"], "--repo"),
        (["run", "--repo=x", "--name=a", "--keep=0", "--", "true"], "from 1 up"),
        (["run", "--repo=x", "--name=a", "--match-env=A=b", "--", "true"], "without its value"),
        (["restore", "x", "--env", "KEY"], "expected KEY=VALUE"),
    ],
)
def test_wrong_usage_is_named(words, cause):
    refused = product.run(*words)
    assert refused.returncode == 2 and cause in refused.stderr

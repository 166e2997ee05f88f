"""`gpuckpt serve`, in front of stand-ins of which the card holds one."""

import asyncio
import contextlib
import os
import resource
import select
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import complaint, eventually
from tools.devkit import product, stand_in
from tools.devkit.cuda import MiB
from tools.devkit.product import gpuckpt
from tools.devkit.services import Router, workloads

pytestmark = pytest.mark.sim
LARGE = {"command": stand_in.command(8, 192)}
LONG = {"stream": True, "max_tokens": 100_000, "pause": 0.02}


@pytest.fixture
def serve(tmp_path, fill_gpu):
    fill_gpu(leave=500 * MiB)
    with contextlib.ExitStack() as routers:

        def serve(models, variables=None, **config):
            variables = {"CUDA_VISIBLE_DEVICES": 0, **(variables or {})}
            config = {"models": models, "daemon": {"turn": "300ms"}, **config}
            return routers.enter_context(Router(tmp_path / "models.toml", config, **variables))

        yield serve


def ask(router, model, **fields):
    code, answer = router.post({"model": model, **fields})
    assert code == 200 and set(answer["choices"][0]["text"].split()) == {"right"}, answer
    return answer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_official_client_reaches_each_model(serve):
    import openai

    router = serve({"b": LARGE, "org/a-3.1": LARGE}, api_key="secret")
    client = openai.OpenAI(base_url=router.url, api_key="secret", max_retries=0)
    assert [model.id for model in client.models.list()] == ["b", "org/a-3.1"]
    assert client.models.retrieve("org/a-3.1").id == "org/a-3.1"
    for model in ["b", "org/a-3.1"] * 2:
        chunks = client.completions.create(model=model, prompt="", max_tokens=3, stream=True)
        assert [chunk.choices[0].text for chunk in chunks] == ["right"] * 3
    assert workloads()["b"]["tier"] != "running"
    with pytest.raises(openai.NotFoundError, match="the models are: b, org/a-3.1") as refused:
        client.completions.create(model="c", prompt="")
    assert (refused.value.code, refused.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="secre").models.list()


def test_servers_start_one_at_a_time_and_discard_unless_told_not_to(serve):
    router = serve({"a": LARGE, "b": {**LARGE, "discard": False, "priority": 2}})
    assert ask(router, "a")["start"][1] < ask(router, "b")["start"][0]
    terms = {name: it["sharing"] for name, it in workloads().items()}
    assert [(it["discards"], it["priority"]) for it in terms.values()] == [(True, 0), (False, 2)]


def test_only_the_models_name_changes_on_the_way_and_the_key_stays_behind(serve):
    words = ["$HOME; `id`", "*"]
    router = serve({"a": {"command": [*LARGE["command"], *words]}}, {"GPUCKPT_API_KEY": " k\r"})
    body = '{"z": 1.10, "a": {"model": "a"},\r\n"model" : "%s", "n": 18446744073709551617}'
    headers = {"Authorization": "bearer k", "X-Request-Id": "7"}
    _, answer = router.post(("\ufeff" + body % "\\u0061").encode(), **headers)
    assert (answer["body"], answer["words"]) == (body % stand_in.NAME, words)
    assert answer["headers"]["x-request-id"] == "7" and "authorization" not in answer["headers"]
    assert router.post({"model": "a"})[0] == 401


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_form_is_routed_by_its_model_and_keeps_its_file(serve):
    import openai

    router = serve({"a": LARGE, "b": LARGE})
    transcribe = openai.OpenAI(base_url=router.url, api_key="none").audio.transcriptions.create
    sound = bytes(range(256)) + b'\r\n--x\r\nname="model"\r\n\r\nb\r\n'
    ask(router, "b")
    assert transcribe(model="a", file=("grüße 1.wav", sound), prompt="a").fields == {
        "model": {"file": None, "hex": stand_in.NAME.encode().hex()},
        "prompt": {"file": None, "hex": b"a".hex()},
        "file": {"file": "grüße 1.wav", "hex": sound.hex()},
    }
    assert workloads()["a"]["tier"] == "running" != workloads()["b"]["tier"]
    field = '--x\r\nContent-Disposition: form-data; name="%s"\r\n\r\na\r\n'
    for body, cause in [
        (field % "file" + "--x--", "no such field"),
        (field % "model" * 2 + "--x--", "two such fields"),
        (field % "model" + field % "file" * 1000 + "--x--", "more than 1000 fields"),
        (field % "model", "incomplete"),
    ]:
        kind = {"Content-Type": "multipart/form-data; boundary=x"}
        code, answer = router.post(body.encode(), "/v1/audio/transcriptions", **kind)
        assert code == 400 and cause in answer["error"]["message"]


def test_bad_requests_get_openais_errors(serve):
    router = serve({"a": LARGE}, max_body="1K")
    for body, path, status, code in [
        ({"model": "a", "prompt": "x" * 1024}, "/v1/completions", 413, "request_too_large"),
        ({"prompt": ""}, "/v1/completions", 400, "model_required"),
        ({"model": 7}, "/v1/completions", 400, "model_required"),
        (b"model=a", "/v1/completions", 400, "model_required"),
        ({"model": "a"}, "/sleep", 404, "unknown_url"),
        ({"model": "a"}, "/v1/models", 404, "unknown_url"),
    ]:
        got, answer = router.post(body, path)
        assert (got, answer["error"]["code"]) == (status, code)
        assert sorted(answer["error"]) == ["code", "message", "param", "type"]


def test_a_full_queue_gets_429_and_a_client_that_leaves_gives_its_place_up(serve):
    router = serve({"a": LARGE, "b": LARGE}, queue=1, daemon={"turn": "1h"})
    ask(router, "b")
    stream = router.send({"model": "a", **LONG})
    stream.getresponse().readline()
    waiting = router.send({"model": "b"})
    eventually(lambda: gpuckpt("top")["waiters"])
    assert router.post({"model": "b"})[0] == 429
    waiting.close()
    eventually(lambda: not gpuckpt("top")["waiters"])
    stream.close()
    ask(router, "b")


def test_a_model_whose_room_a_stranger_has_taken_gets_503_in_the_end(serve, fill_gpu):
    router = serve({"a": LARGE, "b": LARGE})
    gpuckpt("suspend", ask(router, "b")["pid"])
    fill_gpu(leave=140 * MiB)
    code, answer = router.post({"model": "a"})
    assert code == 503 and "memory that no sharing workload holds" in answer["error"]["message"]
    fill_gpu(leave=500 * MiB)
    ask(router, "a")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_cancellation_reaches_the_server(serve, is_streamed):
    router = serve({"a": LARGE})
    connection = router.send({"model": "a", **LONG, "stream": is_streamed})
    eventually(lambda: ask(router, "a")["others"] == 1)
    connection.close()
    eventually(lambda: ask(router, "a")["cancelled"] == 1)


@pytest.mark.parametrize("drain", ["1h", "200ms"])
def test_requests_finish_before_their_model_leaves_or_else_go_on_later(serve, drain):
    router = serve({"a": LARGE, "b": LARGE}, drain=drain)
    ask(router, "b")
    stream = router.send({"model": "a", "stream": True, "max_tokens": 2, "pause": 6})
    (response := stream.getresponse()).readline()
    ask(router, "b")
    cycles = gpuckpt("status", workloads()["a"]["pid"])["cycles"]
    assert response.read().count(b'"right"') == 1
    has_come_back = gpuckpt("status", workloads()["a"]["pid"])["cycles"] > cycles
    assert has_come_back == (drain == "200ms")


def test_models_are_spread_over_the_gpus(serve):
    router = serve({"a": LARGE, "b": LARGE}, {"CUDA_VISIBLE_DEVICES": "0,1"})
    for model in "aba":
        ask(router, model)
    assert len({gpu for it in workloads().values() for gpu in it["gpu_bytes"]}) == 2
    assert not gpuckpt("top")["moves"]


def test_a_server_that_dies_is_started_again_and_so_is_the_daemon(serve):
    router = serve({"a": LARGE, "b": LARGE})
    os.kill(first := ask(router, "a")["pid"], signal.SIGKILL)
    eventually(lambda: "is started again" in router.log())
    assert ask(router, "a")["pid"] != first
    other = ask(router, "b")["pid"]
    for pid in product.descendants(router.process.pid):
        with open(f"/proc/{pid}/cmdline") as words:
            if words.read().split("\0")[1:2] == ["daemon"]:
                os.kill(pid, signal.SIGKILL)
    ask(router, "a")
    assert ask(router, "b")["pid"] == other and "the daemon has ended" in router.log()


def test_a_server_that_cannot_start_gets_503_and_holds_no_other_up(serve):
    silent = {"command": ["sh", "-c", "sleep 600", "{port}"], "start_timeout": "300ms"}
    router = serve({"gone": {"command": ["no-such-program", "{port}"]}, "mute": silent, "a": LARGE})
    ask(router, "a")
    for model, cause in (("gone", "exit code 1"), ("mute", "`start_timeout`")):
        code, answer = router.post({"model": model})
        assert code == 503 and cause in answer["error"]["message"]
    assert '[gone] gpuckpt: cannot run "no-such-program"' in router.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_stopping_leaves_no_process_behind(serve, number):
    script = '(setsid sh -c "trap \'\' TERM; sleep 600" &); exec "$@"'
    router = serve({"a": {"command": ["sh", "-c", script, "sh", *LARGE["command"]]}, "b": LARGE})
    ask(router, "b")
    tree = product.descendants(router.process.pid)
    router.process.send_signal(number)
    assert router.process.wait() == (-number if number == signal.SIGKILL else 0)
    eventually(lambda: not any(map(product.is_alive, tree)), 30 * (number == signal.SIGKILL))


def test_a_request_under_way_outlasts_the_signal_to_stop(serve):
    router = serve({"a": LARGE})
    response = router.send({"model": "a", **LONG, "max_tokens": 20}).getresponse()
    router.process.terminate()
    assert response.read().count(b'"right"') == 20


def test_a_daemon_that_runs_is_used_and_left_running(daemon, serve):
    router = serve({"a": LARGE})
    ask(router, "a")
    router.process.terminate()
    router.process.wait()
    assert "a daemon already runs" in router.log() and daemon.answers()


def test_a_thousand_streams_are_open_at_once(serve):
    async def count_with_all_open():
        async with stand_in.open_streams(router.port, "a", 1000):
            return ask(router, "a")["others"]

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    router = serve({"a": LARGE})
    assert asyncio.run(count_with_all_open()) == 1000


def test_a_model_under_constant_load_lets_the_others_in(serve):
    router = serve(dict.fromkeys("abc", LARGE))
    done = []
    with ThreadPoolExecutor(3) as pool:
        load = [pool.submit(keep_asking, router, done) for _ in range(3)]
        try:
            for model in "bcbc":
                ask(router, model)
        finally:
            done.append(True)
    assert all(future.result() > 0 for future in load)


def keep_asking(router, done):
    count = 0
    while not done:
        count += bool(ask(router, "a", max_tokens=3, pause=0.02))
    return count


def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path):
    file = tmp_path / "models.toml"
    assert "No such file" in complaint("serve", file)
    for data, cause in [
        (b"[models.a]\ncomand = []\n", f"{file}: line 2: unknown field `comand`"),
        ("[models.a]\n".encode("utf-16"), "not UTF-8"),
        (b"#" * (2 << 20), "larger than 1.00 MiB"),
        (f"[models.a]\ncommand = ['{sys.executable}', '{{port}}']\ngpus = 9".encode(), "line 1"),
    ]:
        file.write_bytes(data)
        assert cause in complaint("serve", file)


def rotate(serve, fill_gpu, leave):
    """The tier from which each of four models comes back, once each has left before."""
    fill_gpu(leave=leave * MiB)
    router = serve(dict.fromkeys("abcd", {"command": stand_in.command(48, 128)}))
    for model in "dabcdabcd":
        ask(router, model)
    for model in "abcdabcd":
        yield workloads()[model]["tier"]
        ask(router, model)


def test_weights_that_all_fit_stay_on_the_gpu(serve, fill_gpu):
    # Four contexts and their weights, one cache, the keeper, the headroom, and a little more.
    assert set(rotate(serve, fill_gpu, 4 * (64 + 48) + 128 + 128 + 64 + 48)) == {"trimmed"}


def test_contexts_that_fit_without_their_stacks_stay_on_the_gpu(serve, fill_gpu):
    assert set(rotate(serve, fill_gpu, 64 + 48 + 128 + 3 * 32 + 128 + 64 + 16)) == {"context_kept"}


def test_a_model_answers_while_the_leaver_waits_for_the_keeper(serve, fill_gpu):
    fill_gpu(leave=(200 + 2 * 64 + 128 + 64 + 16) * MiB)
    router = serve({"a": LARGE, "b": {**LARGE, "env": {"GPUCKPT_KEEPER": "0"}}})
    for model in "ba":
        ask(router, model)
    leaver, keeper = workloads()["a"]["pid"], gpuckpt("keeper", "status")["pid"]
    os.kill(keeper, signal.SIGSTOP)
    try:
        assert router.post({"model": "b", "on_gpu": False})[0] == 200
        assert gpuckpt("status", leaver)["state"] == "suspending"
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert ask(router, "b") and ask(router, "a")


def test_no_request_enters_a_model_that_a_failure_could_send_back(serve, fill_gpu, tmp_path):
    # Beside one model and the keeper, a second context fits only by taking the headroom.
    fill_gpu(leave=(200 + 64 + 128 + 64 + 16) * MiB)
    router = serve({"a": LARGE, "b": LARGE}, {"SIMCUDA_TRAP": (trap := tmp_path / "trap")})
    for model in "ba":
        ask(router, model)
    leaver, arrival = (workloads()[name]["pid"] for name in "ab")
    trap.write_text("cuCheckpointProcessCheckpoint 1 stop")
    request = router.send({"model": "b", "on_gpu": False})
    eventually(lambda: ") T " in Path(f"/proc/{leaver}/stat").read_text())
    assert gpuckpt("status", arrival)["state"] == "running"
    assert select.select([request.sock], [], [], 0.3)[0] == []
    os.kill(leaver, signal.SIGCONT)
    assert request.getresponse().status == 200


def test_a_model_takes_requests_again_once_nobody_waits_for_its_room(serve):
    router = serve({"a": LARGE, "b": LARGE}, drain="1h")
    ask(router, "b")
    stream = router.send({"model": "a", **LONG})
    stream.getresponse().readline()
    waiting = router.send({"model": "b"})
    eventually(lambda: "another's requests to finish" in product.run("top").stdout)
    waiting.close()
    assert ask(router, "a")["others"] == 1


def test_a_model_that_just_fails_to_fit_gets_503_and_seldom_disturbs_the_others(
    serve, fill_gpu, start_daemon
):
    models = {
        "large": {"command": stand_in.command(16, 224)},
        "small": {"command": stand_in.command(16, 64)},
    }
    daemon = start_daemon()
    router = serve(models)
    ask(router, "small")
    fill_gpu(leave=280 * MiB)
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(router.post, {"model": "large"})
        while not refusal.done():
            ask(router, "small")
            time.sleep(0.5)
    assert refusal.result()[0] == 503
    assert 0 < daemon.log().count("cannot move") <= 20

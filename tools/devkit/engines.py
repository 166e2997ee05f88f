"""Starts vLLM, SGLang or llama.cpp unchanged, and talks to it through its OpenAI endpoint.

`VLLM_COMMAND`, `SGLANG_COMMAND` and `LLAMA_COMMAND` replace how each is started, as for an engine
in another environment. `ENGINE_MODELS` names a folder that keeps the models between runs.
"""

import contextlib
import importlib.util
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tools.devkit import models, product

START_SECONDS, ANSWER_SECONDS = 600, 180
FILL_PROMPT = 4000


@dataclass(frozen=True)
class Engine:
    name: str
    # The Python module, or else the program, that starts it.
    entry: str
    # What comes between that and the model's path.
    words: tuple[str, ...]
    ready: str
    # Whether gpuckpt has a plugin that discards its KV cache.
    discards: bool

    def command(self) -> list[str] | None:
        """None if it is not installed."""
        if given := os.environ.get(f"{self.name.upper()}_COMMAND"):
            return shlex.split(given)
        if "." not in self.entry:
            return [self.entry] if shutil.which(self.entry) else None
        is_there = importlib.util.find_spec(self.entry.partition(".")[0])
        return [sys.executable, "-m", self.entry] if is_there else None

    def model(self, shape: str, folder: Path) -> Path:
        """Write the model unless it is there."""
        folder = Path(os.environ.get("ENGINE_MODELS", folder))
        path = folder / (f"{shape}.gguf" if self is LLAMA else shape)
        if not path.exists():
            partial = path.with_name(f"{path.name}.partial")
            (folder if self is LLAMA else partial).mkdir(parents=True, exist_ok=True)
            (models.write_gguf if self is LLAMA else models.write_hf)(partial, models.SHAPES[shape])
            partial.rename(path)
        return path


VLLM = Engine("vllm", "vllm.entrypoints.cli.main", ("serve",), "/health", discards=True)
SGLANG = Engine("sglang", "sglang.launch_server", ("--model-path",), "/health", discards=True)
# With slots that share one cache, a prompt's place in it changes the rounding.
SLOTS = ("--parallel", "4", "--ctx-size", "32768")
LLAMA = Engine(
    "llama", "llama-server", (*SLOTS, "--gpu-layers", "99", "--model"), "/health", discards=False
)
ENGINES = (VLLM, SGLANG, LLAMA)


def prompt(seed: object, length: int) -> list[int]:
    rng = random.Random(str(seed))
    return [rng.randrange(1000, models.VOCABULARY) for _ in range(length)]


class Client:
    """Talks to one model on a port. `read_log` gives what its server has printed."""

    def __init__(self, engine: Engine, port: int, model: str, read_log: Callable[[], str]) -> None:
        self.engine, self.port, self.model, self.read_log = engine, port, model, read_log

    def _open(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, data, headers)
        return urllib.request.urlopen(request, timeout=ANSWER_SECONDS)

    def get(self, path: str) -> str:
        with self._open(path) as reply:
            return str(reply.read().decode())

    def post(self, path: str, body: object) -> Any:
        with self._open(path, body) as reply:
            return json.loads(reply.read() or "null")

    def _request(self, tokens: list[int], count: int, **more: object) -> dict[str, object]:
        greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": count}
        if self.engine is LLAMA:
            # What it reuses of a prompt depends on the requests before, and changes the rounding.
            greedy["cache_prompt"] = False
        return {"model": self.model, "prompt": tokens, **greedy, **more}

    def generate(self, tokens: list[int], count: int) -> None:
        if (
            self.post("/v1/completions", self._request(tokens, count))["usage"]["completion_tokens"]
            != count
        ):
            raise RuntimeError("an answer has ended early")

    def complete(self, tokens: list[int], count: int) -> Any:
        """The text and the log-probabilities of a greedy answer."""
        (choice,) = self.post("/v1/completions", self._request(tokens, count, logprobs=1))[
            "choices"
        ]
        if not choice["logprobs"]:
            raise RuntimeError(f"the answer has no log-probabilities: {choice}")
        return choice["text"], choice["logprobs"]

    def stream(self, tokens: list[int], count: int, on_event: Callable[[], object] = tuple) -> str:
        """The text of a streamed greedy answer. It fails unless that reaches its full length."""
        choices = []
        with self._open("/v1/completions", self._request(tokens, count, stream=True)) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    choices += json.loads(line[6:]).get("choices", [])
                    on_event()
        if not any(choice.get("finish_reason") == "length" for choice in choices):
            raise RuntimeError(f"a stream has ended early, after {choices[-1:]}")
        return "".join(choice["text"] for choice in choices)

    def cache_tokens(self) -> int:
        """How many tokens the KV cache holds."""
        if self.engine is SGLANG:
            return int(json.loads(self.get("/server_info"))["max_total_num_tokens"])
        if self.engine is LLAMA:
            slots = json.loads(self.get("/props"))
            return int(slots["total_slots"] * slots["default_generation_settings"]["n_ctx"])
        said = self.read_log().rpartition("GPU KV cache size: ")[2]
        return int(said.split()[0].replace(",", ""))

    def fill_cache(self, seed: object) -> None:
        """Send distinct prompts that are as long together as the KV cache."""
        prompts = (
            prompt((seed, n), FILL_PROMPT) for n in range(self.cache_tokens() // FILL_PROMPT + 1)
        )
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda tokens: self.stream(tokens, 1), prompts))


class Server(Client):
    """It answers once it is made, and ends with its `with` block."""

    def __init__(
        self,
        engine: Engine,
        shape: str,
        folder: Path,
        flags: Sequence[str] = (),
        preload: bool = True,
        **variables: object,
    ) -> None:
        port = product.free_port()
        self.log = folder / f"{engine.name}-{port}.log"
        super().__init__(engine, port, str(engine.model(shape, folder)), self.log.read_text)
        launcher = [str(product.COMMAND), "run", "--no-io-uring", "--"] if preload else []
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        words = [*(engine.command() or []), *engine.words, self.model, *address, *flags]
        # A worker that is forked would hold the GPU's descriptors, which CRIU cannot save.
        environment = product.environment(False, VLLM_WORKER_MULTIPROC_METHOD="spawn", **variables)
        environment["PYTHONPATH"] = product.python_path()
        began = time.perf_counter()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*launcher, *words],
                env=environment,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid
        try:
            self._await_start()
        except BaseException:
            self.kill()
            raise
        self.start_seconds = time.perf_counter() - began

    def _await_start(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self._open(self.engine.ready):
                return
            time.sleep(0.2)
        raise RuntimeError(f"{self.engine.name} has not started: {self.log.read_text()[-4000:]}")

    def gpuckpt(self, action: str, *flags: object) -> list[Any]:
        """The status of each process of the tree, the one with the most GPU memory first."""
        statuses = product.gpuckpt(action, "--tree", self.pid, *flags)
        return sorted(statuses, key=lambda status: -int(status["tracked_bytes"]))

    def kill(self) -> None:
        """End whatever is left of it, and wait until its pids are free."""
        tree = product.descendants(self.pid) if self.pid else []
        # The pid may be another process's by a second call.
        self.pid = 0
        for pid in tree:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.await_end(tree)

    def await_end(self, tree: list[int]) -> None:
        self.process.wait()
        deadline = time.monotonic() + 30
        while not product.reap(tree) and time.monotonic() < deadline:
            time.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


@contextlib.contextmanager
def streaming(server: Server, seed: object, streams: int, count: int) -> Iterator[list[str]]:
    """Requests that are under way when the block begins. The list gets their answers at its end."""
    with ThreadPoolExecutor(streams) as pool:
        begun: set[int] = set()
        texts: list[str] = []

        def ask(number: int) -> str:
            return server.stream(prompt((seed, number), 200), count, lambda: begun.add(number))

        answers = [pool.submit(ask, number) for number in range(streams)]
        while len(begun) < streams and not any(answer.done() for answer in answers):
            time.sleep(0.002)
        yield texts
        texts += (answer.result() for answer in answers)

"""A keeper, a daemon or a router, in the runtime folder that the environment names."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from tools.devkit import product


class Service:
    """It answers once it is made, and ends with its `with` block."""

    def __init__(self, *words: object, **variables: object) -> None:
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self._command = [str(product.COMMAND), *map(str, words)]
        self._environment = product.environment(False, **variables)
        self.start()

    def answers(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        self._log_start = len(self.log())
        self.process = subprocess.Popen(self._command, env=self._environment, stderr=self._log)
        while not self.answers():
            if self.process.poll() is not None:
                raise RuntimeError(f"`gpuckpt {self._command[1]}` has ended: {self.log()}")
            time.sleep(0.01)

    def kill(self) -> None:
        """Kill it, and wait for what it has started to end."""
        tree = product.descendants(self.process.pid) if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        deadline = time.monotonic() + 30
        while any(map(product.is_alive, tree)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()


class Keeper(Service):
    def __init__(self, *flags: str, **variables: object) -> None:
        super().__init__("keeper", *flags, **variables)

    def answers(self) -> bool:
        return product.run("keeper", "status").returncode == 0

    def status(self) -> Any:
        return product.gpuckpt("keeper", "status")


class Daemon(Service):
    def __init__(self, *flags: object, **variables: object) -> None:
        super().__init__("daemon", *flags, **variables)

    def answers(self) -> bool:
        return product.run("top").returncode == 0


def workloads() -> dict[str, Any]:
    """What the daemon shows of each workload, by its name."""
    return {workload["name"]: workload for workload in product.gpuckpt("top")["workloads"]}


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(it)}" for key, it in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


class Router(Service):
    """`gpuckpt serve` on a free port. Its servers may still be starting."""

    def __init__(self, file: Path, config: dict[str, object], **variables: object) -> None:
        config = {"listen": "127.0.0.1:0", **config}
        file.write_text("".join(f"{key} = {toml(value)}\n" for key, value in config.items()))
        super().__init__("serve", file, **variables)

    def answers(self) -> bool:
        found = re.search(r"listening on http://.*:(\d+)\n", self.log()[self._log_start :])
        self.port = int(found[1]) if found else 0
        self.url = f"http://127.0.0.1:{self.port}/v1"
        return bool(found)

    def send(self, body: object, path: str = "/v1/completions", **headers: str) -> Any:
        """Make a request, and return its connection without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, data, {"Content-Type": "application/json", **headers})
        return connection

    def post(self, body: object, path: str = "/v1/completions", **headers: str) -> tuple[int, Any]:
        """The response's status and its JSON."""
        connection = self.send(body, path, **headers)
        try:
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            connection.close()

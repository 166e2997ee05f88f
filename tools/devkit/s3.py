"""A real S3 server on loopback, and a gateway in front of it that can meddle with each request."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

from tools.devkit.stand_in import is_listening

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "a test secret"}
START_SECONDS = 90

Reply = tuple[int, dict[str, str], bytes]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def seaweedfs(folder: Path) -> Iterator[int]:
    """Runs `weed` for the block, and gives its S3 port."""
    credentials = [dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))]
    identity = {"name": "tester", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 30,
        "volume.minFreeSpace": "100MiB",
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_listening(ports["s3.port"]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"weed has not started: {(folder / 'log').read_text()}")
                time.sleep(0.05)
            yield ports["s3.port"]
        finally:
            server.kill()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Gateway"

    def relay(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code, headers, body = self.server.meddle(self, self.ask)
        self.send_response_only(code)
        length = {} if self.command == "HEAD" and headers else {"Content-Length": str(len(body))}
        for name, value in {**headers, **length}.items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def ask(self) -> Reply:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.s3_port)) as s3:
            s3.request(self.command, self.path, self.body, dict(self.headers))
            reply = s3.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Gateway(ThreadingHTTPServer):
    """Passes requests on to the server. Its `meddle` may answer instead, or change the answer."""

    request_queue_size = 256

    def __init__(self, s3_port: int) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.s3_port = s3_port
        self.meddle: Callable[[Relay, Callable[[], Reply]], Reply] = lambda _, ask: ask()

    def handle_error(self, *_: Any) -> None:
        """A client that has been killed is no error."""


@contextlib.contextmanager
def gateway_to(s3_port: int) -> Iterator[Gateway]:
    """During the block, the environment leads every S3 request to the gateway."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().endswith("_PROXY") and not name.startswith("AWS_")
    }
    with Gateway(s3_port) as gateway:
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{gateway.server_port}\r"}
        threading.Thread(target=gateway.serve_forever, args=(0.05,)).start()
        try:
            with mock.patch.dict(os.environ, {**kept, **KEYS, **endpoint}, clear=True):
                yield gateway
        finally:
            gateway.shutdown()

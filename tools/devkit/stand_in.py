"""A stand-in for an inference server, which checks its device memory for each request.

Usage: python3 -m tools.devkit.stand_in PORT WEIGHTS_MIB CACHE_MIB

Like vLLM it serves its model under a name of its own, and refuses any other. A completion has
`max_tokens` tokens, `pause` seconds apart. With `on_gpu` false it makes no driver call.
A form is answered with its fields.
It listens on `STAND_IN_HOST`, or else on the loopback interface. With `STAND_IN_REUSE=port` its
socket has `SO_REUSEPORT` and not `SO_REUSEADDR`, like that of llama.cpp, and with `none` neither.
"""

import asyncio
import contextlib
import email
import http.client
import json
import os
import resource
import socket
import sys
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from email.policy import HTTP
from typing import Any

from tools.devkit.cuda import Cuda, MiB

NAME = "some/Org-Model"
BLOCK = 16 * MiB


def command(weights_mib: int = 8, cache_mib: int = 0) -> list[str]:
    """The words for `gpuckpt serve`."""
    return [sys.executable, "-m", __name__, "{port}", str(weights_mib), str(cache_mib)]


def allow_all_descriptors() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def connected(port: int) -> Iterator[None]:
    """A server that ends within the block leaves this connection in `TIME_WAIT` on its port."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/")
        connection.getresponse().read()
        yield


def ask(port: int, model: str = NAME) -> str:
    """One token, from the server or from a router."""
    body = json.dumps({"model": model}).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body) as response:
        return str(json.load(response)["choices"][0]["text"])


@contextlib.asynccontextmanager
async def open_streams(port: int, model: str, count: int) -> AsyncIterator[None]:
    """Streams that have had their first token, and get no other during the block."""
    fields = {"model": model, "stream": True, "on_gpu": False, "max_tokens": 2, "pause": 600}
    body = json.dumps(fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"

    async def open_one() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        streams.callback(writer.close)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        await reader.readuntil(b'"none"')

    with contextlib.ExitStack() as streams:
        await asyncio.gather(*(open_one() for _ in range(count)))
        yield


class Model:
    def __init__(self, weights: int, cache: int) -> None:
        self.began = time.time()
        self.cu = Cuda()
        self.cu.start()
        self.weights = self.cu.filled(weights, seed=os.getpid() % 1000)
        for _ in range(cache // BLOCK):
            self.cu.cuMemsetD8_v2(self.cu.get("cuMemAlloc_v2", BLOCK), 0, BLOCK)
        self.loaded = time.time()

    def token(self) -> str:
        return "wrong" if self.cu.wrong_words(self.weights) else "right"


class Server:
    def __init__(self, weights: int, cache: int) -> None:
        self.gpu = ThreadPoolExecutor(1)
        self.model = self.gpu.submit(Model, weights, cache).result()
        self.under_way = self.cancelled = 0

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[:-1]
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                if first.startswith("GET"):
                    reply(writer, 200, {"data": [{"id": NAME}]})
                elif (kind := headers.get("content-type", "")).startswith("multipart/"):
                    fields = form_fields(kind, body)
                    is_known = fields["model"]["hex"] == NAME.encode().hex()
                    reply(writer, 200 if is_known else 404, {"text": "", "fields": fields})
                elif json.loads(body)["model"] != NAME:
                    reply(writer, 404, {"error": "no such model"})
                else:
                    self.under_way += 1
                    try:
                        await self.complete(body, headers, reader, writer)
                    finally:
                        self.under_way -= 1

    async def complete(
        self,
        body: bytes,
        headers: dict[str, str],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        request, tokens = json.loads(body), []
        if request.get("stream"):
            head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            writer.write(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
        for number in range(request.get("max_tokens", 1)):
            await asyncio.sleep(request.get("pause", 0) if number else 0)
            if reader.at_eof() or writer.is_closing():
                self.cancelled += 1
                raise EOFError
            if request.get("on_gpu", True):
                tokens.append(await asyncio.wrap_future(self.gpu.submit(self.model.token)))
            else:
                tokens.append("none")
            if request.get("stream"):
                send_chunk(writer, f"data: {json.dumps(completion(tokens[-1]))}\n\n")
        if request.get("stream"):
            send_chunk(writer, "data: [DONE]\n\n")
            send_chunk(writer, "")
            return
        about = {"pid": os.getpid(), "body": body.decode(), "headers": headers}
        about |= {"others": self.under_way - 1, "cancelled": self.cancelled}
        about |= {"start": [self.model.began, self.model.loaded], "words": sys.argv[4:]}
        reply(writer, 200, completion(" ".join(tokens)) | about)


def form_fields(kind: str, body: bytes) -> dict[str, Any]:
    """Each field's file name and bytes."""
    form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body, policy=HTTP)
    fields: list[Any] = [*form.iter_parts()]
    return {
        field["content-disposition"].params["name"]: {
            "file": field.get_filename(),
            "hex": field.get_payload(decode=True).hex(),
        }
        for field in fields
    }


def completion(text: str) -> dict[str, Any]:
    return {"object": "text_completion", "model": NAME, "choices": [{"index": 0, "text": text}]}


def reply(writer: asyncio.StreamWriter, status: int, value: object) -> None:
    data = json.dumps(value)
    head = f"HTTP/1.1 {status} \r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    writer.write(f"{head}\r\n\r\n{data}".encode())


def send_chunk(writer: asyncio.StreamWriter, text: str) -> None:
    writer.write(f"{len(text):x}\r\n{text}\r\n".encode())


async def serve(port: int, weights_mib: int, cache_mib: int) -> None:
    server = Server(weights_mib * MiB, cache_mib * MiB)
    host = os.environ.get("STAND_IN_HOST", "127.0.0.1")
    reuse = os.environ.get("STAND_IN_REUSE", "address")
    listener = await asyncio.start_server(
        server.converse,
        host,
        port,
        backlog=4096,
        reuse_address=reuse == "address",
        reuse_port=reuse == "port",
    )
    await listener.serve_forever()


if __name__ == "__main__":
    allow_all_descriptors()
    asyncio.run(serve(*map(int, sys.argv[1:4])))

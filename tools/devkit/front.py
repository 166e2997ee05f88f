"""The Llama-shaped model behind a server that is built like a real one.

A front process on uvloop takes the requests. A spawned worker has the GPU, a semaphore wakes it,
and both read the GPU's memory through NVML.

Usage: python3 -m tools.devkit.front PORT, then GET /TOKEN for a continuation of that token.
"""

import asyncio
import json
import multiprocessing
import sys
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Semaphore

import pynvml
import uvloop


def used_bytes() -> int:
    return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used)


def work(pending: Semaphore, pipe: Connection) -> None:
    from tools.devkit.llama import Llama

    pynvml.nvmlInit()
    model = Llama()
    while pending.acquire():
        pipe.send({"answer": model.answer(pipe.recv()), "worker_sees": used_bytes()})


async def serve(port: int) -> None:
    context = multiprocessing.get_context("spawn")
    pending, (pipe, theirs), turn = context.Semaphore(0), context.Pipe(), asyncio.Lock()
    context.Process(target=work, args=(pending, theirs), daemon=True).start()
    pynvml.nvmlInit()

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        token = int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
        async with turn:
            pipe.send(token)
            pending.release()
            reply = await asyncio.to_thread(pipe.recv)
        body = json.dumps({**reply, "front_sees": used_bytes()})
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())
        writer.close()

    await (await asyncio.start_server(handle, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))

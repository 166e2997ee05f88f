"""A model of Llama-3-8B's shape with seeded random bf16 weights, and an HTTP server for it.

Usage: python3 -m tools.devkit.llama PORT, then GET /TOKEN for a continuation of that token.
"""

import hashlib
import json
import math
import sys
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from torch.nn import functional

VOCABULARY, WIDTH, INNER, LAYERS = 128256, 4096, 14336, 32
HEADS, KV_HEADS, HEAD, CONTEXT = 32, 8, 128, 256
LAYER_SHAPES = [(WIDTH, WIDTH), *[(KV_HEADS * HEAD, WIDTH)] * 2, (WIDTH, WIDTH)]
LAYER_SHAPES += [(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]


def draw_weights() -> Iterator[torch.Tensor]:
    generator = torch.Generator("cuda").manual_seed(0)
    for shape in [(VOCABULARY, WIDTH)] * 2 + LAYER_SHAPES * LAYERS:
        weight = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        yield weight.normal_(std=0.02, generator=generator)


class Llama:
    """Decodes greedily, one token a step, either eagerly or by replaying a CUDA graph."""

    def __init__(self) -> None:
        self.weights = list(draw_weights())
        self.cache = self.weights[0].new_zeros(LAYERS, 2, 1, KV_HEADS, CONTEXT, HEAD)
        self.token, self.position = torch.zeros(2, 1, dtype=torch.long, device="cuda")
        self.logits = self.weights[0].new_zeros(1, VOCABULARY)
        self.slots = torch.arange(CONTEXT, device="cuda")
        self.frequencies = torch.logspace(0, -math.log10(500000), HEAD // 2, device="cuda")
        self.step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def step(self) -> None:
        angles = self.position * self.frequencies
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        visible = (self.slots <= self.position).view(1, 1, 1, -1)

        def heads(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return functional.linear(x, weight).view(1, -1, 1, HEAD)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

        x = self.weights[0][self.token]
        for layer, (keys, values) in enumerate(self.cache):
            q, k, v, o, gate, up, down = self.weights[2 + 7 * layer :][:7]
            h = functional.rms_norm(x, [WIDTH])
            keys.index_copy_(2, self.position, rotate(heads(h, k)))
            values.index_copy_(2, self.position, heads(h, v))
            query = rotate(heads(h, q)).view(1, KV_HEADS, HEADS // KV_HEADS, HEAD)
            scores = (query @ keys.mT / math.sqrt(HEAD)).where(visible, -math.inf)
            x = x + functional.linear((scores.softmax(-1) @ values).view(1, WIDTH), o)
            h = functional.rms_norm(x, [WIDTH])
            h = functional.silu(functional.linear(h, gate)) * functional.linear(h, up)
            x = x + functional.linear(h, down)
        self.logits.copy_(functional.linear(functional.rms_norm(x, [WIDTH]), self.weights[1]))
        self.token.copy_(self.logits.argmax(-1))
        self.position += 1

    def generate(self, token: int, steps: int, graph: bool) -> str:
        """A digest of the logits of every step."""
        self.token.fill_(token)
        self.position.zero_()
        digest = hashlib.sha256()
        for _ in range(steps):
            self.graph.replay() if graph else self.step()
            digest.update(self.logits.view(torch.int16).cpu().numpy().tobytes())
        if not self.logits.isfinite().all():
            raise ArithmeticError("the logits are not finite")
        return digest.hexdigest()

    def answer(self, token: int) -> list[str]:
        return [self.generate(token, 4, graph) for graph in (True, False)]

    def seconds_per_token(self, graph: bool, steps: int) -> float:
        start = time.perf_counter()
        self.generate(1, steps, graph)
        return (time.perf_counter() - start) / steps

    def weights_are_intact(self) -> bool:
        intact = all(map(torch.equal, self.weights, draw_weights()))
        torch.cuda.empty_cache()
        return intact


def serve(port: int) -> None:
    model, lock = Llama(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with lock:
                body = json.dumps(model.answer(int(self.path[1:]))).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
            """Stay quiet."""

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]))

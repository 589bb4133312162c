"""A toy inference engine with its own weight loader. Under torchrun it is tensor-parallel.

GET / gives the version that it serves, and its logits for the token 7, or 503 if it has none.
"""

import json
import logging
import os
import socket
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import torch.distributed as dist
from torch import nn

import kuberefit


class Model(nn.Module):
    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__()
        self.width = 256 // world_size
        self.start = rank * self.width
        self.embed = nn.Embedding(65, 64)
        self.up = nn.Linear(64, self.width, bias=False)
        self.down = nn.Linear(self.width, 65, bias=False)
        self.requires_grad_(False)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, full in weights:
            dim = {"up.weight": 0, "down.weight": 1}.get(name)
            part = full if dim is None else full.narrow(dim, self.start, self.width)
            self.get_parameter(name).copy_(part)

    def forward(self) -> torch.Tensor:
        """This rank's part of the logits."""
        return self.down(self.up(self.embed(torch.tensor(7))).relu())


def main() -> None:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo")
    model = Model(rank, world_size)
    receiver = kuberefit.Receiver(model, group="engine", rank=rank, world_size=world_size)

    def step() -> torch.Tensor | None:
        try:
            receiver.update()  # Between forward passes, on every rank.
        except kuberefit.RefitError as error:
            logging.warning("No refit: %s", error)
        # A rank has no version before its first install, or after one that failed half-way.
        whole = torch.tensor(int(receiver.version is not None))
        if world_size > 1:
            dist.all_reduce(whole, dist.ReduceOp.MIN)
        if not whole:
            return None
        logits = model()
        if world_size > 1:
            dist.all_reduce(logits)
        return logits

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if (logits := step()) is None:
                self.send_error(503, "The engine holds no whole version")
                return
            answer = {"pod": socket.gethostname(), "version": receiver.version}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer | {"logits": logits.tolist()}).encode() + b"\n")

    if rank == 0:
        server = HTTPServer((os.environ.get("HOST", "0.0.0.0"), 8000), Handler)
        server.timeout = 0.05
        while True:
            step()
            server.handle_request()
    while True:
        step()


if __name__ == "__main__":
    main()

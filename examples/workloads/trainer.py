"""A toy FSDP2 trainer, started with torchrun, that learns to count.

POST /step trains one step and publishes it. GET /checkpoint gives the last step's full weights.
"""

import json
import os
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kuberefit


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(65, 64)
        self.up = nn.Linear(64, 256, bias=False)
        self.down = nn.Linear(256, 65, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(self.embed(tokens)).relu())


class Trainer:
    def __init__(self) -> None:
        self.model = Model()
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.publisher = kuberefit.Publisher(self.model)
        self.version = 0
        self.checkpoint = b""

    def step(self) -> None:
        dist.barrier()  # The other ranks wait here until rank 0 gets a request.
        tokens = torch.arange(64)
        nn.functional.cross_entropy(self.model(tokens), tokens + 1).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.version += 1
        self.publisher.publish(self.version)

        # Only so that a reader can check the engines. A refit gathers nothing.
        full = {name: value.full_tensor() for name, value in self.model.state_dict().items()}
        self.checkpoint = safetensors.torch.save(full)


def serve(trainer: Trainer) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            trainer.step()
            self.reply(json.dumps({"version": trainer.version}).encode() + b"\n")

        def do_GET(self) -> None:
            self.reply(trainer.checkpoint)

        def reply(self, body: bytes) -> None:
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    HTTPServer((os.environ.get("HOST", "0.0.0.0"), 8000), Handler).serve_forever()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(days=30))
    torch.manual_seed(0)
    trainer = Trainer()
    if dist.get_rank() == 0:
        serve(trainer)
    while True:
        trainer.step()

"""Trainer and engine ranks in the test's own process, each attached to some pod's sidecar."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

import kuberefit
from kuberefit.inference.capture import capture
from kuberefit.inference.rank import EngineRank


def weights(version):
    return {"weight": torch.arange(64 * 32.0).reshape(64, 32) + 10_000 * version}


class Trainer:
    def __init__(self, pod, name="default"):
        self.version = 0
        self.publisher = kuberefit.Publisher(
            lambda: weights(self.version), name=name, rendezvous=pod.socket
        )

    def publish(self):
        self.version += 1
        self.publisher.publish(self.version)
        return self.version


class Engine:
    """It calls update() again and again while `polling` is set.

    Its loader does arithmetic, so it runs in every install. `on_install` can hold or break that.
    """

    def __init__(self, pod, polling=True, **options):
        self.model = torch.nn.Linear(32, 64, bias=False).requires_grad_(False)
        self.on_install = lambda: None
        self.polling, self._closed = threading.Event(), threading.Event()
        if polling:
            self.polling.set()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self.receiver = kuberefit.Receiver(
            self.model, load=self._load, rendezvous=pod.socket, **options
        )
        self._thread.start()

    def holds(self, version):
        expected = weights(version)["weight"].sqrt()
        return self.receiver.version == version and torch.equal(self.model.weight, expected)

    def close(self):
        self._closed.set()
        self.receiver.close()
        self._thread.join()

    def _load(self, pairs):
        for _, tensor in pairs:
            self.model.weight.copy_(tensor.sqrt())
            if type(tensor) is torch.Tensor and not tensor.is_meta:  # Not a capture's placeholder.
                self.on_install()

    def _poll(self):
        while not self._closed.wait(0.02):
            if self.polling.is_set():
                with suppress(kuberefit.RefitError):
                    self.receiver.update()


class ScriptedVllm(ThreadingHTTPServer):
    """A real rank behind vLLM's control routes. It installs only when it is told to."""

    def __init__(self, pod):
        super().__init__(("127.0.0.1", 0), Routes)
        self.calls = []
        self.model = torch.nn.Linear(32, 64, bias=False)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        self.rank = EngineRank(
            lambda catalog: capture(self.model, None, catalog),
            rendezvous=pod.socket,
            control=f"http://127.0.0.1:{self.server_port}",
        )

    def holds(self, version):
        return torch.equal(self.model.weight, weights(version)["weight"])

    def close(self):
        self.rank.close()
        self.shutdown()
        self.server_close()


class Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append(self.path)
        if self.path == "/update_weights":
            self.server.rank.update(json.loads(body)["update_info"]["version"], 60)
        self.do_GET()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"is_sleeping": false}')

    def log_message(self, *_):
        pass

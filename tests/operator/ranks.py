"""Trainer and engine ranks in the test's own process, each attached to some pod's sidecar."""

import threading
from contextlib import suppress
from pathlib import Path

import torch

import kuberefit
from kuberefit.engines.control import ControlSocket, ServerDriver
from kuberefit.inference.capture import capture
from kuberefit.inference.rank import EngineRank
from kuberefit.net import WHOLE
from kuberefit.net.protocol import control_url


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


class ScriptedVllm(ServerDriver):
    """A real rank behind the plugin's socket. It installs only when it is told to."""

    def __init__(self, pod):
        super().__init__()
        self.calls = []
        self.model = torch.nn.Linear(32, 64, bias=False)
        sidecar = Path(pod.socket.removeprefix("unix://"))
        self._socket = ControlSocket(self, path := sidecar.with_name("engine.sock"), sidecar)
        self.rank = EngineRank(
            lambda catalog: capture(self.model, None, catalog),
            rendezvous=pod.socket,
            control=control_url(str(path), follows=False),
        )

    def holds(self, version):
        return torch.equal(self.model.weight, weights(version)["weight"])

    def close(self):
        self.rank.close()
        self._socket.close()

    def _states(self, deadline):
        return [{WHOLE: True}]

    def _pause(self, plan, deadline):
        self.calls.append(("pause", plan.in_flight, plan.keep_kv))

    def _update(self, commit, plan, deadline):
        self.rank.update(commit.version, 60)

    def _resume(self, deadline):
        self.calls.append(("resume",))

"""A toy engine for many adapters, with the plugins' own driver behind their own socket."""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import torch

import kuberefit
from kuberefit.engines.adapters import AdapterSlots
from kuberefit.engines.base import Order
from kuberefit.engines.control import ControlSocket, ServerDriver
from kuberefit.net import WHOLE
from kuberefit.net.protocol import control_url
from tests.engines.test_engine import Repacking

LORA = {"peft_type": "LORA", "r": 2}


class Slots(AdapterSlots):
    def __init__(self):
        self.loaded = {}

    def check(self, adapter):
        if adapter.config["r"] > 8:
            raise kuberefit.UnsupportedReshard("The rank is too high.")

    def load(self, adapter):
        # As vLLM scales them in place.
        self.loaded[adapter.name] = {name: t.mul_(2) for name, t in adapter.tensors.items()}

    def unload(self, name):
        self.loaded.pop(name, None)


class Host(ServerDriver, ExitStack):
    """It has started on a checkpoint. `pauses` has the sets that each pause has installed."""

    def __init__(self, address, folder, name="toy", listens=True):
        ServerDriver.__init__(self)
        ExitStack.__init__(self)
        self.engine, self.slots = Repacking(initial_weights=True), Slots()
        self.engine.adapters = lambda: self.slots
        self.pauses, self.paused = [], False
        path = Path(folder, f"{name}.sock")
        self.enter_context(closing(ControlSocket(self, path, None)))
        control = control_url(str(path), follows=True) if listens else ""
        with patch.dict(os.environ, KUBEREFIT_RENDEZVOUS=address):
            self.engine.connect(group=name, rank=0, world_size=1, control=control)
        self.callback(self.engine.close)

    def serves(self, tenant):
        loaded = self.slots.loaded.get(tenant.name)
        return loaded is not None and torch.equal(loaded["lora_A"], 2 * tenant.tensor)

    def update(self, order):
        engine, installs, error = self.engine, self.engine.installs, ""
        try:
            engine.update(order)
        except kuberefit.RefitError as cause:
            error = str(cause)
        engine.conclude(order.weight_set, engine.outcome(error, engine.installs > installs))
        if error:
            raise kuberefit.InstallFailed(error)

    def _states(self, deadline):
        return [{WHOLE: not self.engine.incomplete}]

    def _pause(self, plan, deadline):
        self.pauses.append([])
        self.paused = True

    def _update(self, commit, plan, deadline):
        self.pauses[-1].append(commit.weight_set)
        self.update(Order(commit.version, deadline.left, commit.weight_set, **plan.flags))

    def _unload(self, names, deadline):
        self.engine.update(Order(remove=names))

    def _resume(self, deadline):
        self.paused = False


class Tenant:
    """The trainer of one adapter, or with no name of the base."""

    def __init__(self, address, name="default", config=LORA, **options):
        self.name, self.tensor, self.version = name, torch.zeros(4, 12), 0
        adapter = None if name == "default" else config
        weights = {"lora_A" if adapter else "layer.weight": self.tensor}
        self.publisher = kuberefit.Publisher(
            weights, name=name, adapter=adapter, rendezvous=address, **options
        )

    def publish(self):
        self.version += 1
        self.tensor.normal_()
        self.publisher.publish(self.version)

    def wait(self, timeout=60):
        return self.publisher.wait(self.version, timeout)

    def refit(self):
        self.publish()
        self.wait()
        return self

    def close(self):
        self.publisher.close()

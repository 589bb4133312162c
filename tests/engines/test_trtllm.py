"""The extension against a stand-in shaped after TensorRT-LLM's source, since that needs a GPU."""

import importlib
import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kuberefit


class Model(nn.Linear):
    def pre_reload_weights(self):
        self.steps.append("pre")

    def post_load_weights(self):
        self.steps.append("post")


class Mapper:
    config = None

    def init_model_and_config(self, model, config):
        self.model = model


class Loader:
    def __init__(self, model):
        self.weight_mapper = Mapper()
        self.weight_mapper.init_model_and_config(model, None)

    def reload(self, model, weights, allow_partial_loading):
        assert self.weight_mapper.model is model
        model.weight.data.copy_(weights["weight"][:2])


class Worker:
    def setup_engine(self):
        self.model = Model(3, 2, bias=False)
        self.steps = self.model.steps = []
        self.engine = SimpleNamespace(
            model_engine=SimpleNamespace(model=self.model, model_loader=Loader(self.model)),
            control_action=self._control_action,
            reset_prefix_cache=lambda: self.steps.append("reset"),
        )

    def sleep(self, tags):
        pass

    wakeup = sleep

    @contextmanager
    def _control_action(self, drain):
        self.steps.append(f"pause, drain={drain}")
        yield
        self.steps.append("resume")


@pytest.fixture
def worker(monkeypatch):
    own = SimpleNamespace(rlhf_utils=SimpleNamespace(WorkerExtension=type("Own", (), {})))
    monkeypatch.setitem(sys.modules, "tensorrt_llm.llmapi", own)
    extension = importlib.import_module("kuberefit.engines.trtllm").WorkerExtension
    assert not [name for name in dir(extension) if name[:2] != "__" and hasattr(Worker, name)]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with kuberefit.Rendezvous() as rendezvous:
            monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", rendezvous.address)
            worker = type("Extended", (Worker, extension), {})()
            worker.setup_engine()
            yield worker
            worker._kuberefit.close()
    finally:
        dist.destroy_process_group()


def test_a_version_goes_through_the_engines_own_loader_and_hooks(worker):
    weight = torch.randn(4, 3)
    order = {"kuberefit": json.dumps({"version": 1, "timeout": 30})}
    with kuberefit.Publisher({"weight": weight}) as publisher:
        publisher.publish(1)
        worker.update_weights(order)
        assert worker.steps == ["pause, drain=True", "pre", "post", "reset", "resume"]
        assert torch.equal(worker.model.weight, weight[:2])
        worker.sleep(["model"])
        worker.model.weight.data.zero_()
        worker.wakeup(["model"])
        worker.update_weights(order)
        assert torch.equal(worker.model.weight, weight[:2])

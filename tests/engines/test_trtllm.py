"""The extension against a stand-in shaped after TensorRT-LLM's source, since that needs a GPU."""

import importlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kuberefit
from kuberefit.engines.base import Engine
from tests.support.programs import ROOT

LLMAPI = SimpleNamespace(rlhf_utils=SimpleNamespace(WorkerExtension=type("Own", (), {})))
ORDER = {"kuberefit": json.dumps({"version": 1, "timeout": 60})}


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
    load_format = "AUTO"

    def setup_engine(self):
        self.model = Model(3, 2, bias=False)
        self.steps = self.model.steps = []
        self.engine = SimpleNamespace(
            model_engine=SimpleNamespace(
                model=self.model,
                model_loader=Loader(self.model),
                llm_args=SimpleNamespace(load_format=self.load_format),
            ),
            control_action=self._control_action,
            reset_prefix_cache=lambda: self.steps.append("reset"),
        )

    def sleep(self, tags):
        with self.engine.control_action(drain=True):
            self.steps.append("sleep or wake")

    wakeup = sleep

    @contextmanager
    def _control_action(self, drain):
        self.steps.append(f"pause, drain={drain}")
        yield
        self.steps.append("resume")


class WaitingWorker(Worker):
    """Once it is set up, every rank but the first waits in a broadcast for the first request."""

    def setup_engine(self):
        super().setup_engine()
        dist.barrier()
        if dist.get_rank():
            self.waiting = dist.broadcast(torch.zeros(100), 0, async_op=True)

    def pass_on_a_request(self):
        if dist.get_rank():
            self.waiting.wait()
        else:
            dist.broadcast(torch.ones(100), 0)


def extended(kind):
    extension = importlib.import_module("kuberefit.engines.trtllm").WorkerExtension
    assert not [name for name in dir(extension) if name[:2] != "__" and hasattr(kind, name)]
    return type("Extended", (kind, extension), {})()


def run_one_of_two_ranks(rank, store):
    sys.modules["tensorrt_llm.llmapi"] = LLMAPI
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    worker = extended(WaitingWorker)
    worker.setup_engine()
    worker.pass_on_a_request()
    worker.update_weights(ORDER)
    print(worker.model.weight.tolist())
    dist.barrier()
    worker._kuberefit.close()
    dist.destroy_process_group()


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm.llmapi", LLMAPI)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with kuberefit.Rendezvous() as rendezvous:
            monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", rendezvous.address)
            worker = extended(Worker)
            worker.setup_engine()
            yield worker
            worker._kuberefit.close()
    finally:
        dist.destroy_process_group()


def test_a_version_goes_through_the_engines_own_loader_and_hooks(worker):
    weight = torch.randn(4, 3)
    with kuberefit.Publisher({"weight": weight}) as publisher:
        publisher.publish(1)
        worker.update_weights(ORDER)
        assert worker.steps == ["pause, drain=True", "pre", "post", "reset", "resume"]
        assert torch.equal(worker.model.weight, weight[:2])
        worker.sleep(["model"])
        worker.model.weight.data.zero_()
        worker.wakeup(["model"])
        worker.update_weights(ORDER)
        assert torch.equal(worker.model.weight, weight[:2])


def test_the_loop_stays_stopped_from_a_failed_install_until_one_succeeds(worker):
    with kuberefit.Publisher({"weight": torch.randn(4, 3)}) as publisher:
        publisher.publish(1)
        worker.model.post_load_weights = lambda: 1 / 0
        with pytest.raises(kuberefit.InstallFailed, match="ZeroDivisionError"):
            worker.update_weights(ORDER)
        assert "resume" not in worker.steps
        del worker.model.post_load_weights
        worker.update_weights(ORDER)
    assert worker.steps == ["pause, drain=True", "pre", "pre", "post", "reset", "resume"]


def test_the_loop_stays_stopped_on_dummy_weights_also_through_a_sleep(monkeypatch, request):
    monkeypatch.setattr(Worker, "load_format", "DUMMY")
    worker = request.getfixturevalue("worker")
    worker.sleep(["kv_cache"])
    worker.wakeup(["kv_cache"])
    assert worker.steps == ["pause, drain=True", "sleep or wake", "sleep or wake"]
    with kuberefit.Publisher({"weight": torch.randn(4, 3)}) as publisher:
        publisher.publish(1)
        worker.update_weights(ORDER)
    assert worker.steps[3:] == ["pre", "post", "reset", "resume"]


def test_two_ranks_form_one_replica_while_the_engine_waits_in_a_collective(tmp_path):
    weight = torch.randn(4, 3)
    with ExitStack() as stack:
        address = stack.enter_context(kuberefit.Rendezvous()).address
        stack.enter_context(kuberefit.Publisher({"weight": weight}, rendezvous=address)).publish(1)
        ranks = []
        for rank in range(2):
            call = f"run_one_of_two_ranks({rank}, {str(tmp_path / 'store')!r})"
            variables = {
                "KUBEREFIT_RENDEZVOUS": address,
                "GLOO_SOCKET_IFNAME": "lo",
                # As on two hosts, each rank would give the group another name.
                "KUBEREFIT_ENGINE_URL": f"http://127.0.0.1:{8000 + rank}",
            }
            command = [sys.executable, "-c", f"from {__name__} import *; {call}"]
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in ranks:
            said = process.communicate(timeout=120)[0]
            assert process.returncode == 0
            assert str(weight[:2].tolist()) in said


def test_the_servers_key_goes_to_the_sidecar_in_the_control_url(monkeypatch, request):
    given = {}
    monkeypatch.setenv("KUBEREFIT_ENGINE_KEY", "a@b:c")
    monkeypatch.setattr(Engine, "connect", lambda _, **arguments: given.update(arguments))
    request.getfixturevalue("worker")
    assert given["control"] == "http://a%40b%3Ac@127.0.0.1:8000"

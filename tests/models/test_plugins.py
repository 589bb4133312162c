"""The engines' plugins hold an adapter to its base and its settings."""

import json
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn

from kuberefit import UnsupportedReshard
from kuberefit.agent.drivers import StillServing
from kuberefit.engines.adapters import Adapter, check_settings
from kuberefit.engines.base import Order, Outcome
from kuberefit.engines.bases import EngineBase, LinearPart
from kuberefit.inference.capture.bases import BaseCheck
from tests.engines.test_companions import Trainer, job, serve  # noqa: F401
from tests.engines.test_engine import Repacking
from tests.models.rig import published, tuned
from tests.refit.rig import WAIT, eventually
from tests.trainers.models import tiny

RANKS = 4


class UnquantizedMethod:
    def apply(self, layer, x, bias):
        return x @ layer.packed.flip(0)


def layer_of(matrices, inputs):
    layer = nn.Module()
    layer.packed = nn.Parameter(torch.cat(matrices).T.flip(0))
    layer.quant_method, layer.params_dtype = UnquantizedMethod(), torch.float32
    layer.output_partition_sizes = [len(matrix) for matrix in matrices]
    layer.output_size, layer.input_size = sum(layer.output_partition_sizes), inputs
    layer.input_size_per_partition = matrices[0].shape[1]
    return layer


class Split(EngineBase):
    """One of four ranks' first layer: q, k and v fused, each KV head on two ranks, o by columns."""

    def __init__(self, model, rank):
        own = model.model.layers[0].self_attn
        heads = [each.weight.chunk(2)[rank // 2] for each in (own.k_proj, own.v_proj)]
        qkv = layer_of([own.q_proj.weight.chunk(RANKS)[rank], *heads], 16)
        out = layer_of([own.o_proj.weight.chunk(RANKS, 1)[rank]], 16)
        places = {"q": (qkv, 0), "k": (qkv, 1), "v": (qkv, 2), "o": (out, None)}
        self._layers = {
            f"model.layers.0.self_attn.{name}_proj": LinearPart(*place, rank, RANKS)
            for name, place in places.items()
        }

    def linear(self, path):
        return self._layers.get(path)

    def parameters(self):
        return {}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("changed", ["q_proj", "k_proj", "v_proj", "o_proj"])
def test_each_rank_finds_its_part_of_a_fused_and_repacked_matrix(changed, transposed):
    trainer, same, other = tuned(target_modules=[changed]), tiny("llama"), tiny("llama")
    other.model.layers[0].self_attn.get_submodule(changed).weight.data.mul_(1.1)
    for layer in trainer.base_model.model.model.layers if transposed else ():
        weight = layer.self_attn.get_submodule(changed).base_layer.weight
        weight.data = weight.data.T
    catalog, _ = published(trainer, adapter="default")
    catalog = replace(catalog, adapter=json.dumps({"fan_in_fan_out": transposed}))
    for rank in range(RANKS):
        BaseCheck(catalog, Split(same, rank).reader(catalog))()
        with pytest.raises(UnsupportedReshard, match=changed):
            BaseCheck(catalog, Split(other, rank).reader(catalog))()


def test_a_setting_that_the_engine_is_not_known_to_follow_is_refused_until_the_user_allows_it():
    adapter = Adapter("math", peft.LoraConfig(use_rslora=True).to_dict() | {"use_novelty": 1}, {})
    with pytest.raises(UnsupportedReshard, match=r"'adapter_config\.use_novelty' in KUBEREFIT"):
        check_settings(adapter, ["use_rslora"], [])
    check_settings(adapter, ["use_rslora"], ["adapter_config.use_novelty"])


@pytest.mark.parametrize("adapter", [None, "default"])
def test_a_plugin_refuses_a_model_or_an_adapter_of_another_config(adapter):
    engine, trainer = Repacking(initial_weights=True), tuned()
    engine.hf_config = tiny("llama").config
    engine.hf_config.rms_norm_eps *= 10
    with pytest.raises(UnsupportedReshard, match="rms_norm_eps"):
        engine.capture(published(trainer, adapter=adapter)[0])


class WithANorm(EngineBase):
    """Takes the toy engine's only weight for a norm."""

    def __init__(self, server):
        self._server = server

    def linear(self, path):
        return None

    def parameters(self):
        return {"norm.weight": self._server.model.layer.weight}


@pytest.fixture
def pod(job, serve):  # noqa: F811
    """A server on dummy weights, and trainers of its base and of an adapter."""
    server, base, pauses = serve(), Trainer(job), []
    server.slots.base, server.paused = WithANorm(server), lambda: pauses.append(1)
    install = server.install_one

    def resume_after_a_refusal(*order):
        try:
            return install(*order)
        except UnsupportedReshard as refusal:
            raise StillServing(str(refusal)) from refusal

    server.install_one = resume_after_a_refusal
    model = nn.ModuleDict({"proj": nn.Linear(4, 4), "norm": nn.Linear(4, 6, bias=False)})
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["proj"]))
    adapter = job.publisher(model, name="math", adapter="default", transport="auto")

    def train_on(seed):
        base.tensor.copy_(torch.randn(4, 12, generator=torch.Generator().manual_seed(seed)))
        model.norm.weight.copy_(base.tensor[:, 6:].T)

    return SimpleNamespace(
        server=server, base=base.publisher, adapter=adapter, train_on=train_on, pauses=pauses
    )


def test_an_adapter_that_comes_first_waits_for_the_base_of_an_engine_on_dummy_weights(job, pod):  # noqa: F811
    pod.train_on(1)
    pod.adapter.publish(1)
    job.client.wait(1, WAIT, state="staged", name="math")
    pod.base.publish(1)
    pod.adapter.wait(1, WAIT)
    assert "math" in pod.server.slots.loaded and len(pod.pauses) == 2


def test_an_adapter_on_another_base_is_refused_and_then_served_once_that_base_has_come(job, pod):  # noqa: F811
    pod.train_on(1)
    pod.base.publish(1)
    pod.base.wait(1, WAIT)
    pod.train_on(2)
    pod.adapter.publish(1)
    with pytest.raises(UnsupportedReshard, match=r"another base.*norm\.weight"):
        pod.adapter.wait(1, WAIT)
    assert not pod.server.slots.loaded
    eventually(lambda: pod.server.pod.ready)
    pod.base.publish(2)
    eventually(lambda: "math" in pod.server.slots.loaded)


def serve_both(pod):
    pod.train_on(1)
    for trainer in (pod.base, pod.adapter):
        trainer.publish(1)
        trainer.wait(1, WAIT)


@pytest.mark.parametrize("remedy", ["the adapter follows", "the base goes back"])
def test_an_adapter_whose_base_is_replaced_is_withdrawn_until_the_two_fit_again(job, pod, remedy):  # noqa: F811
    serve_both(pod)
    pod.base.publish(2)
    pod.base.wait(2, WAIT)
    assert not pod.server.withdrawn and pod.server.version("math") == 1

    pod.train_on(2)
    pod.base.publish(3)
    pod.base.wait(3, WAIT)
    assert "another base" in pod.server.withdrawn["math"]
    eventually(lambda: job.client.status().weight_sets["math"].replicas[0].state == "failed")
    with pytest.raises(UnsupportedReshard, match=r"another base.*norm\.weight"):
        pod.adapter.wait(1, WAIT)
    assert pod.server.pod.ready

    if remedy == "the adapter follows":
        pod.adapter.publish(2)
    else:
        pod.train_on(1)
        pod.base.publish(4)
    eventually(lambda: pod.server.version("math") and not pod.server.withdrawn)
    job.set_policy(engine="vllm", manual_install=True)
    eventually(lambda: job.client.status().weight_sets["math"].replicas[0].ready)
    pod.server.forget("math")
    eventually(lambda: not pod.server.pod.ready)


def test_the_served_adapter_is_withdrawn_though_a_staged_one_fits_the_new_base(job, pod):  # noqa: F811
    serve_both(pod)
    job.set_policy(engine="vllm", manual_install=True)
    pod.train_on(2)
    for name, trainer in (("math", pod.adapter), ("default", pod.base)):
        trainer.publish(2)
        job.client.wait(2, WAIT, state="staged", name=name)
    pod.server.update(Order(2, WAIT))
    assert "math" in pod.server.withdrawn
    pod.server.update(Order(2, WAIT, "math"))
    assert not pod.server.withdrawn


def test_an_adapter_that_another_rank_has_withdrawn_is_withdrawn_on_all(job, pod):  # noqa: F811
    serve_both(pod)
    job.set_policy(engine="vllm", manual_install=True)
    pod.server.install_one = lambda *_: 0.0
    ranks = Outcome("", True), Outcome("", True, ["math"])
    pod.server.conclude("", Outcome.of_all(ranks))
    assert "math" in pod.server.withdrawn and pod.server.version("math") is None

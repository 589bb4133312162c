"""All that was trained arrives with its meaning, or the version is refused before any write."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from kuberefit import IncompleteRefit, UnsupportedReshard
from tests.capture.public import Job, same
from tests.capture.rig import Staged, model_of, poison, version
from tests.capture.test_faults import refused

FP8 = torch.float8_e4m3fn


@pytest.fixture
def job():
    with Job() as job:
        yield job


def stack(*numbers, bias=True):
    layers = nn.ModuleDict({str(number): nn.Linear(2, 2, bias) for number in numbers})
    return poison(nn.ModuleDict({"layers": layers}))


class Skipping(nn.ModuleDict):
    """Passes over what it has no place for, as the engines' own loaders do."""

    def load_weights(self, weights):
        own = dict(self.named_parameters())
        for name, weight in weights:
            if name in own:
                own[name].data.copy_(weight)


def tensors_for(model):
    return version(1, {name: tensor.shape for name, tensor in model.state_dict().items()})


def holds(model, tensors):
    return all(same(tensor, tensors[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("engine", "dropped"),
    [(lambda: stack(0), "layers.1.*"), (lambda: stack(0, 1, bias=False), "*.bias")],
    ids=["a layer", "the biases"],
)
def test_tensors_with_no_place_are_refused_until_they_are_ignored(job, engine, dropped):
    tensors = tensors_for(stack(0, 1))
    refused(job, engine(), None, tensors, UnsupportedReshard, r"no place for 2 .*1\.bias.*ignore=")
    job.update(job.receiver(model := engine(), ignore=dropped))
    assert holds(model, tensors)


@pytest.mark.parametrize("steered", [False, True], ids=["copied", "steered by values"])
def test_what_the_environment_ignores_is_neither_pulled_nor_loaded(job, monkeypatch, steered):
    monkeypatch.setenv("KUBEREFIT_IGNORE", "value_head.*, layers.1.*")
    model, tensors = stack(0), tensors_for(stack(0, 1))

    def load(weights):
        for name, weight in weights:
            if not steered or weight.isfinite().all():
                model.get_parameter(name).data.copy_(weight)

    assert job.refit(job.receiver(model, load), tensors).wire_bytes == 24
    assert holds(model, tensors)


@pytest.mark.parametrize(
    "spare", ["mtp.fc.weight", "layers.1.eh_proj.weight", "layers.0.rotary_emb.inv_freq", "mask"]
)
def test_a_draft_layer_or_a_constant_that_the_engine_lacks_needs_no_argument(job, spare):
    model = stack(0)
    model.config = SimpleNamespace(num_hidden_layers=1, num_nextn_predict_layers=1)
    model._keys_to_ignore_on_load_unexpected = ["mask$"]
    tensors = tensors_for(model) | {spare: torch.ones(2)}
    job.refit(job.receiver(model), tensors)
    assert holds(model, tensors)


@pytest.mark.parametrize("kind", [nn.ModuleDict, Skipping])
def test_the_stages_of_a_pipeline_must_have_a_place_for_each_tensor_between_them(job, kind):
    stages = [kind(stack(0)), kind(stack(2))]
    ranks = [job.receiver(m, group="g", rank=n, world_size=2) for n, m in enumerate(stages)]
    job.publish(tensors := tensors_for(stack(0, 2)))
    with ThreadPoolExecutor() as pool:
        list(pool.map(job.update, ranks))
        assert all(holds(stage, tensors) for stage in stages)
        job.publish(tensors_for(stack(0, 1, 2)))
        for update in [pool.submit(job.update, rank) for rank in ranks]:
            with pytest.raises(UnsupportedReshard, match=r"place for layers\.1\.weight"):
                update.result()
    assert [rank.version for rank in ranks] == [1, 1]


@pytest.mark.parametrize(
    ("engine", "dropped"),
    [(lambda: stack(0), "layers.1.*"), (lambda: stack(0, 1, bias=False), "*.bias")],
    ids=["a layer", "the biases"],
)
@pytest.mark.parametrize("given", [False, True], ids=["load_weights", "load="])
def test_what_a_loader_skips_is_refused_until_it_is_ignored(job, engine, dropped, given):
    tensors, model = tensors_for(stack(0, 1)), Skipping(engine())
    load = model.load_weights if given else None
    refused(job, model, load, tensors, UnsupportedReshard, r"no place for 2 .*1\.bias.*ignore=")
    job.update(job.receiver(model, load=load, ignore=dropped))
    assert holds(model, tensors)


@pytest.mark.parametrize(
    "spare",
    [
        "layers.1.weight",
        "layers.0.experts.7.weight",
        "layers.0.attn.bias",
        "lm_head.weight",
        "vision_tower.layers.1.weight",
        "talker.layers.0.weight",
    ],
    ids=["a draft", "an expert", "a mask", "a head", "a tower's last layer", "a tower"],
)
def test_a_models_own_loader_may_skip_what_engines_leave_out_on_purpose(spare):
    model = Skipping({**stack(0), "vision_tower": stack(0)})
    model.config = SimpleNamespace(num_hidden_layers=1, num_mtp_modules=1)
    tensors = tensors_for(model) | {spare: torch.ones(2)}
    Staged(model, None, tensors, whole=True).install(tensors)
    assert holds(model, tensors)


def with_buffers():
    model = model_of(weight=(4,))
    model.register_buffer("correction", torch.zeros(4))
    model.register_buffer("cache", torch.zeros(4), persistent=False)
    return model


def test_a_persistent_buffer_with_no_source_is_refused_until_it_is_frozen(job):
    tensors = {"weight": torch.ones(4)}
    refused(job, with_buffers(), None, tensors, IncompleteRefit, r"stale: correction\. .*frozen=")
    job.update(job.receiver(model := with_buffers(), frozen="correction"))
    assert same(model.weight, tensors["weight"])


def test_a_receiver_takes_what_is_frozen_from_the_environment_too(job, monkeypatch):
    monkeypatch.setenv("KUBEREFIT_FROZEN", "cache, correction")
    job.refit(job.receiver(model := with_buffers()), tensors := {"weight": torch.ones(4)})
    assert same(model.weight, tensors["weight"])
    with pytest.raises(IncompleteRefit, match="correction"):
        job.update(job.receiver(with_buffers(), frozen=[]))


def test_a_buffer_of_which_the_loader_writes_only_a_part_is_refused():
    model = with_buffers()

    def load(weights):
        model.weight.copy_(weights["weight"])
        model.correction[:2].copy_(weights["correction"])

    with pytest.raises(IncompleteRefit, match="stale: correction"):
        Staged(model, load, version(1, {"weight": (4,), "correction": (2,)}))


class Packed(nn.Module):
    """Holds its scales as bitsandbytes does."""

    def __init__(self):
        super().__init__()
        self.weight = model_of(torch.uint8, p=(8, 1)).p
        self.weight.state = SimpleNamespace(absmax=torch.zeros(2))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = self.weight.state.absmax


PACKED = {"weight": ((8, 1), torch.uint8), "weight.absmax": (2,)}


@pytest.mark.parametrize(
    ("names", "error"), [(PACKED, UnsupportedReshard), (["weight"], IncompleteRefit)]
)
def test_codes_are_refused_while_scales_outside_the_parameters_would_stay(names, error):
    with pytest.raises(error, match=r"weight\.absmax.*load="):
        Staged(Packed(), None, version(1, {name: PACKED[name] for name in names}))


def test_a_loader_may_write_scales_outside_the_parameters(job):
    model = Packed()

    def load(weights):
        model.weight.data.copy_(weights["weight"])
        model.weight.state.absmax.copy_(weights["weight.absmax"])

    receiver = job.receiver(model, load)
    for number in (1, 2):
        job.refit(receiver, tensors := version(number, PACKED))
        assert holds(model, tensors)


def test_codes_are_refused_while_a_scale_that_is_a_plain_attribute_would_stay():
    model = model_of(torch.int8, weight=(4,))
    model.scale = torch.ones(())
    with pytest.raises(IncompleteRefit, match="stale: scale"):
        Staged(model, None, version(1, {"weight": (4,)}, torch.int8))


def quantised(dtype):
    model = model_of(dtype, weight=(4, 4))
    model.weight_scale = model_of(p=(1,)).p
    return model


WRITES = {
    "copied": lambda p, w: p.copy_(w),
    "assigned": lambda p, w: setattr(p, "data", w.to(p.dtype)),
    "steered by values": lambda p, w: w.isfinite().all() and p.copy_(w),
}


@pytest.mark.parametrize("dtype", [FP8, torch.int8, torch.uint8, torch.int32], ids=str)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_floats_are_refused_for_a_quantised_parameter_though_its_scale_is_frozen(dtype, write):
    model, tensors = quantised(dtype), version(1, {"weight": (4, 4)}, torch.bfloat16)

    def load(weights):
        write(model.weight, weights["weight"])

    with pytest.raises(UnsupportedReshard, match=r"no scaling, for 1 tensor: weight\. .*quantize="):
        Staged(model, load, tensors, frozen="*_scale").install(tensors)


def test_the_publishers_cast_makes_no_codes_but_its_conversion_may():
    weights = version(1, {"weight": (4, 4)})

    def convert(tensors):
        scale = tensors["weight"].abs().amax().view(1) / 448
        return {"weight": (tensors["weight"] / scale).to(FP8), "weight_scale": scale}

    with Job(ranks=0) as job:
        job.publisher(weights, 0, 1, dtype=FP8).publish(1)
        with pytest.raises(UnsupportedReshard, match="dtype= makes codes of 1 tensor: weight"):
            job.receiver(quantised(FP8), frozen="*_scale").update(1, 120)
    with Job(ranks=0) as job:
        job.publisher(weights, 0, 1, convert=convert).publish(1)
        job.receiver(model := quantised(FP8)).update(1, 120)
    assert holds(model, convert(weights))

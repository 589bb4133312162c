"""The warm route, on a stand-in engine with the kinds of post-load steps that real ones have."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import kuberefit
from kuberefit.engines.base import Order
from kuberefit.errors import InstallFailed
from kuberefit.inference.layouts.learner import learn
from kuberefit.inference.layouts.probes import Source
from tests.engines import repacks
from tests.engines.repacks import BF16, FP8, StandIn

MAPPED = [
    repacks.nothing,
    repacks.transpose_the_view,
    repacks.interleave_halves,
    repacks.pad_and_tile,
    repacks.shuffle_nibbles,
    repacks.recode_scales,
    repacks.wrap_for_a_kernel,
    repacks.keep_in_a_closure,
    repacks.cast_the_bias,
    repacks.derive_alphas,
]
UNMAPPED = {
    repacks.requantise: "computes scale",
    repacks.quantise: "computes scale",
    repacks.scale_by_the_largest: "scale",
    repacks.swap_single_bits: "less than a nibble",
    repacks.add_a_sum: "computes sums",
    repacks.append_a_checksum: "does more than rearrange weight",
    repacks.cut_what_is_small: "changes weight for some values",
    repacks.refuse_probes: "These are no weights",
}


def bits(value):
    if isinstance(value, float):
        return value
    flat = value.detach().contiguous().view(-1)
    return value.shape, value.dtype, flat.view(torch.uint8).numpy().tobytes()


class Job:
    """A trainer and a stand-in, which must equal a cold load at its old addresses."""

    def __init__(self, publisher, weights, engine_type, steps):
        self.publisher, self.weights, self.steps = publisher, weights, steps
        self.random, self.version = torch.Generator().manual_seed(1), 0
        self.engine = engine = engine_type(steps)
        for path, module in engine.model.named_modules():
            for name, like in engine.blueprint(module).items():
                shape = engine.unpadded(module).get(name, like.shape)
                weights[f"{path}.{name}"] = self.draw(name, shape, like.dtype)
        self.addresses = self._addresses()
        engine.connect(group="toy", rank=0, world_size=1, control="")

    def draw(self, name, shape, dtype):
        if not dtype.is_floating_point:
            data = torch.randint(
                256, (*shape[:-1], shape[-1] * dtype.itemsize), generator=self.random
            )
            return data.byte().view(dtype)
        if dtype == FP8:
            return (torch.rand(shape, generator=self.random) * 800 - 400).to(FP8)
        values = torch.randn(shape, generator=self.random)
        return (values.mul(3).round().exp2() if name in ("scale", "gain") else values).to(dtype)

    def train(self, *names):
        """Change a few elements of the tensors with those names."""
        for name, tensor in self.weights.items():
            if (last := name.rpartition(".")[2]) in names:
                new = self.draw(last, tensor.shape, tensor.dtype)
                tensor.view(-1)[self.version % 3 :: 199] = new.view(-1)[self.version % 3 :: 199]

    def refit(self, *names):
        self.train(*names or ("weight", "scale", "bias"))
        self.version += 1
        self.publisher.publish(self.version)
        return self.install()

    def install(self):
        self.engine.stepped.clear()
        refit = self.engine._ranks[""].update(self.version, 30, None)
        cold, served = type(self.engine)(self.steps, self.weights).served(), self.engine.served()
        assert cold.keys() == served.keys()
        assert not [name for name in cold if bits(cold[name]) != bits(served[name])]
        assert self._addresses() == self.addresses
        return refit

    def _addresses(self):
        served = self.engine.served().items()
        return {name: each.data_ptr() for name, each in served if isinstance(each, torch.Tensor)}


@pytest.fixture
def start(monkeypatch):
    jobs, weights = [], {}

    def start(*steps, engine=StandIn, stable_scales=False, more=()):
        weights.update(more)
        if stable_scales:
            capture = engine.capture
            stable = lambda self, catalog, name: capture(  # noqa: E731
                self, replace(catalog, stable_scales=True), name
            )
            monkeypatch.setattr(engine, "capture", stable)
        jobs.append(Job(publisher, weights, engine, steps))
        jobs[-1].refit()
        return jobs[-1]

    with kuberefit.Rendezvous() as rendezvous:
        monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", rendezvous.address)
        with kuberefit.Publisher(lambda: weights, delta=True) as publisher:
            yield start
            for job in jobs:
                job.engine.close()


@pytest.mark.parametrize("step", MAPPED, ids=lambda step: step.__name__)
def test_a_rearranged_module_takes_patches_and_its_step_never_runs_again(start, step):
    job = start(step, step)
    assert not job.engine.unmapped
    for _ in range(2):
        refit = job.refit()
        assert refit.patched_bytes >= 0.98 * refit.needed_bytes
        assert job.engine.reloads == 1 and not job.engine.stepped


@pytest.mark.parametrize("step", UNMAPPED, ids=lambda step: step.__name__)
def test_a_step_that_depends_on_values_runs_alone_and_the_status_says_why(start, step):
    job = start(repacks.interleave_halves, step)
    refit = job.refit()
    assert job.engine.reloads == 1 and job.engine.stepped == [step]
    assert refit.patched_bytes == job.weights["layers.0.weight"].nbytes
    assert refit.rewrite_reason.startswith("layers.1 takes the engine's own path")
    assert UNMAPPED[step] in refit.rewrite_reason


def test_modules_of_one_kind_are_probed_once(start):
    probes = len(start(*[repacks.pad_and_tile] * 20).engine.stepped)
    assert 0 < probes < 12


def test_a_requantiser_is_mapped_where_the_trainer_has_stable_scales(start):
    job = start(repacks.requantise, stable_scales=True)
    assert not job.engine.unmapped
    job.refit()
    assert not job.engine.stepped


def test_a_scale_unlike_those_that_were_probed_goes_through_the_step(start):
    job = start(repacks.requantise, stable_scales=True)
    job.weights["layers.0.scale"][0, 0] = 0.3
    job.refit("weight")
    job.refit("weight")
    assert job.engine.reloads == 1 and "layers.0" in job.engine.unmapped


def test_a_step_runs_again_only_when_what_it_derives_from_has_changed(start):
    job = start(repacks.derive_alphas, repacks.derive_alphas)
    job.weights["layers.1.gain"] *= 3
    assert "layers.1 takes" in job.refit().rewrite_reason
    assert len(job.engine.stepped) == 1
    refit = job.refit()
    assert refit.patched_bytes >= 0.98 * refit.needed_bytes
    assert job.engine.reloads == 1 and not job.engine.stepped


@pytest.mark.parametrize("seed", range(20))
def test_the_largest_of_two_scales_is_never_taken_for_one_of_them(seed, monkeypatch):
    class Reseeded(torch.Generator):
        def manual_seed(self, _):
            return super().manual_seed(seed)

    monkeypatch.setattr(torch, "Generator", Reseeded)
    gain = Source(torch.zeros(2), [np.arange(2)], torch.ones(2))
    step = lambda values: ({"largest": values["gain"].max().repeat(2)}, {})  # noqa: E731
    layout = learn(step, {"gain": gain}, stable_scales=False)
    assert (layout.gathers, layout.derived, layout.triggers) == ([], ("largest",), {"gain"})


def test_a_step_that_refuses_random_scales_is_mapped_for_the_real_ones(start):
    job = start(repacks.check_the_gain)
    assert job.refit().patched_bytes and not job.engine.stepped
    job.weights["layers.0.gain"] *= 2
    job.refit()
    assert job.engine.stepped == [repacks.check_the_gain]
    assert job.refit().patched_bytes and not job.engine.stepped


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (repacks.pad_and_tile, "weight"),
        (repacks.cast_the_bias, "bias"),
        (repacks.derive_alphas, "kernel.alphas"),
    ],
)
def test_what_something_else_has_written_is_mended(start, step, name):
    job = start(step)
    job.engine.served()[f"layers.0.{name}"].fill_(7)
    job.refit("weight")
    job.refit()
    assert job.engine.reloads == 1 and not job.engine.unmapped


class Padded(StandIn):
    """Its loader leaves the end of each row, which a cold start has filled with threes."""

    def build(self, steps):
        model = super().build(steps)
        for parameter in model.parameters():
            parameter.fill_(3)
        return model

    def unpadded(self, module):
        return {"weight": (3, 32, 32)} if isinstance(module, repacks.Layer) else {}

    def fill(self, module, name, data):
        data.fill_(3)


def drop_the_padding(layer):
    repacks.put(layer, weight=layer.weight[..., :32].mT.contiguous())


def test_padding_keeps_what_a_cold_start_has(start):
    job = start(repacks.interleave_halves, drop_the_padding, repacks.add_a_sum, engine=Padded)
    job.refit()
    assert list(job.engine.unmapped) == ["layers.2"] and job.engine.reloads == 1


class Hooked(StandIn):
    """Derives one tensor from a weight before the steps, and one after them."""

    def before_steps(self):
        self.model.early = self.model.layers[0].weight[0] * 2

    def feeds_derived(self, module):
        return module is self.model.layers[0]

    def after_steps(self):
        self.model.late = self.model.layers[1].weight[0] * 2


@pytest.mark.parametrize(
    ("first", "mapped"), [(repacks.transpose_the_view, True), (repacks.pad_and_tile, False)]
)
def test_the_models_hooks_find_each_module_in_the_form_that_they_expect(start, first, mapped):
    job = start(first, repacks.interleave_halves, engine=Hooked)
    job.refit()
    assert job.engine.reloads == 1 and job.engine.stepped == [first] * (not mapped)


class Rescaling(StandIn):
    def after_steps(self):
        self.model.layers[1].weight.mul_(2)


def test_a_module_that_a_hook_changes_in_place_takes_its_own_path(start):
    job = start(repacks.nothing, repacks.nothing, repacks.interleave_halves, engine=Rescaling)
    assert "hooks change it" in job.refit().rewrite_reason
    assert job.engine.stepped == [repacks.nothing]


KEPT_ELSEWHERE = {}


def keep_elsewhere(layer):
    KEPT_ELSEWHERE[layer] = layer.weight.flip(0)


def test_a_step_that_hides_a_copy_is_run_at_each_install(start):
    job = start(keep_elsewhere)
    assert "keeps a copy" in job.refit().rewrite_reason
    kept = KEPT_ELSEWHERE[job.engine.model.layers[0]]
    KEPT_ELSEWHERE.clear()
    assert torch.equal(kept, job.weights["layers.0.weight"].flip(0))


def read_a_neighbour(layer):
    layer.borrowed = layer.neighbours[0].weight[0] * 2


class Neighbourly(StandIn):
    def build(self, steps):
        model = super().build(steps)
        model.layers[1].neighbours = [model.layers[0]]
        return model


def test_a_step_that_reads_another_module_is_run_at_each_install(start):
    job = start(repacks.interleave_halves, read_a_neighbour, engine=Neighbourly)
    assert "another module's weights" in job.refit().rewrite_reason


class Absorbing(StandIn):
    """Has a module that the loader does not write, whose step reads a layer, as MLA's does."""

    def build(self, steps):
        model = super().build(steps)
        model.attention = nn.Module()
        model.attention.projections = [model.layers[0]]
        model.attention.step = lambda m: setattr(m, "absorbed", m.projections[0].weight[0] * 2)
        return model

    def post_load_steps(self):
        return super().post_load_steps() | {self.model.attention: "attention"}

    def process(self):
        super().process()
        self.model.attention.step(self.model.attention)


def test_the_step_of_a_module_that_is_not_loaded_runs_too(start):
    start(repacks.nothing, engine=Absorbing).refit()


def read_a_neighbours_kernel(layer):
    layer.borrowed = layer.neighbours[0].method.kernel.weight[0] * 2


def read_a_neighbours_sums(layer):
    layer.borrowed = layer.neighbours[0].sums * 2


@pytest.mark.parametrize(
    "steps",
    [
        (repacks.wrap_for_a_kernel, read_a_neighbours_kernel),
        (repacks.add_a_sum, read_a_neighbours_sums),
    ],
)
def test_a_step_may_read_what_another_step_has_made(start, steps):
    start(*steps, engine=Neighbourly).refit()


class Mistaken(StandIn):
    """Says that all its layers are of one kind."""

    def post_load_steps(self):
        return dict.fromkeys(self.model.layers)


def test_a_module_that_is_unlike_the_probed_one_is_found_out(start):
    job = start(repacks.nothing, repacks.interleave_halves, engine=Mistaken)
    job.refit()
    job.refit()
    assert job.engine.stepped == [repacks.interleave_halves] and job.engine.reloads == 2


class Forgetful(StandIn):
    def run_step(self, module):
        pass


class Failing(StandIn):
    def run_step(self, module):
        raise RuntimeError("No step runs alone.")


@pytest.mark.parametrize(("engine", "why"), [(Forgetful, "another"), (Failing, "No step runs")])
def test_steps_that_do_not_do_alone_what_a_reload_does_leave_only_the_reload(start, engine, why):
    job = start(repacks.interleave_halves, engine=engine)
    for _ in range(2):
        reason = job.refit().rewrite_reason
        assert "reloads the whole model" in reason and why in reason


class Computing(repacks.Model):
    def load_weights(self, weights):
        super().load_weights((n, -w if n == "layers.0.weight" else w) for n, w in weights)


class WithAComputingLoader(StandIn):
    def build(self, steps):
        return Computing(steps)


def test_a_loader_that_computes_is_run_for_that_module_alone(start):
    job = start(repacks.pad_and_tile, repacks.interleave_halves, engine=WithAComputingLoader)
    assert "the loader computes on its weight" in job.refit().rewrite_reason
    assert job.engine.stepped == [repacks.pad_and_tile] and job.engine.reloads == 1


def test_after_a_sleep_one_reload_brings_back_the_warm_route_with_no_probe(start):
    job = start(repacks.derive_alphas, repacks.shuffle_nibbles)
    first = job.weights["layers.0.gain"].clone()
    job.engine.sleep()
    for tensor in job.engine.model.parameters():
        tensor.zero_()
    job.engine.wake()
    job.weights["layers.0.gain"] *= 3
    job.refit()
    assert job.engine.reloads == 2 and not job.engine.stepped
    # The shadow still has this value, from before the sleep.
    job.weights["layers.0.gain"].copy_(first)
    job.refit()
    job.refit()
    assert job.engine.reloads == 2 and not job.engine.stepped


def test_a_weight_that_the_engine_has_moved_is_never_patched_in_its_old_place(start):
    job = start(repacks.wrap_for_a_kernel)
    kernel = job.engine.model.layers[0].method.kernel
    kernel.weight = kernel.weight.clone()
    job.addresses = job._addresses()
    for _ in range(3):
        refit = job.refit()
    assert refit.patched_bytes == refit.needed_bytes


def test_a_kernel_that_the_engine_has_replaced_is_never_patched_in_its_place(start):
    job = start(repacks.wrap_for_a_kernel)
    method = job.engine.model.layers[0].method
    method.kernel = type(method.kernel)(weight=method.kernel.weight.clone())
    job.addresses = job._addresses()
    job.refit()


class Asking(repacks.Model):
    def load_weights(self, weights):
        for name, source in weights:
            if name.endswith("gain") and not source > 0:
                raise ValueError("A gain must be positive.")
            super().load_weights([(name, source)])


class WithAnAskingLoader(StandIn):
    def build(self, steps):
        return Asking(steps)

    def __init__(self, steps, weights=None):
        super().__init__(steps, weights)
        self.in_place = True


def test_a_loaders_questions_are_checked_on_the_twin(start):
    job = start(repacks.flatten, engine=WithAnAskingLoader)
    job.weights["layers.0.gain"] *= 2
    assert job.refit().patched_bytes


class Masking(repacks.Model):
    def __init__(self, steps):
        super().__init__(steps)
        self.layers[0].register_buffer("offsets", torch.zeros(64, dtype=BF16))

    def load_weights(self, weights):
        for name, source in weights:
            tensor = getattr(self.layers[0], name.rpartition(".")[2]).copy_(source)
            if name.endswith("offsets"):
                tensor[0].zero_()


class WithAMaskingLoader(StandIn):
    def build(self, steps):
        return Masking(steps)


def test_a_fill_that_follows_a_copy_into_a_buffer_is_done_again(start):
    offsets = {"layers.0.offsets": torch.ones(64, dtype=BF16)}
    start(repacks.nothing, engine=WithAMaskingLoader, more=offsets).refit()


def test_a_new_placement_is_learned_again(start):
    job = start(repacks.interleave_halves)
    job.engine.placement = lambda: "moved"
    job.refit()
    assert job.engine.reloads == 2 and job.engine.stepped
    assert job.refit().patched_bytes


def test_a_warm_install_that_moves_a_tensor_fails_and_a_reload_follows(start, monkeypatch):
    job = start(repacks.interleave_halves)
    layer, shorter = job.engine.model.layers[0], nn.Parameter(torch.zeros(1, dtype=BF16))
    with monkeypatch.context() as patch, pytest.raises(InstallFailed, match="cannot be put back"):
        patch.setattr(job.engine, "after_steps", lambda: setattr(layer, "weight", shorter))
        job.refit()
    job.install()
    assert job.engine.reloads == 2


def test_an_engine_that_is_not_intact_reloads(start):
    job = start(repacks.interleave_halves)
    job.engine.intact = lambda: False
    job.engine.model.layers[0].weight.zero_()
    job.train("weight")
    job.publisher.publish(2)
    job.engine.update(Order(2, 30))
    assert job.engine.reloads == 2

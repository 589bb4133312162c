"""What the plugins share, on a toy engine that repacks and quantises as the real ones do."""

import importlib.metadata
import mmap
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import kuberefit
from kuberefit.engines.base import Engine, Order, Outcome
from kuberefit.engines.model import replace_repacked
from kuberefit.engines.plugins import register_vllm
from kuberefit.engines.twin import blank, own_parameters
from kuberefit.errors import IncompleteRefit, InstallFailed, RefitError, UnsupportedReshard
from tests.capture.rig import page_faults
from tests.refit.rig import eventually


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4, 6), torch.nan), requires_grad=False)
        self.weight.weight_loader = self.load_half

    def load_half(self, parameter, source):
        parameter.copy_(source[:, 6:])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def load_weights(self, weights):
        for name, source in weights:
            parameter = self.get_parameter(name)
            parameter.weight_loader(parameter, source)


class Toy(Engine):
    def __init__(self, initial_weights=False):
        super().__init__(Model(), initial_weights=initial_weights)
        self._blueprint = {
            module: {name: blank(like) for name, like in own_parameters(module).items()}
            for module in self.model.modules()
        }
        self.process()

    def blueprint(self, module):
        return self._blueprint[module]


class Repacking(Toy):
    """Transposes within the parameter's own memory."""

    def process(self):
        weight = self.model.layer.weight
        weight.data = weight.view(6, 4).copy_(weight.T.clone())

    @contextmanager
    def reloading(self):
        weight = self.model.layer.weight
        weight.data = weight.view(4, 6)
        yield
        self.process()

    def expected(self, source):
        return {"layer.weight": source[:, 6:].T}


class Quantising(Toy):
    """Replaces the parameter with a smaller one that has no loader, and adds a scale."""

    def process(self):
        for name, value in self._quantise(self.model.layer.weight).items():
            setattr(self.model.layer, name, nn.Parameter(value, requires_grad=False))

    @contextmanager
    def reloading(self):
        replace_repacked(self.model, self.blueprint)
        yield
        self.process()

    def expected(self, source):
        return {f"layer.{name}": value for name, value in self._quantise(source[:, 6:]).items()}

    def _quantise(self, weight):
        scale = weight.abs().max() / 127
        return {"weight": (weight / scale).round().to(torch.int8), "scale": scale}


class Job:
    def __init__(self, engine, publisher, weights):
        self.engine, self.publisher, self.weights = engine, publisher, weights

    def publish(self, version):
        self.weights["layer.weight"] = torch.randn(4, 12)
        self.publisher.publish(version)

    def state(self):
        return {name: value.tolist() for name, value in self.engine.model.named_parameters()}

    def holds_the_last_version(self):
        expected = self.engine.expected(self.weights["layer.weight"])
        return self.state() == {name: value.tolist() for name, value in expected.items()}


@pytest.fixture
def start(monkeypatch):
    engines, weights = [], {}

    def start(engine):
        engines.append(engine)
        engine.connect(group="toy", rank=0, world_size=1, control="")
        return Job(engine, publisher, weights)

    with kuberefit.Rendezvous() as rendezvous:
        monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", rendezvous.address)
        with kuberefit.Publisher(lambda: weights) as publisher:
            yield start
            for engine in engines:
                engine.close()


@pytest.mark.parametrize(("kind", "in_place"), [(Repacking, True), (Quantising, False)])
def test_three_refits_are_exact_at_the_same_addresses(start, kind, in_place):
    job = start(kind())
    addresses = [parameter.data_ptr() for parameter in job.engine.model.parameters()]
    for version in (1, 2, 3):
        job.publish(version)
        job.engine.update(Order(version, 30))
        assert job.holds_the_last_version()
    assert [parameter.data_ptr() for parameter in job.engine.model.parameters()] == addresses
    assert job.engine.in_place == in_place


def test_parameters_that_were_reallocated_still_take_each_version(start):
    job = start(Repacking())
    for version in (1, 2, 3):
        job.publish(version)
        job.engine.update(Order(version, 30))
        assert job.holds_the_last_version()
        weight = job.engine.model.layer.weight
        weight.data = weight.clone()


def test_an_engine_that_slept_takes_the_same_version_again(start):
    job = start(Repacking())
    job.publish(1)
    job.engine.update(Order(1, 30))
    job.engine.sleep()
    job.engine.model.layer.weight.zero_()
    assert job.engine.version() is None
    with pytest.raises(RefitError, match="asleep"):
        job.engine.update(Order(1, 30))
    job.engine.wake()
    job.engine.update(Order(1, 30))
    assert job.holds_the_last_version()


def test_a_sleep_that_keeps_the_weights_keeps_the_version(start):
    job = start(Repacking())
    job.publish(1)
    job.engine.update(Order(1, 30))
    job.engine.sleep(discards=False)
    with pytest.raises(RefitError, match="asleep"):
        job.engine.update(Order(1, 30))
    job.engine.wake()
    assert job.engine.version() == 1 and job.holds_the_last_version()


@pytest.mark.parametrize("wakes", [True, False])
def test_a_capture_waits_for_a_sleeping_engine_and_never_blocks_it(start, wakes):
    engine, captured = Repacking(), threading.Event()
    optional = engine.optional
    engine.optional = lambda twin: captured.set() or optional(twin)
    job = start(engine)
    engine.sleep()
    job.publish(1)
    eventually(lambda: engine._ranks[""]._preparer._postponed)
    engine.sleep()
    assert engine.version() is None and not captured.is_set()
    if wakes:
        engine.wake()
        engine.update(Order(1, 30))
        assert job.holds_the_last_version()
    engine.close()


def test_a_new_placement_means_a_new_capture(start):
    job = start(Repacking())
    job.publish(1)
    job.engine.update(Order(1, 30))
    job.publish(2)
    layer = job.engine.model.layer
    first_half = lambda parameter, source: parameter.copy_(source[:, :6])  # noqa: E731
    layer.weight.weight_loader = job.engine.blueprint(layer)["weight"].weight_loader = first_half
    job.engine.placement = lambda: "moved"
    job.engine.update(Order(2, 30))
    assert torch.equal(layer.weight, job.weights["layer.weight"][:, :6].T)


@pytest.mark.parametrize("frozen", ["", "other.*, vision.*"])
def test_a_parameter_with_no_source_is_refused_unless_it_is_frozen(start, monkeypatch, frozen):
    monkeypatch.setenv("KUBEREFIT_FROZEN", frozen)
    engine = Repacking(initial_weights=True)
    engine.model.vision = nn.Linear(2, 2)
    engine._blueprint[engine.model.vision] = own_parameters(engine.model.vision)
    job = start(engine)
    job.publish(1)
    if frozen:
        engine.update(Order(1, 30))
    else:
        with pytest.raises(IncompleteRefit, match=r"vision\."):
            engine.update(Order(1, 30))
    assert engine.installs == bool(frozen)


def test_a_post_load_step_that_fails_leaves_no_version(start):
    job = start(Repacking())
    job.publish(1)
    job.engine.update(Order(1, 30))
    job.engine.process = lambda: 1 / 0
    job.publish(2)
    with pytest.raises(InstallFailed, match="ZeroDivisionError"):
        job.engine.update(Order(2, 30))
    assert job.engine.version() is None


class Moving(Toy):
    """Its post-load step gives the weight new memory, and derives a tensor from it."""

    def process(self):
        layer = self.model.layer
        layer.weight.data = layer.weight * 2
        layer.sums = layer.weight.sum(0)

    @contextmanager
    def reloading(self):
        yield
        self.process()


def test_what_a_post_load_step_moves_is_found_where_a_graph_would_read_it(start):
    job = start(Moving())
    layer = job.engine.model.layer
    weight, sums = layer.weight.data, layer.sums.data
    for version in (1, 2):
        job.publish(version)
        job.engine.update(Order(version, 30))
        assert torch.equal(weight, job.weights["layer.weight"][:, 6:] * 2)
        assert torch.equal(sums, weight.sum(0))
    assert job.engine.in_place


@pytest.mark.parametrize("declared", [False, True])
def test_a_tensor_that_the_first_install_derives_stays_where_it_is_from_then_on(start, declared):
    engine = Moving()
    layer = engine.model.layer
    layer.sums = None
    if not declared:
        del layer.sums
    engine.places.search()
    engine.process = lambda: setattr(layer, "sums", layer.weight.sum(0))
    job = start(engine)
    job.publish(1)
    engine.update(Order(1, 30))
    sums = layer.sums.data
    job.publish(2)
    engine.update(Order(2, 30))
    assert torch.equal(sums, job.weights["layer.weight"][:, 6:].sum(0))


def test_an_install_whose_tensors_cannot_be_put_back_has_failed(start):
    job = start(Quantising())
    old = job.engine.model.layer.weight
    job.engine.process = lambda: None
    job.publish(1)
    with pytest.raises(InstallFailed, match=r"cannot be put back: layer\.weight"):
        job.engine.update(Order(1, 30))
    assert job.engine.model.layer.weight is old
    assert job.engine.version() is None and "refitted: default" in job.engine.why_not_serving()


def test_an_engine_must_not_serve_on_dummy_or_discarded_weights(start):
    def install():
        engine.update(Order(1, 30))
        engine.conclude("", Outcome("", wrote=True))

    assert not Repacking(initial_weights=True).why_not_serving()
    job = start(engine := Repacking())
    job.publish(1)
    assert "dummy weights" in engine.why_not_serving()
    install()
    for discards in (False, True):
        engine.sleep(discards=discards)
        engine.wake()
        assert bool(engine.why_not_serving()) == discards
    install()
    assert not engine.why_not_serving()


def test_frozen_parameters_are_refused_where_they_would_be_dummy_or_discarded(start, monkeypatch):
    monkeypatch.setenv("KUBEREFIT_FROZEN", "vision.*")
    with pytest.raises(UnsupportedReshard, match=r"leaves vision\.\*.*--load-format dummy"):
        start(Repacking())
    job = start(engine := Repacking(initial_weights=True))
    job.publish(1)
    engine.sleep(discards=False)
    engine.wake()
    engine.update(Order(1, 30))
    engine.sleep()
    engine.wake()
    with pytest.raises(UnsupportedReshard, match="a sleep that keeps the weights"):
        engine.update(Order(1, 30))


class WithATower(Repacking):
    """Has a frozen layer, which its post-load step may shuffle, in the same shape or another."""

    def __init__(self, repack, shape=(4, 6)):
        self.repack = lambda tower: None
        super().__init__(initial_weights=True)
        self.model.tower = tower = Layer()
        self._blueprint[tower] = {"weight": blank(tower.weight)}
        tower.weight.data = torch.arange(24.0).view(shape)
        self.repack = repack
        self.sample_frozen()

    def process(self):
        super().process()
        self.repack(getattr(self.model, "tower", None))


def test_a_frozen_parameter_that_the_engine_repacks_is_refused_before_any_write(start, monkeypatch):
    monkeypatch.setenv("KUBEREFIT_FROZEN", "tower.*")
    job = start(WithATower(lambda tower: None, shape=(6, 4)))
    job.publish(1)
    with pytest.raises(UnsupportedReshard, match=r"leaves out tower\.weight.*Publish them"):
        job.engine.update(Order(1, 30))
    assert not job.engine.installs


def test_an_install_that_shuffles_a_frozen_parameter_fails_until_it_is_published(
    start, monkeypatch
):
    monkeypatch.setenv("KUBEREFIT_FROZEN", "tower.*")
    job = start(WithATower(lambda tower: tower.weight.copy_(tower.weight.roll(1, 0))))
    for version in (1, 2):
        job.publish(version)
        with pytest.raises(InstallFailed, match=r"leaves out tower\.weight.*Publish them"):
            job.engine.update(Order(version, 30))
    job.weights["tower.weight"] = tower = torch.randn(4, 12)
    job.publish(3)
    job.engine.update(Order(3, 30))
    assert torch.equal(job.engine.model.tower.weight, tower[:, 6:].roll(1, 0))


def test_a_loader_that_tells_placeholders_apart_is_found_out_and_then_does_all_the_work(start):
    def load(parameter, source):
        parameter.copy_(source[:, 6:] if type(source) is torch.Tensor else source[:, :6])

    engine = Repacking()
    layer = engine.model.layer
    layer.weight.weight_loader = engine.blueprint(layer)["weight"].weight_loader = load
    job = start(engine)
    job.publish(1)
    with pytest.raises(InstallFailed, match="self-check"):
        engine.update(Order(1, 30))
    assert engine.why_not_serving()
    engine.update(Order(1, 30))
    assert job.holds_the_last_version()


def test_a_tensor_that_the_engine_is_told_to_ignore_never_reaches_its_loader(start, monkeypatch):
    monkeypatch.setenv("KUBEREFIT_IGNORE", "value_head.*")
    job = start(Repacking())
    job.weights["value_head.weight"] = torch.ones(2)
    job.publish(1)
    job.engine.update(Order(1, 30))
    assert job.holds_the_last_version()


def test_a_warm_rebuild_touches_no_new_pages_and_still_starts_from_zeros():
    model = nn.Linear(1, 1, bias=False)
    wanted = {"weight": blank(nn.Parameter(torch.empty(4096, 4096).T, requires_grad=False))}

    def rebuild():
        old = model.weight
        replace_repacked(model, lambda _: wanted)
        assert model.weight.stride() == wanted["weight"].stride()
        assert model.weight.sum() == 0
        model.weight.fill_(1)
        model.weight = old

    rebuild()
    assert page_faults(rebuild) < wanted["weight"].nbytes // mmap.PAGESIZE // 10


@pytest.mark.parametrize("fields", [{"versoin": 1}, {"version": "1"}, {"version": True}])
def test_a_malformed_order_is_refused_with_an_example(fields):
    with pytest.raises(RefitError, match='"version": 7'):
        Order.parse(fields)


def test_a_vllm_that_is_too_old_is_refused_only_when_the_backend_is_chosen(monkeypatch, caplog):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "0.23.0")
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer", None)
    register_vllm()
    backends = {}
    engines = SimpleNamespace(register_engine=lambda name, *where: backends.update({name: where}))
    old = SimpleNamespace(factory=SimpleNamespace(WeightTransferEngineFactory=engines))
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer", old)
    register_vllm()
    assert not caplog.records
    with pytest.raises(RefitError, match=r"works with vLLM 0.24 to 0.36, and this is 0.23.0"):
        importlib.import_module(backends["kuberefit"][0])

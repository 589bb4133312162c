"""A capture never changes the live model, however the loader reaches it."""

import dataclasses
import functools
import queue
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from kuberefit import RefitError
from kuberefit.inference.capture import capture
from kuberefit.tiles.boxes import Box
from tests.capture.rig import (
    Staged,
    addresses_of,
    assert_exact,
    bind,
    catalog_of,
    model_of,
    state_of,
    version,
)

SHAPES = {"p": (3, 2), "q": (2,)}


def engine():
    model = model_of(p=(4, 2), q=(2,))
    model.derived = torch.zeros(2, 4)
    return model


def fills(model, weights):
    model.p.data[3:].fill_(0)
    model.p.data[:3].copy_(weights["p"])
    model.q.copy_(weights["q"])


def assigns(model, weights):
    fills(model, weights)
    model.q.data = weights["q"] * 2
    model.derived = model.p.t().contiguous()


def here(work):
    work()


def on_a_thread(work):
    errors = []

    def run():
        try:
            work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def by_global(model, run):
    scope = {"MODEL": model, "run": run}
    exec("def helper(w): run(MODEL, w)\ndef load(w): helper(w)", scope)
    return scope["load"]


def by_class(model, run):
    class Registry:
        served = model

    return lambda weights: run(Registry.served, weights)


def by_module(model, run):
    module = types.ModuleType("engine")
    module.model = model
    return lambda weights: run(module.model, weights)


class Worker:
    def __init__(self, model, run):
        self.runners, self.run = [types.SimpleNamespace(model=model)], run

    def load(self, weights):
        self.run(self.runners[0].model, weights)


def by_weak_reference(model, run):
    reference = weakref.ref(model)
    return lambda weights: run(reference(), weights)


WAYS = {
    "closure": lambda model, run: lambda weights: run(model, weights),
    "default": lambda model, run: lambda weights, model=model: run(model, weights),
    "partial": lambda model, run: functools.partial(run, model),
    "method": lambda model, run: Worker(model, run).load,
    "weak reference": by_weak_reference,
    "global": by_global,
    "class": by_class,
    "module": by_module,
}


@pytest.mark.parametrize("where", [here, on_a_thread, in_a_pool])
@pytest.mark.parametrize("body", [fills, assigns])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_live_model_is_untouched_at_every_moment(way, body, where):
    def run(model, weights):
        where(lambda: body(model, dict(weights)))

    def build():
        model = engine()
        return model, way(model, run)

    model, load = build()
    # As the loader returns, and before any tidying up, another thread looks at the model.
    before, seen = (state_of(model), addresses_of(model)), []
    with ThreadPoolExecutor(1) as serving:
        looks, done = queue.SimpleQueue(), queue.SimpleQueue()

        def watch():
            while looks.get():
                done.put((state_of(model), addresses_of(model)))

        def on_return(frame, event, _):
            if event == "return" and frame.f_code in (body.__code__, run.__code__):
                looks.put(True)
                seen.append(done.get())

        serving.submit(watch)
        sys.setprofile(on_return)
        try:
            capture(model, load, catalog_of(version(0, SHAPES)))
        finally:
            sys.setprofile(None)
            looks.put(False)
    assert seen
    assert all(state == before for state in seen)
    assert_exact(build, SHAPES)


def test_a_loader_that_fails_leaves_nothing_behind():
    model = engine()
    model.notes = {"loaded": []}
    hooks = threading.Thread.start, ThreadPoolExecutor.submit, nn.Module.__setattr__

    def load(weights):
        assigns(model, weights)
        model.notes["loaded"].append("p")
        model.register_forward_hook(print)
        raise OSError("no luck")

    with pytest.raises(RefitError, match="no luck"):
        Staged(model, load, version(0, SHAPES))
    assert model.notes == {"loaded": []}
    assert not model._forward_hooks
    assert hooks == (threading.Thread.start, ThreadPoolExecutor.submit, nn.Module.__setattr__)


def test_the_model_serves_while_it_is_captured():
    model = nn.Linear(2, 3)
    inside, served = threading.Event(), threading.Event()

    def load(weights):
        model.load_state_dict(weights)
        inside.set()
        assert served.wait(60)

    inputs = torch.ones(2)
    expected = model(inputs)
    with ThreadPoolExecutor(1) as pool:
        recipe = pool.submit(capture, model, load, catalog_of(model.state_dict()))
        assert inside.wait(60)
        with torch.inference_mode():
            assert torch.equal(model(inputs), expected)
        model.last_input = inputs
        served.set()
    assert set(recipe.result().needs) == {"weight", "bias"}
    assert model.last_input is inputs


def test_a_worker_that_was_there_before_is_seen_too():
    jobs, done = queue.SimpleQueue(), queue.SimpleQueue()

    def work():
        while job := jobs.get():
            with torch.no_grad():
                done.put(job())

    def build():
        model = engine()

        def load(weights):
            jobs.put(lambda: assigns(model, dict(weights)))
            done.get(timeout=60)

        return model, load

    threading.Thread(target=work, daemon=True).start()
    try:
        assert assert_exact(build, SHAPES).replayed == {"q"}
    finally:
        jobs.put(None)


def test_parameters_that_a_loader_caches_at_capture_lead_to_the_live_ones():
    def build():
        model, cache = model_of(**SHAPES), {}

        def load(weights):
            if not cache:
                cache.update(model.named_parameters())
            cache["p"].data.copy_(weights["p"] * 2)
            cache["q"].data.copy_(weights["q"])

        return model, load

    assert_exact(build, SHAPES, as_mapping=True)


class Sharded(nn.Parameter):
    def load(self, weight):
        self.data.copy_(weight.narrow(0, self.start, len(self)))


def test_a_parameter_keeps_its_class_and_attributes():
    def build():
        model = nn.Module()
        model.p = Sharded(torch.zeros(2, 2), False)
        model.p.start = 1

        def load(weights):
            assert type(model.p) in (Sharded, nn.Parameter)
            model.p.load(weights["p"])

        return model, load

    assert assert_exact(build, SHAPES, as_mapping=True).unused == ("q",)


@pytest.mark.parametrize("way", [WAYS["closure"], by_class], ids=["closure", "class"])
def test_a_worker_that_outlives_a_failed_loader_writes_nothing(way):
    model, failed = engine(), threading.Event()
    before = state_of(model)

    def straggle(model):
        assert failed.wait(60)
        model.p.data[3:].fill_(0)

    with ThreadPoolExecutor(8) as pool:

        def run(model, weights):
            pool.submit(straggle, model)
            raise OSError("no luck")

        with pytest.raises(RefitError, match="no luck"):
            capture(model, way(model, run), catalog_of(version(0, SHAPES)))
        failed.set()
    assert state_of(model) == before


@dataclasses.dataclass(frozen=True)
class Split:
    dim: int


ROWS = Split(0)


def test_a_loader_may_know_things_by_identity():
    def build():
        model = model_of(p=(1, 2), q=(2,))
        model.q.requires_grad = True
        model.split, model.sizes = ROWS, {ROWS: 1}
        starts = {id(model.p): 2}

        def load(weights):
            assert model.split is sys.modules[__name__].ROWS
            assert [p.requires_grad for p in model.parameters()] == [False, True]
            model.p.copy_(weights["p"].narrow(0, starts.get(id(model.p), 0), model.sizes[ROWS]))
            model.q.copy_(weights["q"])

        return model, load

    assert not assert_exact(build, SHAPES, as_mapping=True).replayed


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_untouched_too():
    model = torch.jit.script(nn.Linear(2, 3))
    tensors = version(1, {"weight": (3, 2), "bias": (3,)})
    before = model.bias.clone()

    def load(weights):
        model.bias.zero_()
        model.load_state_dict(weights)

    recipe = capture(model, load, catalog_of(tensors))
    assert torch.equal(model.bias, before)
    bind(recipe, {name: [(Box.whole(t.shape), t)] for name, t in tensors.items()})()
    assert all(torch.equal(tensors[name], t) for name, t in model.state_dict().items())
    assert not recipe.stale()

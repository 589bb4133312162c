"""Adapters and drafts, on toy engines that real sidecars pause."""

import tempfile
from pathlib import Path

import pytest
import torch

from kuberefit import InstallFailed, RefitTimeout, UnsupportedReshard
from kuberefit.engines.base import Order
from tests.engines.host import LORA, Slots
from tests.engines.test_engine import Model, Repacking
from tests.refit.rig import WAIT, Gate, Job, OneByOne, eventually


class Server(Repacking, OneByOne):
    """It is its own driver, and `paused` runs in each pause."""

    def __init__(self, job, monkeypatch, name, checkpoint):
        super().__init__()
        self._initial_weights = checkpoint
        self.slots, self.drafter, self.paused = Slots(), Repacking(), lambda: None
        self.pod = job.pod(name, make_driver=lambda *_: self)
        monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", self.pod.address)
        self.connect(group="toy", rank=0, world_size=1, control="engine")
        job.callback(self.close)

    def adapters(self):
        return self.slots

    def draft(self):
        return self.drafter

    def awake(self):
        return True

    def install_one(self, commit, policy, timeout):
        self.paused()
        self.update(Order(commit.version, timeout, commit.weight_set))
        return 0.0

    def serves(self, name, trainer):
        return torch.equal(self.slots.loaded[name]["lora_A"], 2 * trainer.tensor)


class Trainer:
    def __init__(self, job, name="default", adapter=None):
        self.tensor, self.version = torch.zeros(4, 12), 0
        weights = {"lora_A" if adapter else "layer.weight": self.tensor}
        self.publisher = job.publisher(weights, name=name, adapter=adapter, transport="auto")

    def publish(self):
        self.version += 1
        self.tensor.normal_()
        self.publisher.publish(self.version)

    def refit(self, timeout=WAIT):
        self.publish()
        return self.publisher.wait(self.version, timeout)


@pytest.fixture
def job():
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as job:
        job.set_policy(engine="vllm")
        yield job


@pytest.fixture
def serve(job, monkeypatch):
    return lambda name="a", checkpoint=False: Server(job, monkeypatch, name, checkpoint)


def test_every_engine_serves_each_adapter_and_the_draft_when_the_first_wait_ends(job, serve):
    servers, base = [serve("a"), serve("b"), serve("c")], Trainer(job)
    base.refit()
    adapters = {name: Trainer(job, name, LORA) for name in ("math", "team/код 1")}
    draft = Trainer(job, "draft")
    for _ in range(2):
        for name, trainer in adapters.items():
            assert len(trainer.refit().serving) == 3
            assert all(server.serves(name, trainer) for server in servers)
        draft.refit()
        for server in servers:
            assert torch.equal(server.drafter.model.layer.weight, draft.tensor[:, 6:].T)
            assert torch.equal(server.model.layer.weight, base.tensor[:, 6:].T)


def test_an_engine_leaves_a_teacher_alone(job, serve):
    server, teacher = serve(), Trainer(job, "teacher")
    teacher.publish()
    Trainer(job).refit()
    assert job.client.status().weight_sets["teacher"].replicas == ()
    eventually(lambda: server.pod.ready)


def test_a_bias_that_the_loader_skips_is_refused_with_no_pause_but_not_in_a_draft(
    job, serve, monkeypatch
):
    def load_weights(model, pairs, load=Model.load_weights):
        load(model, (pair for pair in pairs if pair[0] != "layer.bias"))

    monkeypatch.setattr(Model, "load_weights", load_weights)
    server, weights = serve(checkpoint=True), {"layer.weight": torch.ones(4, 12)}
    base, draft = (job.publisher(weights, name=n, transport="auto") for n in ("default", "draft"))
    base.publish(1)
    base.wait(1, WAIT)
    weights["layer.bias"] = torch.ones(4)
    draft.publish(1)
    draft.wait(1, WAIT)
    server.paused = lambda: pytest.fail("The engine was paused.")
    base.publish(2)
    with pytest.raises(UnsupportedReshard, match=r"place for layer\.bias.*KUBEREFIT_IGNORE"):
        base.wait(2, WAIT)
    assert server.version() == 1 and server.pod.ready


def _replicas(job, name):
    return getattr(job.client.status().weight_sets.get(name), "replicas", ())


def test_an_adapter_on_dummy_weights_is_not_served_until_the_base_has_come(job, serve):
    server, math = serve(), Trainer(job, "math", LORA)
    math.publish()
    eventually(lambda: [each.state for each in _replicas(job, "math")] == ["staged"])
    with pytest.raises(RefitTimeout, match="no weights of its own"):
        math.publisher.wait(1, 1)
    assert not server.pod.ready and not server.slots.loaded
    assert not job.client.status().weight_sets["math"].replicas[0].ready
    Trainer(job).refit()
    math.publisher.wait(1, WAIT)
    eventually(lambda: server.pod.ready)


@pytest.mark.parametrize("name", ["math", "default"])
def test_an_engine_on_its_checkpoint_is_ready_with_an_adapter_until_a_sleep_drops_that(
    job, serve, name
):
    server, trainer = serve(checkpoint=True), Trainer(job, name, LORA)
    assert not server.pod.ready
    trainer.refit()
    assert server.serves(name, trainer)
    eventually(lambda: server.pod.ready)
    for discards in (False, True):
        server.sleep(discards=discards)
        server.slots.loaded.clear()
        server.wake()
        if not discards:
            eventually(lambda: name in server.slots.loaded and server.pod.ready)
    with pytest.raises((RefitTimeout, UnsupportedReshard), match="weights"):
        trainer.refit(3)
    assert not server.pod.ready


def test_a_new_adapter_takes_no_pod_out_of_service_and_a_new_pod_waits_for_it(job, serve):
    old = serve("old")
    Trainer(job).refit()
    eventually(lambda: old.pod.ready)
    job.set_policy(engine="vllm", manual_install=True)
    Trainer(job, "math", LORA).publish()
    job.client.wait(1, WAIT, state="staged", name="math")
    assert old.pod.ready
    new = serve("new")
    new.update(Order(1, WAIT))
    eventually(lambda: job.replica("new/toy").ready)
    eventually(lambda: "math" in new.pod.agent.why_not_ready("inference"))
    new.update(Order.parse({"version": 1, "name": "math"}))
    eventually(lambda: new.pod.ready)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"r": 64}, "too high"),
        ({"peft_type": "LOHA"}, "not LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the trainer's base"),
    ],
)
def test_an_adapter_that_engines_refuse_fails_its_wait_and_nothing_else(
    job, serve, config, complaint
):
    base, bad = Trainer(job), Trainer(job, "bad", LORA | config)
    bad.publish()
    server = serve()
    with pytest.raises(UnsupportedReshard, match=complaint):
        bad.publisher.wait(1, WAIT)
    base.refit()
    eventually(lambda: server.pod.ready)


def test_a_mistyped_name_leaves_no_set_behind(job, serve):
    with pytest.raises(RefitTimeout):
        serve().update(Order(1, 0.1, "maht"))
    eventually(lambda: not job.client.status().weight_sets)


def test_an_adapter_that_fails_to_load_stays_unsettled_and_takes_the_pod_out(job, serve):
    server, math = serve(), Trainer(job, "math", LORA)
    Trainer(job).refit()
    eventually(lambda: server.pod.ready)
    job.set_policy(engine="vllm", manual_install=True)
    server.slots.load = lambda adapter: 1 / 0
    math.publish()
    with pytest.raises(InstallFailed, match="ZeroDivisionError"):
        server.update(Order(1, WAIT, "math"))
    assert server.version("math") is None and "math" in server.incomplete
    eventually(lambda: not server.pod.ready)


def test_max_unavailable_counts_the_pauses_for_all_sets(job, serve):
    servers, base, math = [serve("a"), serve("b")], Trainer(job), Trainer(job, "math", LORA)
    job.set_policy(engine="vllm", max_unavailable="1")
    base.refit()
    gate, paused = Gate(job), set()
    for server in servers:
        server.paused = lambda server=server: (paused.add(server), gate())
    base.publish()
    assert gate.reached.wait(WAIT)
    math.publish()
    other = "b/toy" if servers[0] in paused else "a/toy"

    def waiting_for():
        replicas = job.client.status().weight_sets["math"].replicas
        return next((each.waiting_for for each in replicas if each.name == other), "")

    eventually(lambda: "math" in job.client.status().weight_sets)
    eventually(lambda: waiting_for() == "its turn to pause")
    assert len(paused) == 1
    gate.opened.set()
    base.publisher.wait(2, WAIT), math.publisher.wait(1, WAIT)

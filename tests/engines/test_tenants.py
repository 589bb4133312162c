"""Many adapters in one engine: one pause for a step, no threads at rest, and removal."""

import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kuberefit import Client, InstallFailed, RefitError, RefitTimeout, Unauthorized
from kuberefit.agent import idling
from kuberefit.agent.drivers import make
from kuberefit.agent.machines import pauses
from kuberefit.engines.base import Order
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.rendezvous.directory import removals
from tests.chaos.cable import Cable, Valve
from tests.engines.host import LORA, Host, Tenant
from tests.refit.rig import WAIT, Job, eventually

everywhere = pytest.mark.parametrize("sidecars", [True, False], ids=["sidecars", "embedded"])


class Service:
    def __init__(self, job, sidecars=True):
        self.job, self._sidecars = job, sidecars
        self.trainers = job.pod("t") if sidecars else job

    def host(self, name="a", address=None, **options):
        pod = self.job.pod(name, make_driver=make) if self._sidecars and not address else None
        address = address or (pod or self.job).address
        host = self.job.enter_context(Host(address, self.job.folder, name, **options))
        host.pod = pod
        return host

    def tenant(self, name="default", address=None, **options):
        tenant = Tenant(address or self.trainers.address, name, **options)
        self.job.callback(tenant.close)
        return tenant

    def sets(self):
        return set(self.job.client.status().weight_sets)


@pytest.fixture
def job():
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as job:
        yield job


@pytest.fixture
def service(job):
    return Service(job)


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine does not cut a step in two."""
    monkeypatch.setattr(pauses, "QUIET_SECONDS", 2.0)
    monkeypatch.setattr(pauses, "GATHER_SECONDS", 60.0)


def step(*tenants):
    for tenant in tenants:
        tenant.publish()
    for tenant in tenants:
        tenant.wait()


def cut_off(job):
    """Return an address of the job, and the valve that can cut it."""
    address, valve = Address.parse(job.address), Valve()
    cable = Cable(address.port, valve)
    job.callback(cable.close)
    job.callback(valve.open)
    return replace(address, port=cable.port).reveal(), valve


@everywhere
def test_a_step_pauses_the_engine_once_and_the_base_goes_first(job, sidecars, patient):
    service = Service(job, sidecars)
    host, base = service.host(), service.tenant().refit()
    tenants = [service.tenant(f"t{number}") for number in range(6)]
    for _ in range(2):
        host.pauses.clear()
        step(*tenants, base)
        assert host.pauses == [["", *(each.name for each in tenants)]]
        assert all(map(host.serves, tenants)) and not host.paused


def test_an_engine_with_one_set_waits_for_no_other(service, monkeypatch):
    monkeypatch.setattr(pauses, "QUIET_SECONDS", 1000.0)
    monkeypatch.setattr(pauses, "GATHER_SECONDS", 1000.0)
    host = service.host()
    service.tenant().refit().refit()
    assert host.pauses == [[""], [""]]


def test_a_set_that_the_engine_refuses_keeps_no_other_waiting(service, patient):
    host, good = service.host(), service.tenant("good")
    service.tenant("bad", config=LORA | {"r": 64}).publish()
    good.publish()
    good.wait(30)
    assert host.serves(good)


def test_one_failure_in_a_pause_costs_the_other_sets_nothing(service, patient):
    host, (first, second) = service.host(), (service.tenant(name) for name in "ab")
    step(first, second)
    load, failures = host.slots.load, ["a"]
    host.slots.load = lambda each: 1 / 0 if each.name in failures else load(each)
    first.publish(), second.publish()
    eventually(lambda: host.serves(second))
    assert host.paused and not host.serves(first)
    failures.clear()
    first.wait(), second.wait()
    assert host.serves(first) and not host.paused


@everywhere
def test_an_idle_set_costs_no_thread(job, sidecars, monkeypatch):
    monkeypatch.setattr(idling, "IDLE_SECONDS", 0.1)
    service = Service(job, sidecars)
    host, tenants = service.host(), [service.tenant("first").refit()]
    before = threading.active_count()
    tenants += [service.tenant(f"t{number}") for number in range(12)]
    for _ in range(2):
        step(*tenants)
        assert all(map(host.serves, tenants))
        # A few may have come for connections between agents, of which there is one pair.
        eventually(lambda: threading.active_count() < before + 6)


@everywhere
def test_a_removed_adapter_leaves_everything_and_its_name_can_be_used_again(job, sidecars):
    service = Service(job, sidecars)
    hosts, (leaving, staying) = [service.host(n) for n in "ab"], map(service.tenant, ("x", "y"))
    step(leaving, staying)
    revision = leaving.refit().wait().revision
    job.client.remove("x", WAIT)
    assert service.sets() == {"y"}
    for host in hosts:
        assert host.slots.loaded.keys() == {"y"} and host.engine.version("x") is None
        if host.pod:
            assert host.pod.ready
            eventually(lambda host=host: len(host.pod.agent.jobs.resources.stagings) == 1)
    with pytest.raises(RefitError, match="x has been removed from the job"):
        leaving.refit()
    leaving.close()
    job.client.remove("x", WAIT)
    successor = service.tenant("x").refit()
    assert successor.wait().revision > revision and all(h.serves(successor) for h in hosts)


def test_a_publisher_closes_quietly_after_its_removal_and_its_sidecar_lets_go(service):
    service.host()
    still_open, closed = service.tenant("x").refit(), service.tenant("y").refit()
    closed.close()
    for name in "xy":
        service.job.client.remove(name, WAIT)
    still_open.close()
    eventually(lambda: not service.trainers.agent.jobs.resources.snapshots)
    eventually(lambda: service.job.rendezvous._server._service.directory.sets.keys() == {""})


def test_removing_a_half_written_adapter_lets_the_engine_go_on(service):
    host, good, bad = service.host(), service.tenant("good").refit(), service.tenant("bad")
    host.slots.load = lambda adapter: 1 / 0
    bad.publish()
    eventually(lambda: host.engine.incomplete and not host.pod.ready)
    service.job.client.remove("bad", WAIT)
    eventually(lambda: host.pod.ready and not host.paused)
    assert host.serves(good) and not host.engine.why_not_serving()


def test_removing_a_half_written_draft_keeps_the_pod_out_of_service(service):
    host, _, draft = service.host(), service.tenant().refit(), service.tenant("draft")
    host.slots.load = lambda adapter: 1 / 0
    draft.publish()
    eventually(lambda: host.engine.incomplete and not host.pod.ready)

    def remedy():
        with pytest.raises(RefitTimeout) as waited:
            service.job.client.remove("draft", 0.5)
        return "Restart the engine" in str(waited.value)

    eventually(remedy)
    assert host.paused and not host.pod.ready


def test_a_run_that_was_replaced_while_it_was_away_brings_no_removed_adapter_back(service):
    job, (address, valve) = service.job, cut_off(service.job)
    host, first = service.host(), service.tenant("x", address).refit()
    valve.cut()
    service.tenant("x", replace=True).refit()
    job.client.remove("x", WAIT)
    valve.open()

    def dismissed():
        try:
            first.publish()
        except RefitError as error:
            return "removed" in str(error)

    eventually(dismissed)
    assert not (service.sets() or host.slots.loaded)


def test_engines_that_a_trainer_waits_for_are_ready_though_nobody_holds_the_adapters(service):
    tenant = service.tenant("x", service.job.address)
    tenant.publish()
    service.job.client.wait(1, WAIT, state="committed", name="x")
    tenant.close()
    pod = service.job.pod("early", make_driver=make, ready_before_weights=True)
    service.host(address=pod.address)
    eventually(lambda: pod.ready)


def test_a_refused_adapter_is_removed_too_also_while_installs_are_manual_or_suspended(service):
    host, good = service.host(), service.tenant("good").refit()
    service.tenant("bad", config=LORA | {"r": 64}).publish()
    eventually(lambda: "bad" in host.engine._ranks)
    service.job.set_policy(manual_install=True, suspend=True, hold_target=True)
    for name in ("bad", good.name):
        service.job.client.remove(name, WAIT)
    assert not (service.sets() or host.slots.loaded) and list(host.engine._ranks) == [""]


def test_an_engine_that_no_agent_can_call_unloads_at_its_next_update(service):
    host, tenant, base = service.host(listens=False), service.tenant("x"), service.tenant()
    tenant.publish(), base.publish()
    host.update(Order(1, WAIT)), host.update(Order(1, WAIT, "x"))
    with pytest.raises(RefitTimeout, match="its engine's next update"):
        service.job.client.remove("x", 0.5)
    eventually(lambda: host.engine._ranks["x"].removed)
    host.update(Order())
    service.job.client.remove("x", WAIT)
    assert not host.slots.loaded


@pytest.mark.parametrize("restart", [False, True])
def test_those_who_were_away_bring_no_removed_adapter_back(service, restart):
    job, (address, valve) = service.job, cut_off(service.job)
    here, away = service.host("a"), service.host("b", address)
    service.tenant("x", address).refit()
    valve.cut()
    job.client.remove("x", WAIT)
    assert "x" in away.slots.loaded
    if restart:
        job.restart_rendezvous()
    valve.open()
    eventually(lambda: not away.slots.loaded)
    kept = service.tenant("y").refit()
    eventually(lambda: away.serves(kept))
    assert service.sets() == {"y"} == here.slots.loaded.keys()


def test_only_the_last_removals_are_remembered(service, monkeypatch):
    monkeypatch.setattr(removals, "MAX_REMOVALS", 2)
    for name in "abcd":
        service.tenant(name).publish()
        service.job.client.remove(name, WAIT)
    eventually(lambda: set(service.trainers.agent.view().policy.removed) == {"c", "d"})


def test_what_cannot_be_removed_is_refused_and_nothing_is_lost(service):
    host, tenant, client = service.host(), service.tenant("x").refit(), service.job.client
    with pytest.raises(ValueError, match="default weight set cannot be removed"):
        client.remove("default")
    with pytest.raises(RefitError, match=r"no weight set X\. It has x\."):
        client.remove("X")
    to_read = Address.parse(service.job.address).limited_to(Access.READ).reveal()
    with Client(to_read) as reader, pytest.raises(Unauthorized, match="cannot remove"):
        reader.remove("x")
    assert host.serves(tenant.refit())


def test_the_command_removes_a_set(service):
    host, _ = service.host(), service.tenant("team/код 1").refit()
    command = [sys.executable, "-m", "kuberefit", "remove", "team/код 1", "--rendezvous"]
    done = subprocess.run([*command, service.trainers.address], capture_output=True, text=True)
    assert done.stdout == "Removed team/код 1.\n" and not host.slots.loaded


def test_a_receiver_of_a_removed_set_computes_nothing_until_it_is_closed(job):
    trained, served = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    job.publisher(trained, name="teacher").publish(1)
    receiver = job.receiver(served, name="teacher")
    receiver.update(1, WAIT)
    job.client.remove("teacher", WAIT)
    assert receiver.version is None and not job.client.status().weight_sets
    with pytest.raises(InstallFailed, match="teacher has been removed"):
        served(torch.ones(4))
    with pytest.raises(RefitError, match="teacher has been removed"):
        receiver.update()
    receiver.close()
    assert torch.equal(served(torch.ones(4)), trained(torch.ones(4)))


def test_a_peft_models_other_adapters_go_on(job):
    import peft

    def with_adapters():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["0"])
        model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), config, "math")
        model.add_adapter("code", config)
        return model

    served = with_adapters()
    job.publisher(with_adapters(), name="math", adapter="math").publish(1)
    job.receiver(served, name="math").update(1, WAIT)
    job.client.remove("math", WAIT)
    with pytest.raises(InstallFailed, match="math has been removed"):
        served(torch.ones(8))
    served.set_adapter("code")
    assert served(torch.ones(8)).isfinite().all()

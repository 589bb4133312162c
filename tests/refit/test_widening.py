"""A tensor that an engine holds wider than `dtype=` arrives uncast, from the first version on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from kuberefit import RefitError, UnsupportedReshard
from kuberefit.trainer import widening
from tests.refit import hooks
from tests.refit.rig import WAIT, Gate, eventually, flip, row_shards

SHAPES = {"body": (64, 32), "router": (4, 32), "lm_head": (128, 32)}


def trained(seed):
    random = torch.Generator().manual_seed(seed)
    return {f"{n}.weight": torch.randn(shape, generator=random) for n, shape in SHAPES.items()}


def engine(*wide):
    layers = {name: nn.Linear(columns, rows, False) for name, (rows, columns) in SHAPES.items()}
    return nn.ModuleDict({n: each if n in wide else each.bfloat16() for n, each in layers.items()})


def holds(model, full):
    return all(torch.equal(held, full[n].to(held.dtype)) for n, held in model.state_dict().items())


def step(full, seed):
    for name, tensor in trained(seed).items():
        full[name].copy_(tensor)


def ranks_of(job, full, size, **options):
    options |= {"world_size": size, "dtype": torch.bfloat16}
    return [job.publisher(row_shards(full, n, size), rank=n, **options) for n in range(size)]


@pytest.mark.parametrize("sidecar", [False, True], ids=["embedded", "sidecar"])
@pytest.mark.parametrize("size", [1, 2])
def test_an_engine_that_joins_after_the_next_step_still_gets_the_first_version_exactly(
    job, size, sidecar
):
    full, model = trained(1), engine("router")
    ranks = ranks_of(job, full, size, rendezvous=job.pod("t").address if sidecar else job.address)
    for rank in ranks:
        rank.publish(1)
    job.client.wait(1, WAIT, state="committed")
    step(full, 2)
    receiver = job.receiver(model)
    report = receiver.update(1, WAIT)
    assert holds(model, trained(1)) and ranks[0].wait(1, WAIT).version == 1
    assert report.wire_bytes == sum(each.nbytes for each in model.parameters())
    for rank in ranks:
        rank.publish(2)
    assert receiver.update(2, WAIT).run == report.run and holds(model, trained(2))


def test_a_trainer_that_ends_at_once_stays_to_send_its_version_uncast(job):
    model = engine("router")
    receiver = job.receiver(model)
    with job.publisher(trained(1), dtype=torch.bfloat16) as publisher:
        publisher.publish(1)
    receiver.update(1, WAIT)
    assert holds(model, trained(1))


@pytest.mark.parametrize("snapshot", [True, False, "device"])
def test_a_trainer_that_waits_for_its_first_version_sees_it_served(job, snapshot):
    full, model = trained(1), engine("router", "lm_head")
    ranks = ranks_of(job, full, 2, snapshot=snapshot, run="named")
    for rank in ranks:
        rank.publish(1)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(rank.wait, 1, WAIT) for rank in ranks]
        job.receiver(model).update(1, WAIT, run="named")
        assert [wait.result().run for wait in waits] == ["named"] * 2
    assert holds(model, full)


@pytest.mark.parametrize("run", ["named", None])
def test_a_client_that_waits_for_the_first_version_follows_it(job, run):
    model = engine("router")
    receiver = job.receiver(model)
    for rank in ranks_of(job, trained(1), 2, run="named"):
        rank.publish(1)
    job.client.wait(1, WAIT, state="staged", run=run)
    assert receiver.update(1, WAIT, run=run).revision == 2 and holds(model, trained(1))


def test_a_trainer_that_restarts_sends_it_uncast_too(job):
    model = engine("router")
    receiver = job.receiver(model)
    for seed in (1, 2):
        with job.publisher(trained(seed), dtype=torch.bfloat16, run=str(seed)) as publisher:
            publisher.publish(1)
            receiver.update(1, WAIT, run=str(seed))
        assert holds(model, trained(seed))


def test_the_output_layer_is_ready_to_go_uncast_however_large_it_is(job, monkeypatch):
    monkeypatch.setattr(widening, "COPIED_BYTES", 0)
    job.publisher(trained(1), dtype=torch.bfloat16).publish(1)
    model = engine("lm_head")
    job.receiver(model).update(1, WAIT)
    assert holds(model, trained(1))


@pytest.mark.filterwarnings("ignore:The engine's loader makes a lossy cast")
def test_a_version_that_cannot_be_made_again_is_refused_and_the_next_is_exact(job, monkeypatch):
    monkeypatch.setattr("kuberefit.agent.machines.stager.WIDER_SECONDS", 0.2)
    full, narrow, wide = trained(1), engine(), engine("router")
    publisher, first = job.publisher(full, dtype=torch.bfloat16), job.receiver(narrow)
    publisher.publish(1)
    first.update(1, WAIT)
    eventually(lambda: publisher._rank._has_readers)
    publisher.publish(2)
    first.update(2, WAIT)
    second = job.receiver(wide)
    with pytest.raises(UnsupportedReshard, match=r"holds router\.weight as float32"):
        second.update(2, WAIT)
    eventually(lambda: job.client.status().revision == 3)
    step(full, 3)
    publisher.publish(3)
    for receiver in (first, second):
        receiver.update(3, WAIT)
    assert holds(narrow, full) and holds(wide, full)


@pytest.mark.parametrize("replace", [False, True])
def test_ranks_that_hear_of_it_before_and_during_a_publish_send_that_version_alike(job, replace):
    full, model, reading = trained(1), engine("router"), Gate(job, nth=2)
    options = {"world_size": 2, "dtype": torch.bfloat16, "replace": replace}
    early = job.publisher(row_shards(full, 0, 2), rank=0, **options)
    late = job.publisher(lambda: reading() or row_shards(full, 1, 2), rank=1, **options)
    for rank in (early, late):
        rank.publish(1)
    job.client.wait(1, WAIT, state="committed")
    step(full, 2)
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(late.publish, 2)
        assert reading.reached.wait(WAIT)
        receiver = job.receiver(model)
        eventually(lambda: early._rank._widening.names and late._rank._wanted_wider)
        early.publish(2)
        eventually(lambda: hooks.trainer_view(early).edges)
        reading.opened.set()
        publishing.result()
    receiver.update(2, WAIT)
    assert holds(model, full)


@pytest.mark.parametrize("snapshot", [True, False])
def test_bytes_that_have_changed_are_not_sent_again_as_that_version(job, monkeypatch, snapshot):
    monkeypatch.setattr("kuberefit.agent.machines.stager.WIDER_SECONDS", 0.5)
    full = trained(1)
    publisher = job.publisher(full, dtype=torch.bfloat16, snapshot=snapshot)
    publisher.publish(1)
    if snapshot:
        flip(hooks.snapshot_arena(publisher).address)
    else:
        step(full, 2)
    with pytest.raises(UnsupportedReshard, match=r"holds router\.weight as float32"):
        job.receiver(engine("router")).update(1, WAIT)


def test_a_cast_in_convert_rounds_on_purpose(job):
    def rounded(tensors):
        return {name: tensor.bfloat16() for name, tensor in tensors.items()}

    job.publisher(trained(1), dtype=torch.bfloat16, convert=rounded).publish(1)
    model = engine("router")
    job.receiver(model).update(1, WAIT)
    assert holds(model, rounded(trained(1)))


def test_no_newcomer_takes_the_set_between_a_trainers_two_runs(job, monkeypatch):
    publisher, model = job.publisher(trained(1), dtype=torch.bfloat16), engine("router")
    publisher.publish(1)
    job.client.wait(1, WAIT, state="committed")
    between, connection = Gate(job), publisher._rank._connection
    monkeypatch.setattr(connection, "_dial", lambda dial=connection._dial: between() or dial())
    runs = job.rendezvous._server._service.directory.sets[""].runs.by_id
    receiver = job.receiver(model)
    assert between.reached.wait(WAIT)
    with ThreadPoolExecutor() as pool:
        newcomer = pool.submit(job.publisher, trained(2))
        eventually(lambda: newcomer.done() or any(run.contested for run in list(runs.values())))
        between.opened.set()
        with pytest.raises(RefitError, match="has a live trainer"):
            newcomer.result()
    receiver.update(1, WAIT)
    assert holds(model, trained(1))

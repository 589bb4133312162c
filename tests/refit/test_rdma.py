"""Whole refits through the faults that an RDMA network adds."""

import weakref
from contextlib import closing

import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net import fetch, traffic
from kuberefit.net.mover import Mover
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.regions import TRIAL_KEY
from kuberefit.tiles.host import HostArena
from kuberefit.v1.rendezvous_pb2 import Holding
from kuberefit.v1.transport_pb2 import Contact
from tests.refit.rig import WAIT, weights
from tests.transport.machines import pretend_rdma
from tests.transport.peers import eventually, holder_process, ints

AUTO = {"transport": "auto"}


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_refit_succeeds_by_itself_where_nixl_cannot_connect(job, monkeypatch, mode):
    def unreachable(agent, holder, metadata):
        raise TransferFailed(f"NIXL could not connect to {holder}.")

    monkeypatch.setattr(NixlAgent, "connect", unreachable)
    trainer, (model, receiver) = job.trainer(2, **AUTO), job.engine(mode=mode, **AUTO)
    trainer.publish(1)
    assert receiver.update(1, WAIT).transport == "sendrecv" and model.holds(weights(1))


def test_refits_go_on_when_buffers_cannot_be_locked(job, monkeypatch, caplog):
    trainer, (model, receiver) = job.trainer(**AUTO), job.engine(**AUTO)
    trainer.publish(1)
    assert receiver.update(1, WAIT).transport == "nixl"

    def refuse(agent, key, region):
        raise TransferFailed("NIXL could not register it.")

    monkeypatch.setattr(NixlAgent, "register", refuse)
    trainer.publish(2)
    assert receiver.update(2, WAIT).transport == "sendrecv" and model.holds(weights(2))
    assert "IPC_LOCK" in caplog.text


@pytest.mark.parametrize("fails", [True, False], ids=["it fails late", "it never ends"])
def test_a_dead_holder_costs_the_staging_only_if_its_read_never_ends(job, monkeypatch, fails):
    pretend_rdma(monkeypatch)
    monkeypatch.setattr(traffic, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(fetch, "SETTLE_SECONDS", WAIT if fails else 0.1)
    trainer, (_, first) = job.trainer(**AUTO), job.engine(**AUTO)
    trainer.publish(1)
    first.update(1, WAIT)
    post, landed, disconnect = NixlAgent.post, NixlAgent.landed, Mover.disconnect
    hung, given_up, looks, abandoned = [], [], [], []

    def hang_once(agent, holder, read):
        if hung or TRIAL_KEY in read.landing:
            return post(agent, holder, read)
        hung.append(holder)
        return -1

    def fail_late(agent, holder, handle):
        if handle != -1:
            return landed(agent, holder, handle)
        looks.extend(given_up)
        if fails and len(looks) > 20:
            raise TransferFailed("NIXL could not read.")
        return False

    monkeypatch.setattr(NixlAgent, "post", hang_once)
    monkeypatch.setattr(NixlAgent, "landed", fail_late)
    monkeypatch.setattr(Mover, "disconnect", lambda *a: given_up.append(a[1]) or disconnect(*a))
    monkeypatch.setattr(HostArena, "abandon", lambda arena: abandoned.append(arena))
    model, second = job.engine(**AUTO)
    second.update(1, WAIT)
    assert model.holds(weights(1)) and hung[0] in given_up and bool(abandoned) != fails


def test_an_arena_whose_read_has_ended_is_released_before_the_next_is_allocated(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    mover = Mover("reader", interface="", host="127.0.0.1", folder=None)
    with holder_process("nixl", 4096) as holder, closing(mover):
        arena, name = mover.allocate(4096), holder.endpoint.agent
        mover.register(arena.regions)
        mover._endpoints[name] = holder.endpoint
        link = mover.link(Holding(contact=Contact(agent=name)), "nixl")
        holder.stop()
        transfer = link.read(ints(holder.address), ints(arena.address), ints(4096))
        mover.deregister(arena.regions)
        old = weakref.ref(arena)
        del arena
        holder.resume()
        eventually(lambda: transfer.settled)
        assert old() is not None
        monkeypatch.setattr(HostArena, "allocate", lambda *_: old())
        assert mover.allocate(4096) is None

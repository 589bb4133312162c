"""Where NIXL turns out not to work, `auto` goes on by sendrecv."""

from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.transports import selector
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.regions import TRIAL_KEY
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint
from tests.transport.machines import pretend_gpus
from tests.transport.peers import (
    PATIENCE,
    eventually,
    holder_process,
    new_switch,
    noise,
    registered,
    start_copy,
)

SIZE = 4096


@pytest.fixture
def holder():
    with closing(new_switch("auto")) as switch:
        switch.data = registered(switch, noise(SIZE))
        yield switch


@pytest.fixture
def reader():
    with closing(new_switch("auto")) as switch:
        yield switch


def carrier(reader, holder, endpoint=None):
    """The transport that brings the holder's bytes."""
    into = registered(reader, np.zeros(SIZE, np.uint8))
    link = reader.link(endpoint or holder.endpoint(), "auto")
    assert start_copy(link, holder.data.ctypes.data, into).wait(PATIENCE)
    assert np.array_equal(into, holder.data)
    return link.name


def test_a_holder_that_nixl_cannot_connect_to_is_read_by_sendrecv_for_some_minutes(
    reader, holder, monkeypatch, caplog
):
    broken = Endpoint.FromString(holder.endpoint().SerializeToString())
    broken.nixl.metadata = b"junk"
    assert carrier(reader, holder, broken) == "sendrecv"
    assert carrier(reader, holder) == "sendrecv"
    assert caplog.text.count(f"Reads from {broken.agent} take sendrecv") == 1
    monkeypatch.setattr(selector, "RETRY_SECONDS", 0)
    assert carrier(reader, holder) == "nixl"


def test_where_nixl_hangs_no_read_is_left_open_and_it_is_taken_once_it_answers(
    reader, holder, monkeypatch, caplog
):
    monkeypatch.setattr(selector, "TRIAL_SECONDS", 0.1)
    with monkeypatch.context() as theirs:
        theirs.setenv("UCX_TLS", "tcp")
        with holder_process("nixl", SIZE) as silent:
            silent.stop()
            # Its NIXL half is the stopped process's, and its sendrecv half the living holder's.
            both, living = silent.endpoint, holder.endpoint()
            both.memory_domain = living.memory_domain
            both.sendrecv.CopyFrom(living.sendrecv)
            rows = np.frombuffer(living.regions, np.int64).reshape(-1, 4)
            both.regions += rows[rows[:, 0] != TRIAL_KEY].tobytes()
            assert carrier(reader, holder, both) == "sendrecv"
            assert "NIXL has brought nothing" in caplog.text
            silent.resume()
            eventually(lambda: reader.link(both, "auto").name == "nixl")


@pytest.fixture
def fail_reads(monkeypatch):
    """Once it is called, NIXL fails all reads but trials."""
    landed, post = NixlAgent.landed, NixlAgent.post

    def posting(agent, holder, read):
        return post(agent, holder, read) if TRIAL_KEY in read.landing else -1

    def failing(agent, holder, handle):
        if handle == -1:
            raise TransferFailed("NIXL could not read.")
        return landed(agent, holder, handle)

    def begin():
        monkeypatch.setattr(NixlAgent, "post", posting)
        monkeypatch.setattr(NixlAgent, "landed", failing)

    return begin


def test_a_first_read_that_fails_is_repeated_by_sendrecv(reader, holder, fail_reads):
    fail_reads()
    assert carrier(reader, holder) == "sendrecv"


def test_a_failure_after_nixl_has_brought_bytes_is_the_holders(reader, holder, fail_reads):
    assert carrier(reader, holder) == "nixl"
    fail_reads()
    with pytest.raises(TransferFailed, match="could not read"):
        carrier(reader, holder)


def register_what_nixl_refuses(switch, monkeypatch):
    """UCX sees that this is not a GPU's memory."""
    pretend_gpus(monkeypatch)
    memory = noise(64)
    switch.register(Region(memory.ctypes.data, 64, "cuda:0", memory))


@pytest.mark.parametrize("side", ["reader", "holder"])
def test_an_agent_whose_registration_fails_drops_nixl_and_says_why(
    reader, holder, side, monkeypatch, caplog
):
    assert carrier(reader, holder) == "nixl"
    failing = {"reader": reader, "holder": holder}[side]
    register_what_nixl_refuses(failing, monkeypatch)
    assert "take sendrecv from now on" in caplog.text and "GPUDirect" in caplog.text
    assert not failing.endpoint().nixl.metadata and not failing.endpoint().memory_domain
    assert carrier(reader, holder) == "sendrecv"


def test_memory_that_nixl_refuses_when_it_starts_leaves_sendrecv(holder, monkeypatch, caplog):
    with closing(new_switch()) as reader:
        register_what_nixl_refuses(reader, monkeypatch)
        assert carrier(reader, holder) == "sendrecv" and "GPUDirect" in caplog.text

"""Where NIXL turns out not to work, `auto` goes on by sendrecv."""

from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.transports import fallback
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.regions import TRIAL_KEY
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint
from tests.transport.machines import pretend_gpus
from tests.transport.peers import (
    WAIT,
    eventually,
    new_selector,
    noise,
    registered,
    start_copy,
)

SIZE = 4096


@pytest.fixture
def holder():
    with closing(new_selector("auto")) as selector:
        selector.data = registered(selector, noise(SIZE))
        yield selector


@pytest.fixture
def reader():
    with closing(new_selector("auto")) as selector:
        yield selector


def transport_used(reader, holder, endpoint=None):
    """The transport that brings the holder's bytes."""
    into = registered(reader, np.zeros(SIZE, np.uint8))
    link = reader.link(endpoint or holder.endpoint(), "auto")
    assert start_copy(link, holder.data.ctypes.data, into).wait(WAIT)
    assert np.array_equal(into, holder.data)
    return link.name


def test_a_holder_that_nixl_cannot_connect_to_is_read_by_sendrecv_for_some_minutes(
    reader, holder, monkeypatch, caplog
):
    broken = Endpoint.FromString(holder.endpoint().SerializeToString())
    broken.nixl.metadata = b"junk"
    assert transport_used(reader, holder, broken) == "sendrecv"
    assert transport_used(reader, holder) == "sendrecv"
    assert caplog.text.count(f"Reads from {broken.agent} take sendrecv") == 1
    monkeypatch.setattr(fallback, "RETRY_SECONDS", 0)
    assert transport_used(reader, holder) == "nixl"


def test_where_nixl_hangs_no_read_is_left_open_and_it_is_taken_once_it_answers(
    reader, holder, monkeypatch, caplog
):
    monkeypatch.setattr(fallback, "TRIAL_SECONDS", 0.1)
    posted, answers = [], []
    monkeypatch.setattr(NixlAgent, "post", lambda agent, holder, read: posted.append(read) or -1)
    monkeypatch.setattr(NixlAgent, "landed", lambda agent, holder, handle: bool(answers))
    assert transport_used(reader, holder) == "sendrecv"
    assert "NIXL has brought nothing" in caplog.text
    assert [list(read.landing) for read in posted] == [[TRIAL_KEY]]
    answers.append(True)
    eventually(lambda: reader.link(holder.endpoint(), "auto").name == "nixl")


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
    assert transport_used(reader, holder) == "sendrecv"


def test_a_failure_after_nixl_has_brought_bytes_is_the_holders(reader, holder, fail_reads):
    assert transport_used(reader, holder) == "nixl"
    fail_reads()
    with pytest.raises(TransferFailed, match="could not read"):
        transport_used(reader, holder)


def register_what_nixl_refuses(selector, monkeypatch):
    """UCX sees that this is not a GPU's memory."""
    pretend_gpus(monkeypatch)
    memory = noise(64)
    selector.register(Region(memory.ctypes.data, 64, "cuda:0", memory))


@pytest.mark.parametrize("side", ["reader", "holder"])
def test_an_agent_whose_registration_fails_drops_nixl_and_says_why(
    reader, holder, side, monkeypatch, caplog
):
    assert transport_used(reader, holder) == "nixl"
    failing = {"reader": reader, "holder": holder}[side]
    register_what_nixl_refuses(failing, monkeypatch)
    assert "take sendrecv from now on" in caplog.text and "GPUDirect" in caplog.text
    assert not failing.endpoint().nixl.metadata and not failing.endpoint().memory_domain
    assert transport_used(reader, holder) == "sendrecv"


def test_memory_that_nixl_refuses_when_it_starts_leaves_sendrecv(holder, monkeypatch, caplog):
    with closing(new_selector()) as reader:
        register_what_nixl_refuses(reader, monkeypatch)
        assert transport_used(reader, holder) == "sendrecv" and "GPUDirect" in caplog.text

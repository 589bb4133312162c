"""Holders and readers that are killed or stopped, as real processes."""

import subprocess
import sys
import time
import weakref
from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.nixl.agent import NixlAgent
from kuberefit.net.transports.nixl.backend import TCP_WINDOW
from kuberefit.tiles.arena import Region
from tests.transport.peers import (
    MIB,
    WAIT,
    eventually,
    holder_process,
    new_selector,
    noise,
    peer,
    read_for_ever,
    registered,
    start_copy,
)

SIZE = 16 * MIB
DATA = noise(SIZE)


@pytest.fixture(params=["nixl", "sendrecv"])
def choice(request, monkeypatch):
    if request.param != "auto":
        monkeypatch.setenv("UCX_TLS", "tcp")
    return request.param


@pytest.fixture
def reader():
    with closing(new_selector()) as selector:
        yield selector


def assert_serves(holder, reader, choice):
    into = registered(reader, np.zeros(SIZE, np.uint8))
    link = reader.link(holder.endpoint, choice)
    assert start_copy(link, holder.address, into).wait(WAIT)
    assert np.array_equal(into, DATA)
    return link, into


def test_a_stopped_holder_makes_the_wait_false_and_the_read_goes_on_later(choice, reader):
    with holder_process(choice, SIZE) as holder:
        link, into = assert_serves(holder, reader, choice)
        into[:] = 0
        holder.stop()
        transfer = start_copy(link, holder.address, into)
        spent = time.thread_time()
        assert not transfer.wait(0.5) and not transfer.settled
        assert time.thread_time() - spent < 0.25 and not transfer.landed_bytes
        holder.resume()
        assert transfer.wait(WAIT) and np.array_equal(into, DATA)
        assert holder.exit_code() == 0


def test_a_holder_killed_mid_read_fails_that_read_and_later_ones(choice, reader):
    with holder_process(choice, SIZE) as holder, holder_process(choice, SIZE) as other:
        link, into = assert_serves(holder, reader, choice)
        holder.stop()
        transfers = [start_copy(link, holder.address, into) for _ in range(3)]
        holder.kill()
        for transfer in transfers:
            with pytest.raises(TransferFailed, match=holder.endpoint.agent):
                transfer.wait(WAIT)
            eventually(lambda: transfer.settled)  # noqa: B023
        with pytest.raises(TransferFailed, match=holder.endpoint.agent):
            start_copy(link, holder.address, into).wait(WAIT)
        reader.forget(holder.endpoint.agent)
        assert_serves(other, reader, choice)


def test_a_holder_on_this_host_that_was_killed_fails_the_read(reader):
    with holder_process("auto", SIZE) as holder:
        link, into = assert_serves(holder, reader, "auto")
        assert link.name == "nixl"
        holder.kill()
        for _ in range(2):
            with pytest.raises(TransferFailed, match=holder.endpoint.agent):
                start_copy(link, holder.address, into).wait(WAIT)


def test_nothing_lands_once_an_abandoned_read_has_settled(choice, reader):
    with holder_process(choice, SIZE) as holder:
        link, into = assert_serves(holder, reader, choice)
        holder.stop()
        transfer = start_copy(link, holder.address, into)
        assert not transfer.wait(0.05)
        reader.forget(holder.endpoint.agent)
        with pytest.raises(TransferFailed, match="closed"):
            transfer.wait(WAIT)
        # sendrecv closes its streams. NIXL cannot cancel.
        assert transfer.settled == (choice == "sendrecv")
        holder.resume()
        eventually(lambda: transfer.settled)
        into[:] = 0
        assert_serves(holder, reader, choice)
        assert not into.any()


def test_memory_stays_mapped_while_a_nixl_read_could_land_in_it(reader, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    with holder_process("nixl", SIZE) as holder:
        link, into = assert_serves(holder, reader, "nixl")
        holder.stop()
        transfer = start_copy(link, holder.address, into)
        reader.forget(holder.endpoint.agent)
        reader.deregister(Region(into.ctypes.data, SIZE))
        alive = weakref.ref(into)
        del into
        assert alive() is not None
        holder.resume()
        eventually(lambda: transfer.settled)
        registered(reader, noise(8))
        assert alive() is None


def test_nixl_over_tcp_keeps_little_in_flight(reader, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    posted, post = [], NixlAgent.post

    def record(agent, holder, read):
        posted.append(read.sizes.sum())
        return post(agent, holder, read)

    with holder_process("nixl", SIZE) as holder:
        link, into = assert_serves(holder, reader, "nixl")
        holder.stop()
        monkeypatch.setattr(NixlAgent, "post", record)
        transfers = [start_copy(link, holder.address, into) for _ in range(3)]
        assert not transfers[-1].wait(0.1)
        assert sum(posted) == TCP_WINDOW


@pytest.mark.parametrize("choice", ["nixl", "sendrecv", "auto"], indirect=True)
def test_readers_that_are_killed_or_stopped_neither_crash_nor_hold_the_holder(choice, reader):
    with holder_process(choice, SIZE) as holder:
        arguments = read_for_ever, choice, holder.serialized, holder.address, SIZE
        for delay in (0.001, 0.007):
            with peer(*arguments) as killed:
                killed.hear()
                time.sleep(delay)
        with peer(*arguments) as stopped:
            stopped.hear()
            stopped.stop()
            assert_serves(holder, reader, choice)
            assert holder.exit_code() == 0


STUCK_READER = """
import sys
import numpy as np
from kuberefit.v1.transport_pb2 import Endpoint
from tests.transport.peers import new_selector, registered, start_copy

choice, endpoint, address = sys.argv[1], bytes.fromhex(sys.argv[2]), int(sys.argv[3])
selector = new_selector()
into = registered(selector, np.zeros(1 << 24, np.uint8))
link = selector.link(Endpoint.FromString(endpoint), choice)
assert start_copy(link, address, into).wait(60)
input("read\\n")
assert not start_copy(link, address, into).wait(0.05)
selector.close()
del selector, link, into
input("closed\\n")
"""


def test_a_reader_with_a_stuck_read_closes_and_exits_cleanly(choice):
    with holder_process(choice, SIZE) as holder:
        arguments = [choice, holder.serialized.hex(), str(holder.address)]
        command = [sys.executable, "-c", STUCK_READER, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as reader:
            try:
                assert reader.stdout.readline() == "read\n"
                holder.stop()
                print(file=reader.stdin, flush=True)
                assert reader.stdout.readline() == "closed\n"
                holder.resume()
                time.sleep(0.2)
                assert reader.communicate("\n", WAIT)[0] == ""
                assert reader.returncode == 0
            finally:
                reader.kill()
        assert holder.exit_code() == 0

"""What a sendrecv holder does with a caller that breaks the protocol."""

import socket
from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.connection import Connection
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Frame
from tests.transport.peers import WAIT, ints, new_selector, noise, region, registered, start_copy

SIZE = 4096


@pytest.fixture
def holder():
    """After each test, the holder must still serve an honest reader."""
    with closing(new_selector("sendrecv")) as selector:
        selector.data = registered(selector, noise(SIZE))
        yield selector
        assert np.array_equal(pull(selector.endpoint(), selector.data.ctypes.data), selector.data)


def pull(endpoint, address):
    with closing(new_selector()) as reader:
        into = registered(reader, np.zeros(SIZE, np.uint8))
        assert start_copy(reader.link(endpoint, "sendrecv"), address, into).wait(WAIT)
        return into


def open_stream(holder, **stream):
    connection = Connection(socket.socket(), WAIT)
    connection.dial(holder.listener.contact, Frame.Hello(stream=stream))
    return closing(connection)


def refusal(connection):
    with pytest.raises(TransferFailed) as refused:
        connection.receive_frame("refusal")
    return str(refused.value)


def test_the_holder_refuses_a_region_that_it_no_longer_has(holder):
    gone = registered(holder, noise(SIZE))
    stale = holder.endpoint()
    holder.deregister(region(gone))
    with closing(new_selector()) as reader:
        into = registered(reader, np.zeros(SIZE, np.uint8))
        link = reader.link(stale, "sendrecv")
        with pytest.raises(TransferFailed, match="outside the memory"):
            start_copy(link, gone.ctypes.data, into).wait(WAIT)
        assert not into.any()
        assert start_copy(link, holder.data.ctypes.data, into).wait(WAIT)


def test_a_device_with_no_memory_is_refused(holder):
    with open_stream(holder, device=3) as stream:
        assert "device 3" in refusal(stream)


def test_device_memory_is_refused_to_a_stream_that_is_for_host_memory(holder):
    other = noise(8)
    holder.register(Region(other.ctypes.data, 8, "cuda:0", other))
    with open_stream(holder) as stream:
        stream.receive_frame("paired")
        read = Frame.Read(addresses=ints(other.ctypes.data).tobytes(), sizes=ints(8).tobytes())
        stream.send_frame(Frame(read=read))
        assert "only host memory" in refusal(stream)


@pytest.mark.parametrize(
    ("offsets", "sizes", "reason"),
    [
        ([], [], "1 to 65536 spans"),
        ([0, 8], [8], "each with a size"),
        ([0], [-8], "no empty span"),
        ([0] * 4, [2**62] * 4, "bytes"),
        ([0] * 5000, [SIZE] * 5000, "bytes"),
        ([1], [SIZE], "outside the memory"),
        ([0, -1], [8, 8], "outside the memory"),
    ],
)
def test_a_bad_request_is_refused(holder, offsets, sizes, reason):
    with open_stream(holder) as stream:
        stream.receive_frame("paired")
        addresses = (ints(*offsets) + holder.data.ctypes.data).tobytes()
        read = Frame.Read(addresses=addresses, sizes=ints(*sizes).tobytes())
        stream.send_frame(Frame(read=read))
        assert reason in refusal(stream)

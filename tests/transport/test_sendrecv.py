"""What a sendrecv holder does with a caller that breaks the protocol."""

import socket
from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.sendrecv import holder as holder_module
from kuberefit.net.transports.sendrecv import wire
from kuberefit.tiles.arena import Region
from kuberefit.v1.transport_pb2 import Endpoint, Frame
from tests.transport.peers import PATIENCE, ints, new_switch, noise, region, registered, start_copy

SIZE = 4096


@pytest.fixture
def holder():
    """After each test, the holder must still serve an honest reader."""
    with closing(new_switch("sendrecv")) as switch:
        switch.data = registered(switch, noise(SIZE))
        yield switch
        assert np.array_equal(pull(switch.endpoint(), switch.data.ctypes.data), switch.data)


def pull(endpoint, address):
    with closing(new_switch()) as reader:
        into = registered(reader, np.zeros(SIZE, np.uint8))
        assert start_copy(reader.link(endpoint, "sendrecv"), address, into).wait(PATIENCE)
        return into


def call(holder):
    where = holder.endpoint().sendrecv
    return socket.create_connection((where.host, where.port), PATIENCE)


def say_hello(holder, stream, **hello):
    challenge = stream.receive("challenge", PATIENCE).challenge
    proof = wire.proof(holder.endpoint().sendrecv.secret, challenge)
    stream.send(Frame(hello=Frame.Hello(proof=proof, **hello)))
    return proof


def refusal(stream):
    with pytest.raises(TransferFailed) as refused:
        stream.receive("refusal", PATIENCE)
    return str(refused.value)


def test_a_wrong_secret_is_refused(holder):
    endpoint = Endpoint.FromString(holder.endpoint().SerializeToString())
    endpoint.sendrecv.secret = bytes(32)
    with pytest.raises(TransferFailed, match="the secret is wrong"):
        pull(endpoint, holder.data.ctypes.data)


def test_the_holder_refuses_a_region_that_it_no_longer_has(holder):
    gone = registered(holder, noise(SIZE))
    stale = holder.endpoint()
    holder.deregister(region(gone))
    with closing(new_switch()) as reader:
        into = registered(reader, np.zeros(SIZE, np.uint8))
        link = reader.link(stale, "sendrecv")
        with pytest.raises(TransferFailed, match="outside the memory"):
            start_copy(link, gone.ctypes.data, into).wait(PATIENCE)
        assert not into.any()
        assert start_copy(link, holder.data.ctypes.data, into).wait(PATIENCE)


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (b"GET ", "past the limit"),
        (b"\0\0\0\2\xff\xff", "malformed"),
        (b"\0\0\0\2\x22\0", "not the expected hello"),
    ],
)
def test_a_caller_that_sends_no_hello_is_refused(holder, sent, reason):
    with call(holder) as connection:
        stream = wire.FramedSocket(connection)
        stream.receive("challenge", PATIENCE)
        connection.sendall(sent)
        assert reason in refusal(stream)


def test_silent_callers_cannot_crowd_out_a_reader(holder, monkeypatch):
    monkeypatch.setattr(holder_module, "MAX_STRANGERS", 2)
    with call(holder) as first, call(holder), call(holder):
        stream = wire.FramedSocket(first)
        with pytest.raises(ConnectionError):
            stream.receive("challenge", PATIENCE)
            stream.receive("refusal", holder_module.HELLO_SECONDS / 2)
        pull(holder.endpoint(), holder.data.ctypes.data)


def test_a_device_with_no_memory_is_refused(holder):
    with call(holder) as connection:
        stream = wire.FramedSocket(connection)
        say_hello(holder, stream, device=3)
        assert "device 3" in refusal(stream)


def test_device_memory_is_refused_to_a_stream_that_is_for_host_memory(holder):
    other = noise(8)
    holder.register(Region(other.ctypes.data, 8, "cuda:0", other))
    with call(holder) as connection:
        stream = wire.FramedSocket(connection)
        say_hello(holder, stream)
        stream.await_acceptance()
        read = Frame.Read(addresses=ints(other.ctypes.data).tobytes(), sizes=ints(8).tobytes())
        stream.send(Frame(read=read))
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
    with call(holder) as connection:
        stream = wire.FramedSocket(connection)
        say_hello(holder, stream)
        stream.await_acceptance()
        addresses = (ints(*offsets) + holder.data.ctypes.data).tobytes()
        read = Frame.Read(addresses=addresses, sizes=ints(*sizes).tobytes())
        stream.send(Frame(read=read))
        assert reason in refusal(stream)

"""What a sendrecv holder does with a caller that breaks the protocol."""

import socket
from contextlib import closing

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.transport.regions import HOST
from kuberefit.transport.sendrecv import channel as wire
from kuberefit.transport.sendrecv import holder as holder_module
from kuberefit.transport.sendrecv.group import READER, Group
from kuberefit.v1.documents_pb2 import Endpoint
from kuberefit.v1.sendrecv_pb2 import Frame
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


def say_hello(holder, channel, device=HOST):
    challenge = channel.receive("challenge", PATIENCE).challenge
    proof = wire.proof(holder.endpoint().sendrecv.secret, challenge)
    channel.send(Frame(hello=Frame.Hello(proof=proof, device=device)))
    return proof


def refusal(channel):
    with pytest.raises(TransferFailed) as refused:
        channel.receive("refusal", PATIENCE)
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
        channel = wire.Channel(connection)
        channel.receive("challenge", PATIENCE)
        connection.sendall(sent)
        assert reason in refusal(channel)


def test_silent_callers_cannot_crowd_out_a_reader(holder, monkeypatch):
    monkeypatch.setattr(holder_module, "MAX_STRANGERS", 2)
    monkeypatch.setattr(holder_module, "HELLO_SECONDS", 10 * PATIENCE)
    with call(holder) as first, call(holder), call(holder):
        channel = wire.Channel(first)
        with pytest.raises(ConnectionError):
            channel.receive("challenge", PATIENCE)
            channel.receive("refusal", PATIENCE)
        pull(holder.endpoint(), holder.data.ctypes.data)


def test_a_device_with_no_memory_is_refused(holder):
    with call(holder) as connection:
        channel = wire.Channel(connection)
        say_hello(holder, channel, device=3)
        assert "device 3" in refusal(channel)


def test_a_member_of_the_group_that_lacks_the_proof_is_refused(holder):
    with call(holder) as connection:
        channel = wire.Channel(connection)
        say_hello(holder, channel)
        group = Group(channel, READER, HOST, bytes(32))
        group.greet()
        assert "another process" in refusal(channel)


@pytest.mark.parametrize(
    ("offsets", "sizes", "whole", "reason"),
    [
        ([], [], 0, "1 to 65536 spans"),
        ([0, 8], [8], 0, "each with a size"),
        ([0], [8], 2, "cannot take 2 messages"),
        ([0] * 200, [1] * 200, 200, "cannot take 200 messages"),
        ([0], [-8], 1, "no empty span"),
        ([0] * 4, [2**62] * 4, 0, "bytes"),
        ([0] * 5000, [SIZE] * 5000, 0, "bytes"),
        ([1], [SIZE], 1, "outside the memory"),
        ([0, -1], [8, 8], 0, "outside the memory"),
    ],
)
def test_a_bad_request_is_refused(holder, offsets, sizes, whole, reason):
    with call(holder) as connection:
        channel = wire.Channel(connection)
        group = Group(channel, READER, HOST, say_hello(holder, channel))
        group.greet()
        addresses = (ints(*offsets) + holder.data.ctypes.data).tobytes()
        read = Frame.Read(addresses=addresses, sizes=ints(*sizes).tobytes(), whole=whole)
        channel.send(Frame(read=read))
        assert reason in refusal(channel)

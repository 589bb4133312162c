"""How sendrecv opens, shares and ends the TCP streams that carry host memory."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.sendrecv import holder as holder_module
from kuberefit.net.transports.sendrecv import wire
from kuberefit.net.transports.sendrecv.reader import MAX_STREAMS
from kuberefit.v1.transport_pb2 import Endpoint, Frame
from tests.transport.peers import (
    MIB,
    PATIENCE,
    eventually,
    holder_process,
    new_switch,
    noise,
    peer,
    read_for_ever,
    registered,
    start_copy,
)

SIZE = 16 * MIB


@pytest.fixture
def holder():
    with closing(new_switch("sendrecv")) as switch:
        switch.data = registered(switch, noise(SIZE))
        yield switch


@pytest.fixture
def reader():
    with closing(new_switch("sendrecv")) as switch:
        switch.into = registered(switch, np.zeros(SIZE, np.uint8))
        yield switch


@pytest.fixture
def new_threads(holder, reader):
    """Gives the threads of that name which have started during the test."""
    before = set(threading.enumerate())
    return lambda name: [t for t in set(threading.enumerate()) - before if name in t.name]


@contextmanager
def scripted_holder(holder, backlog=16):
    """A socket that stands in for the holder, and an endpoint that leads there."""
    with socket.create_server(("127.0.0.1", 0), backlog=backlog) as listener:
        listener.settimeout(PATIENCE)
        endpoint = Endpoint.FromString(holder.endpoint().SerializeToString())
        endpoint.sendrecv.port = listener.getsockname()[1]
        yield listener, endpoint


def next_request(listener):
    """Let a stream in, and accept its first request."""
    connection = listener.accept()[0]
    stream = wire.FramedSocket(connection)
    stream.send(Frame(challenge=b"anything"))
    stream.receive("hello", PATIENCE)
    stream.accept()
    stream.receive("read", PATIENCE, wire.READ_FRAME)
    stream.accept()
    return connection


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_reads_in_turn_share_one_stream(holder, reader, new_threads):
    link = reader.link(holder.endpoint(), "sendrecv")
    assert not new_threads("kuberefit")
    for _ in range(20):
        assert start_copy(link, holder.data.ctypes.data, reader.into[:MIB]).wait(PATIENCE)
    assert len(new_threads("receive")) == len(new_threads("send")) == 1


@pytest.mark.parametrize(("cores", "streams"), [(1, 1), (4, 2), (64, MAX_STREAMS)])
def test_a_large_read_uses_as_many_streams_as_the_cores_and_the_limit_allow(
    holder, reader, new_threads, monkeypatch, cores, streams
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(wire, "MAX_BYTES", MIB)
    with scripted_holder(holder) as (listener, endpoint):
        link = reader.link(endpoint, "sendrecv")
        transfer = start_copy(link, holder.data.ctypes.data, reader.into)
        connections = [next_request(listener) for _ in range(streams)]
        assert len(new_threads("receive")) == streams and not transfer.settled
        for connection in connections:
            connection.close()


def test_reads_go_on_when_the_holder_has_room_for_only_one_stream(holder, reader, monkeypatch):
    monkeypatch.setattr(holder_module, "MAX_CALLERS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(wire, "MAX_BYTES", MIB)
    link = reader.link(holder.endpoint(), "sendrecv")
    assert start_copy(link, holder.data.ctypes.data, reader.into).wait(PATIENCE)
    assert np.array_equal(reader.into, holder.data)


def test_bytes_that_trickle_in_are_counted_and_land_in_their_spans(holder, reader):
    offsets, sizes = np.arange(3000) * 16, np.full(3000, 10)
    sent = noise(30_000)
    with scripted_holder(holder) as (listener, endpoint):
        spans = holder.data.ctypes.data + offsets, reader.into.ctypes.data + offsets, sizes
        transfer = reader.link(endpoint, "sendrecv").read(*spans)
        with next_request(listener) as connection:
            for start, end in [(0, 3), (3, 7), (7, 20_480), (20_480, 29_999)]:
                connection.sendall(sent[start:end])
                eventually(lambda: transfer.landed_bytes == end)  # noqa: B023
                assert not transfer.wait(0)
            connection.sendall(sent[-1:])
            assert transfer.wait(PATIENCE)
    rows = reader.into[:48_000].reshape(3000, 16)
    assert np.array_equal(rows[:, :10].ravel(), sent) and not rows[:, 10:].any()


def test_a_holder_that_falls_silent_mid_read_is_given_up(holder, reader, monkeypatch):
    with scripted_holder(holder) as (listener, endpoint):
        link = reader.link(endpoint, "sendrecv")
        transfer = start_copy(link, holder.data.ctypes.data, reader.into[:8])
        with next_request(listener) as connection:
            monkeypatch.setattr(wire, "PATIENCE", 0.01)
            connection.sendall(b"half")
            with pytest.raises(TransferFailed, match="no byte has moved"):
                transfer.wait(PATIENCE)
    assert transfer.settled and transfer.landed_bytes == 4


@pytest.mark.parametrize("stage", ["connecting", "waiting for the challenge"])
def test_a_stream_that_is_not_yet_open_blocks_neither_read_nor_forget(
    holder, reader, new_threads, stage
):
    with scripted_holder(holder, backlog=0) as (listener, endpoint), socket.socket() as filler:
        if stage == "connecting":
            # The kernel ignores a caller once the backlog is full.
            filler.connect(listener.getsockname())
        link = reader.link(endpoint, "sendrecv")
        transfer = start_copy(link, holder.data.ctypes.data, reader.into)
        assert not transfer.wait(0.05)
        reader.forget(endpoint.agent)
        assert transfer.settled
        with pytest.raises(TransferFailed, match="closed"):
            transfer.wait(0)
        eventually(lambda: not new_threads("receive"))


def test_a_read_fails_with_the_cause_when_no_thread_can_start(holder, reader, monkeypatch):
    def fail(thread):
        raise RuntimeError("can't start new thread")

    link = reader.link(holder.endpoint(), "sendrecv")
    with monkeypatch.context() as patch, pytest.raises(TransferFailed, match="new thread"):
        patch.setattr(threading.Thread, "start", fail)
        start_copy(link, holder.data.ctypes.data, reader.into).wait(PATIENCE)
    assert start_copy(link, holder.data.ctypes.data, reader.into).wait(PATIENCE)


def test_a_holder_that_has_gone_leaves_no_thread_and_no_socket(reader, new_threads):
    with holder_process("sendrecv", SIZE) as gone:
        before = open_descriptors()
        link = reader.link(gone.endpoint, "sendrecv")
        assert start_copy(link, gone.address, reader.into).wait(PATIENCE)
    eventually(lambda: not new_threads("kuberefit") and open_descriptors() <= before)


def test_a_reader_that_has_gone_leaves_no_thread_and_no_socket(holder, new_threads):
    where = holder.endpoint().SerializeToString(), holder.data.ctypes.data, SIZE
    with peer(read_for_ever, "sendrecv", *where) as gone:
        gone.hear()
        streams, during = len(new_threads("send")), open_descriptors()
    eventually(lambda: not new_threads("kuberefit") and open_descriptors() <= during - streams)


def test_an_idle_link_wakes_no_thread(holder, reader, new_threads):
    def switches():
        files = [Path(f"/proc/self/task/{t.native_id}/status") for t in new_threads("kuberefit")]
        return sorted(line for f in files for line in f.read_text().splitlines() if "ctxt" in line)

    def stays_asleep():
        before = switches()
        time.sleep(1.2 * wire._TICK)
        return before and switches() == before

    link = reader.link(holder.endpoint(), "sendrecv")
    assert start_copy(link, holder.data.ctypes.data, reader.into).wait(PATIENCE)
    eventually(stays_asleep)


HOLDER_AND_READER = """
import sys
import numpy as np
from tests.transport.peers import new_switch, noise, registered, start_copy

holder, reader = new_switch("sendrecv"), new_switch("sendrecv")
data, into = registered(holder, noise(1 << 24)), registered(reader, np.zeros(1 << 24, np.uint8))
assert start_copy(reader.link(holder.endpoint(), "sendrecv"), data.ctypes.data, into).wait(60)
reader.close()
holder.close()
assert np.array_equal(data, into) and "torch" not in sys.modules
"""


def test_neither_end_imports_torch_for_host_memory():
    subprocess.run([sys.executable, "-c", HOLDER_AND_READER], check=True, timeout=PATIENCE)

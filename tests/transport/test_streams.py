"""How sendrecv opens, shares and ends the TCP streams that carry host memory."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kuberefit.errors import TransferFailed
from kuberefit.net import listener as listening
from kuberefit.net.connection import KEY_BYTES, TICK_SECONDS
from kuberefit.net.protocol import copy
from kuberefit.net.transports.sendrecv import stream as streams
from kuberefit.net.transports.sendrecv.backend import MAX_STREAMS
from kuberefit.v1.transport_pb2 import Frame
from tests.transport.peers import (
    MIB,
    WAIT,
    eventually,
    holder_process,
    ints,
    new_selector,
    noise,
    open_descriptors,
    peer,
    read_for_ever,
    registered,
    start_copy,
)

SIZE = 16 * MIB


@pytest.fixture
def holder():
    with closing(new_selector("sendrecv")) as selector:
        selector.data = registered(selector, noise(SIZE))
        yield selector


@pytest.fixture
def reader():
    with closing(new_selector("sendrecv")) as selector:
        selector.into = registered(selector, np.zeros(SIZE, np.uint8))
        yield selector


@pytest.fixture
def new_threads(holder, reader):
    """Gives the threads of that name which have started during the test."""
    before = set(threading.enumerate())
    return lambda name: [t for t in set(threading.enumerate()) - before if name in t.name]


@contextmanager
def scripted_holder(holder):
    """The holder leaves each stream's first request to the test, which gets its connection."""
    requests, over = SimpleQueue(), threading.Event()

    def serve(connection, hello):
        connection.send_frame(Frame(paired=False))
        connection.receive_frame("read", streams.MAX_READ_FRAME)
        requests.put(connection)
        over.wait()

    holder.listener.handlers["stream"] = serve
    try:
        yield lambda: requests.get(timeout=WAIT)
    finally:
        over.set()


def test_reads_in_turn_share_one_stream(holder, reader, new_threads):
    link = reader.link(holder.endpoint(), "sendrecv")
    assert not new_threads("kuberefit")
    for _ in range(20):
        assert start_copy(link, holder.data.ctypes.data, reader.into[:MIB]).wait(WAIT)
    assert len(new_threads("receive")) == len(new_threads("send")) == 1


@pytest.mark.parametrize(("cores", "count"), [(1, 1), (4, 2), (64, MAX_STREAMS)])
def test_a_large_read_uses_as_many_streams_as_the_cores_and_the_limit_allow(
    holder, reader, new_threads, monkeypatch, cores, count
):
    monkeypatch.setattr("kuberefit.net.transports.sendrecv.backend.usable_cores", lambda: cores)
    monkeypatch.setattr(streams, "MAX_BYTES", MIB)
    with scripted_holder(holder) as next_request:
        link = reader.link(holder.endpoint(), "sendrecv")
        transfer = start_copy(link, holder.data.ctypes.data, reader.into)
        for _ in range(count):
            next_request()
        assert len(new_threads("receive")) == count and not transfer.settled


def test_reads_go_on_when_the_holder_has_room_for_only_one_stream(holder, reader, monkeypatch):
    monkeypatch.setattr(listening, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr("kuberefit.net.transports.sendrecv.backend.usable_cores", lambda: 64)
    monkeypatch.setattr(streams, "MAX_BYTES", MIB)
    link = reader.link(holder.endpoint(), "sendrecv")
    assert start_copy(link, holder.data.ctypes.data, reader.into).wait(WAIT)
    assert np.array_equal(reader.into, holder.data)


@pytest.mark.parametrize("sealed", [True, False])
def test_bytes_that_trickle_in_are_counted_and_land_in_their_spans(holder, reader, sealed):
    offsets, sizes = np.arange(3000) * 16, np.full(3000, 10)
    data, key = noise(30_000), os.urandom(KEY_BYTES) if sealed else b""
    sent = data.tobytes()
    if sealed:
        sent = AESGCM(key[:16]).encrypt(key[16:] + bytes(4), sent, None)
    reader.encrypt = sealed
    with scripted_holder(holder) as next_request:
        spans = holder.data.ctypes.data + offsets, reader.into.ctypes.data + offsets, sizes
        transfer = reader.link(holder.endpoint(), "sendrecv").read(*spans)
        (connection := next_request()).send_frame(Frame(key=key))
        for start, end in [(0, 3), (3, 7), (7, 20_480), (20_480, 29_999)]:
            os.write(connection.fileno(), sent[start:end])
            eventually(lambda: transfer.landed_bytes == end)  # noqa: B023
            assert not transfer.wait(0)
        os.write(connection.fileno(), sent[29_999:])
        assert transfer.wait(WAIT) and transfer.landed_bytes == 30_000
    rows = reader.into[:48_000].reshape(3000, 16)
    assert np.array_equal(rows[:, :10].ravel(), data) and not rows[:, 10:].any()


@pytest.mark.parametrize("sealed", [True, False])
def test_a_holder_that_falls_silent_mid_read_is_given_up(holder, reader, monkeypatch, sealed):
    monkeypatch.setattr(listening, "STREAM_SECONDS", 2)
    reader.encrypt = sealed
    with scripted_holder(holder) as next_request:
        link = reader.link(holder.endpoint(), "sendrecv")
        transfer = start_copy(link, holder.data.ctypes.data, reader.into[:8])
        (connection := next_request()).send_frame(Frame(key=bytes(KEY_BYTES if sealed else 0)))
        os.write(connection.fileno(), b"half")
        with pytest.raises(TransferFailed, match="no byte has come"):
            transfer.wait(WAIT)
    assert transfer.settled and transfer.landed_bytes == 4


def test_a_reader_that_asked_for_sealed_bytes_takes_no_open_ones(holder, reader):
    with scripted_holder(holder) as next_request:
        link = reader.link(holder.endpoint(), "sendrecv")
        transfer = start_copy(link, holder.data.ctypes.data, reader.into[:8])
        with suppress(OSError):
            next_request().send_spans(ints(holder.data.ctypes.data), ints(8), sealed=False)
        with pytest.raises(TransferFailed, match="key"):
            transfer.wait(WAIT)
    assert not reader.into[:8].any()


@pytest.mark.parametrize("stage", ["connecting", "in the handshake"])
def test_a_stream_that_is_not_yet_open_blocks_neither_read_nor_forget(
    holder, reader, new_threads, stage
):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, socket.socket() as filler:
        endpoint = copy(holder.endpoint())
        endpoint.sendrecv.port = listener.getsockname()[1]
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
        start_copy(link, holder.data.ctypes.data, reader.into).wait(WAIT)
    assert start_copy(link, holder.data.ctypes.data, reader.into).wait(WAIT)


def test_a_holder_that_has_gone_leaves_no_thread_and_no_socket(reader, new_threads):
    with holder_process("sendrecv", SIZE) as gone:
        before = open_descriptors()
        link = reader.link(gone.endpoint, "sendrecv")
        assert start_copy(link, gone.address, reader.into).wait(WAIT)
    eventually(lambda: not new_threads("kuberefit") and open_descriptors() <= before)


def test_a_reader_that_has_gone_leaves_no_thread_and_no_socket(holder, new_threads):
    where = holder.endpoint().SerializeToString(), holder.data.ctypes.data, SIZE
    with peer(read_for_ever, "sendrecv", *where) as gone:
        gone.hear()
        count, during = len(new_threads("send")), open_descriptors()
    eventually(lambda: not new_threads("kuberefit") and open_descriptors() <= during - count)


def test_an_idle_link_wakes_no_thread(holder, reader, new_threads):
    def switches():
        files = [Path(f"/proc/self/task/{t.native_id}/status") for t in new_threads("kuberefit")]
        return sorted(line for f in files for line in f.read_text().splitlines() if "ctxt" in line)

    def stays_asleep():
        before = switches()
        time.sleep(1.2 * TICK_SECONDS)
        return before and switches() == before

    link = reader.link(holder.endpoint(), "sendrecv")
    assert start_copy(link, holder.data.ctypes.data, reader.into).wait(WAIT)
    eventually(stays_asleep)


HOLDER_AND_READER = """
import sys
import numpy as np
from tests.transport.peers import new_selector, noise, registered, start_copy

holder, reader = new_selector("sendrecv"), new_selector("sendrecv")
data, into = registered(holder, noise(1 << 24)), registered(reader, np.zeros(1 << 24, np.uint8))
assert start_copy(reader.link(holder.endpoint(), "sendrecv"), data.ctypes.data, into).wait(60)
reader.close()
holder.close()
assert np.array_equal(data, into) and "torch" not in sys.modules
"""


def test_neither_end_imports_torch_for_host_memory():
    subprocess.run([sys.executable, "-c", HOLDER_AND_READER], check=True, timeout=WAIT)

"""Whom a listener admits, and what crosses its connections. Every peer here is the test's own."""

import os
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import pytest

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.net import listener as listening
from kuberefit.net import queries
from kuberefit.net.connection import MAX_SHORT_BYTES, RECORD_BYTES, TAG_BYTES, Connection
from kuberefit.net.listener import Listener
from kuberefit.net.protocol import copy
from kuberefit.net.queries import PeerClient, answer_queries
from kuberefit.net.timing import Silent
from kuberefit.v1.peer_pb2 import PeerRequest, PeerResponse
from kuberefit.v1.transport_pb2 import Contact, Frame
from tests.support.forks import FORKS
from tests.transport.peers import (
    MIB,
    WAIT,
    eventually,
    new_selector,
    noise,
    open_descriptors,
    peer,
    registered,
    start_copy,
)
from tests.transport.tap import Tap

RECORD = RECORD_BYTES + TAG_BYTES
SIZE = 3 * RECORD_BYTES


def echoing(name="holder"):
    """A listener that answers each query with its `tiles`, and notes them in `.asked`."""
    listener = Listener(name, "127.0.0.1")
    listener.asked = []

    def echo(request):
        listener.asked.append(request.query.tiles)
        if request.query.tile_set:
            raise InvalidMessage(f"There is no {request.query.tile_set}.")
        return PeerResponse(offer={"absent": request.query.tiles})

    listener.handlers["queries"] = lambda connection, _: answer_queries(connection, echo)
    return listener


@pytest.fixture
def listener():
    with closing(echoing()) as listener:
        yield listener


@pytest.fixture
def client():
    with closing(PeerClient()) as client:
        yield client


def ask(client, contact, data=b"hello", **query):
    (answer,) = client.call([(contact, PeerRequest(query={"tiles": data, **query}))])
    if isinstance(answer, Exception):
        raise answer
    return answer.offer.absent


def call(listener):
    return socket.create_connection(("127.0.0.1", listener.contact.port), WAIT)


def is_dropped(caller):
    with suppress(ConnectionError):
        while caller.recv(1 << 16):
            pass
    return True


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return changed


# Queries


def test_queries_of_any_size_are_answered_on_one_connection_and_never_in_the_clear(
    listener, client
):
    around_a_record = range(MAX_SHORT_BYTES - 9, MAX_SHORT_BYTES - 3)
    with closing(Tap(listener.contact)) as tap:
        for size in (32, *around_a_record, 20 * MIB, 32):
            data = os.urandom(size)
            assert ask(client, tap.contact, data) == data
            assert data[-32:] not in tap.up and data[-32:] not in tap.down
        assert listener.contact.secret not in tap.up and len(listener._connections) == 1


def test_a_refused_query_gives_its_cause_and_the_next_is_answered(listener, client):
    with pytest.raises(TransferFailed, match="There is no such store"):
        ask(client, listener.contact, tile_set="such store")
    assert ask(client, listener.contact) == b"hello"


@pytest.mark.parametrize("size", [32, MIB], ids=["in TLS", "as a record"])
@pytest.mark.parametrize("fault", ["altered", "replayed", "cut short"])
def test_an_answer_that_is_not_the_holders_is_refused(listener, client, size, fault):
    with closing(Tap(listener.contact)) as tap:
        ask(client, tap.contact)
        tap.down.clear()
        ask(client, tap.contact, bytes(size))
        last = bytes(tap.down)
        faults = {
            "altered": lambda data: flipped(data, -20),
            "replayed": lambda data: last,
            "cut short": lambda data: data[:-1],
        }
        tap.change_next(len(last), faults[fault])
        with pytest.raises(TransferFailed, match="gave no answer"):
            ask(client, tap.contact, bytes(size))
        assert ask(client, tap.contact) == b"hello"


def test_a_connection_that_is_played_again_gets_no_answer(listener, client):
    with closing(Tap(listener.contact)) as tap, call(listener) as again:
        ask(client, tap.contact)
        again.sendall(tap.up)
        assert is_dropped(again) and listener.asked == [b"hello"]


def test_a_wrong_secret_is_refused(listener, client):
    contact = copy(listener.contact)
    contact.secret = bytes(len(contact.secret))
    with pytest.raises(TransferFailed, match="the secret is wrong"):
        ask(client, contact)
    assert not listener.asked


def test_a_listener_with_another_certificate_is_not_shown_the_secret(listener, client):
    with closing(echoing()) as other:
        # It would admit the reader, if that said hello.
        other.contact.secret = listener.contact.secret
        contact = copy(listener.contact)
        contact.port = other.contact.port
        with pytest.raises(TransferFailed, match="another process listens there"):
            ask(client, contact)
        assert not other.asked


def test_holders_that_hang_fail_no_other_call(client, monkeypatch):
    def hang(connection, _):
        """It answers once, and then neither reads nor writes."""
        connection.receive()
        connection.send(b"")
        over.wait(WAIT)

    over = threading.Event()
    with ExitStack() as stack:
        listeners = [stack.enter_context(closing(echoing(f"holder-{n}"))) for n in range(5)]
        stack.callback(over.set)
        for listener in listeners[1:4]:
            listener.handlers["queries"] = hang
        client.call([(listener.contact, PeerRequest()) for listener in listeners])
        # Those of 16 MiB fill the sockets, so the second holder hangs its call in mid-request.
        data = [b"a" * 16 * MIB, b"b" * 16 * MIB, b"c", b"d", b"e", b"f" * MIB]
        calls = [
            (listener.contact, PeerRequest(query={"tiles": tiles}))
            for listener, tiles in zip([*listeners, listeners[0]], data, strict=True)
        ]
        monkeypatch.setattr(queries, "QUERY_SECONDS", 2.0)
        first, *hung, fifth, sixth = client.call(calls)
    assert [each.offer.absent for each in (first, fifth, sixth)] == [data[0], *data[4:]]
    assert [type(each) for each in hung] == [Silent] * 3


def test_a_holder_that_says_nothing_is_silent_and_one_that_is_gone_is_not(client, monkeypatch):
    monkeypatch.setattr(queries, "QUERY_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        contact = Contact(host="127.0.0.1", port=mute.getsockname()[1])
        with pytest.raises(Silent):
            ask(client, contact)
    with pytest.raises(TransferFailed, match="refused") as failure:
        ask(client, contact)
    assert not isinstance(failure.value, Silent)


# Strangers


def tls_client(newest):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = newest
    return context


def test_tls_before_1_3_is_refused(listener):
    with call(listener) as caller, pytest.raises(OSError):
        tls_client(ssl.TLSVersion.TLSv1_2).wrap_socket(caller)


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (b"\xff\xff", "malformed"),
        (Frame(read={}).SerializeToString(), "not the expected hello"),
        (bytes(MAX_SHORT_BYTES + 1), "it is over"),
    ],
    ids=["junk", "a request", "a long message"],
)
def test_a_caller_that_sends_no_hello_is_refused(listener, sent, reason):
    with closing(Connection(call(listener), WAIT)) as connection:
        connection.handshake(tls_client(ssl.TLSVersion.TLSv1_3))
        with suppress(ConnectionError):
            connection.send(sent)
        with pytest.raises(TransferFailed, match=reason):
            connection.receive_frame(None)


def test_a_stranger_that_drips_bytes_is_dropped_and_a_quiet_reader_is_not(
    listener, client, monkeypatch
):
    ask(client, listener.contact)
    monkeypatch.setattr(listening, "HELLO_SECONDS", 0.1)
    with call(listener) as slow, pytest.raises(ConnectionError):
        slow.sendall(b"\x16\x03\x01\x3f\xff")
        for _ in range(20 * WAIT):
            slow.sendall(b"\0")
            time.sleep(0.05)
    assert not client.departed()


def test_silent_strangers_cannot_crowd_out_a_reader(listener, client, monkeypatch):
    monkeypatch.setattr(listening, "MAX_STRANGERS", 2)
    monkeypatch.setattr(listening, "HELLO_SECONDS", 10 * WAIT)
    with call(listener) as first, call(listener):
        assert ask(client, listener.contact) == b"hello" and is_dropped(first)


def test_more_readers_than_there_are_places_for_strangers_all_get_in(listener, monkeypatch):
    monkeypatch.setattr(listening, "MAX_STRANGERS", 2)
    monkeypatch.setattr(listening, "CROWDED_HELLO_SECONDS", WAIT)
    with ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        clients = [stack.enter_context(closing(PeerClient())) for _ in range(32)]
        assert set(pool.map(lambda client: ask(client, listener.contact), clients)) == {b"hello"}


# Descriptors


def test_calls_that_succeed_or_fail_leave_no_descriptor_and_no_thread():
    descriptors, threads = open_descriptors(), set(threading.enumerate())
    with closing(echoing()) as listener, closing(PeerClient()) as client:
        for field, value in (("secret", b"wrong"), ("fingerprint", b"wrong"), ("port", 1 << 16)):
            contact = copy(listener.contact)
            setattr(contact, field, value)
            with pytest.raises(TransferFailed):
                ask(client, contact)
        ask(client, listener.contact)
        call(listener).close()
    eventually(lambda: open_descriptors() <= descriptors and set(threading.enumerate()) <= threads)


def listen_and_fork(pipe, until, closes):
    listener = echoing()
    pipe.send(listener.contact.SerializeToString())
    pipe.recv()
    if not os.fork():
        if closes:
            listener.close()
        pipe.send("forked")
        with suppress(EOFError):
            until.recv()
        os._exit(0)
    pipe.recv()


@pytest.mark.parametrize("closes", [False, True])
def test_a_forked_child_neither_disturbs_its_parent_nor_hides_its_death(client, closes):
    until, alive = FORKS.Pipe(duplex=False)
    with alive, until, peer(listen_and_fork, until, closes) as parent:
        contact = Contact.FromString(parent.hear())
        ask(client, contact)
        parent.pipe.send("fork")
        parent.hear()
        with closing(PeerClient()) as newcomer:
            assert ask(client, contact) == ask(newcomer, contact) == b"hello"
        os.kill(parent.process.pid, signal.SIGKILL)
        eventually(lambda: client.departed() == ["holder"])
        alive.send("leave")


# Bulk streams


@contextmanager
def tapped_link():
    """Gives a tap, and a function that reads SIZE bytes through it into `tap.into`."""
    with closing(new_selector("sendrecv")) as holder, closing(new_selector()) as reader:
        data, into = registered(holder, noise(SIZE)), registered(reader, np.zeros(SIZE, np.uint8))
        endpoint = copy(holder.endpoint())
        with closing(Tap(endpoint.sendrecv)) as tap:
            endpoint.sendrecv.CopyFrom(tap.contact)
            tap.data, tap.into, tap.reader = data, into, reader
            link = reader.link(endpoint, "sendrecv")

            def read():
                tap.down.clear()
                into[:] = 0
                assert start_copy(link, data.ctypes.data, into).wait(WAIT)
                assert np.array_equal(into, data)
                return bytes(tap.down)

            yield tap, read


def test_the_reader_seals_or_opens_its_next_read_and_requests_are_sealed_either_way():
    with tapped_link() as (tap, read):
        assert tap.reader.encrypt
        for encrypt in (True, False, True, False):
            tap.reader.encrypt = encrypt
            assert (tap.data[:32].tobytes() in read()) != encrypt
        assert tap.data.ctypes.data.to_bytes(8, "little") not in tap.up


def test_equal_bytes_never_give_equal_records():
    with tapped_link() as (tap, read):
        tap.data[:] = 7
        records = [sent[-n * RECORD :][:32] for sent in (read(), read()) for n in (1, 2, 3)]
        assert len(set(records)) == 6


@pytest.mark.parametrize(
    "fault", ["a bit", "the tag", "the order", "one twice", "the last read's", "cut short"]
)
def test_a_record_that_is_not_the_holders_fails_the_read_and_leaves_no_byte(fault):
    with tapped_link() as (tap, read):
        read()
        last = read()
        second, third = len(last) - 2 * RECORD, len(last) - RECORD
        faults = {
            "a bit": lambda data: flipped(data, second + 9),
            "the tag": lambda data: flipped(data, third - 1),
            "the order": lambda data: data[:second] + data[third:] + data[second:third],
            "one twice": lambda data: data[:second] + data[second - RECORD : third],
            "the last read's": lambda data: data[:second] + last[second:],
            "cut short": lambda data: data[: third - 1],
        }
        tap.change_next(len(last), faults[fault])
        with pytest.raises(TransferFailed, match="closed" if fault == "cut short" else "altered"):
            read()
        assert np.array_equal(tap.into[:RECORD_BYTES], tap.data[:RECORD_BYTES])
        assert not tap.into[RECORD_BYTES:].any()
        read()

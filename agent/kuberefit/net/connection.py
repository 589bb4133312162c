"""One authenticated TCP connection between two processes, for messages and for bulk bytes.

TLS 1.3 authenticates the listener by its certificate's fingerprint, and carries the messages.
Python's TLS takes the GIL again for every 16 KiB, so whatever is larger follows on the same socket
as AES-GCM records, under a key that TLS has just carried:

    a short message   TLS(length, message)
    a long message    TLS(length, key), one record
    sealed spans      TLS(Frame(key)), a record for each RECORD_BYTES
    open spans        TLS(Frame(key=b"")), the bytes

A record is its ciphertext and its tag, and its nonce counts the records under that key. Both ends
know each length from TLS, so one that is altered, replayed, moved or cut short fails the read.

Hazards:
- A key must seal only one message or one list of spans, since the count begins at 0 under each.
- TLS runs on memory buffers and is given one of its records at a time. On the socket itself it
  could read ahead into the bytes that follow.
- Until a read has ended well, its destination may hold bytes whose tag has not been checked.
- After any error the two ends may be out of step, so the connection must be closed.
"""

from __future__ import annotations

import ctypes
import errno
import hashlib
import ipaddress
import os
import select
import socket
import ssl
import struct
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import DecodeError

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.forks import close_on_fork
from kuberefit.net.protocol import MAX_MESSAGE_BYTES, require
from kuberefit.v1.transport_pb2 import Contact, Frame

T = TypeVar("T")

# Each record costs a few turns of the GIL. Each stream that is busy holds one in memory.
RECORD_BYTES = 1 << 20
TAG_BYTES = 16
# A key is an AES-128 key, and then a salt with which its nonces begin, as in TLS.
KEY_BYTES, _AES_BYTES = 24, 16
_LENGTH = struct.Struct("<I")
_TLS_HEADER_BYTES, _TLS_RECORD_BYTES = 5, 16 << 10
MAX_SHORT_BYTES = _TLS_RECORD_BYTES - _LENGTH.size
_FORGED = "Refused a record: it was altered on its way."
_CLOSED = "the connection was closed"
_AT_ONCE = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL

CONNECT_SECONDS = 20.0
# How often a thread that expects bytes returns from the kernel, to count them and see the time.
TICK_SECONDS = 0.5
_SAME_HOST_BUFFER = 256 << 10


class Wait(NamedTuple):
    """A socket, and the event of `poll` that an exchange needs before it can go on."""

    descriptor: int
    event: int


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def fingerprint(certificate: bytes) -> bytes:
    """Name a certificate, given in DER. Only a second preimage could pass for it."""
    return hashlib.sha256(certificate).digest()[:16]


class Connection:
    """One end of a connection. One thread uses it, and any other may interrupt it.

    A call fails when the peer has moved no byte for `timeout` seconds. The socket blocks and the
    kernel keeps that time, so that one system call can move megabytes.
    """

    _tls: ssl.SSLObject

    def __init__(self, tcp: socket.socket, timeout: float) -> None:
        self._socket, self._timeout = close_on_fork(tcp), timeout
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._closing = threading.Lock()
        self._interrupted = False
        tcp.setblocking(True)
        self._set_timeout(socket.SO_SNDTIMEO, timeout)
        self._set_timeout(socket.SO_RCVTIMEO, TICK_SECONDS)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # An idle connection to a machine that is gone ends in two minutes.
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    def dial(self, contact: Contact, hello: Frame.Hello) -> None:
        """Connect to a listener, check its certificate, and only then show it the secret."""
        self._connect(contact.host, contact.port)
        self.handshake(_client_context())
        if fingerprint(self._tls.getpeercert(binary_form=True) or b"") != contact.fingerprint:
            raise ConnectionError("another process listens there")
        frame = Frame(hello=hello)
        frame.hello.secret = contact.secret
        self.send_frame(frame)
        self.receive_frame(None)

    def handshake(self, context: ssl.SSLContext) -> None:
        server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server)
        self._run_tls(self._tls.do_handshake)
        self._flush()

    def wait_without_limit(self) -> None:
        """Let receiving take any time, as a holder does between a reader's requests."""
        self._set_timeout(socket.SO_RCVTIMEO, 0)

    def tune_for_sending(self) -> None:
        """Within one host, keep so little in flight that the reader copies it from the cache.

        Nothing is congested there either, so BBR's pacing would only cost timers. A real link
        keeps the kernel's settings, whose buffers grow to fit its rate and delay.
        """
        if self.within_host:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SAME_HOST_BUFFER)
            with suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    @property
    def within_host(self) -> bool:
        peer = self._socket.getpeername()[0]
        return peer == self._socket.getsockname()[0] or ipaddress.ip_address(peer).is_loopback

    @property
    def hung_up(self) -> bool:
        """Whether either end has closed or interrupted it."""
        return self._poll(select.POLLRDHUP, 0)

    def fileno(self) -> int:
        return self._socket.fileno()

    def interrupt(self) -> None:
        """Wake any thread that waits on the socket, and make all later calls fail."""
        with self._closing, suppress(OSError):
            self._interrupted = True
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    # Messages

    def send(self, message: bytes, flags: int = 0) -> None:
        *first, last = self._seal(message)
        for data in first:
            self._send_all(data, socket.MSG_MORE)
        self._send_all(last, flags)

    def receive(self, limit: int = MAX_MESSAGE_BYTES) -> bytes:
        self._take_tls_record()
        length, rest = _head(self._run_tls(lambda: self._tls.read(_TLS_RECORD_BYTES)), limit)
        if length <= MAX_SHORT_BYTES:
            return rest
        return _unseal(rest, self._exactly(length + TAG_BYTES))

    def exchange(self, message: bytes) -> Generator[Wait, None, bytes]:
        """Send a message and return the reply. It never blocks, and the caller keeps the time."""
        unsent = memoryview(b"".join(self._seal(message)))
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent, _AT_ONCE) :]
            except BlockingIOError:
                yield Wait(self.fileno(), select.POLLOUT)
        del unsent  # Even empty, it holds the whole message.
        yield Wait(self.fileno(), select.POLLIN)
        header = yield from self._arriving(_TLS_HEADER_BYTES)
        self._incoming.write(header + (yield from self._arriving(_tls_length(header))))
        length, rest = _head(self._tls.read(_TLS_RECORD_BYTES), MAX_MESSAGE_BYTES)
        if length <= MAX_SHORT_BYTES:
            return rest
        return _unseal(rest, (yield from self._arriving(length + TAG_BYTES)))

    def _seal(self, message: bytes) -> list[bytes]:
        """Return what crosses the socket for a message."""
        length = _LENGTH.pack(len(message))
        if len(message) <= MAX_SHORT_BYTES:
            self._tls.write(length + message)
            return [self._outgoing.read()]
        key = os.urandom(KEY_BYTES)
        record = AESGCM(key[:_AES_BYTES]).encrypt(_nonce(key, 0), message, None)
        self._tls.write(length + key)
        return [self._outgoing.read(), record]

    def send_frame(self, frame: Frame, flags: int = 0) -> None:
        self.send(frame.SerializeToString(), flags)

    def receive_frame(self, kind: str | None, limit: int = MAX_SHORT_BYTES) -> Frame:
        """Read a frame of that kind, or with None an acceptance. A refusal is TransferFailed."""
        try:
            frame = Frame.FromString(self.receive(limit))
        except DecodeError:
            raise InvalidMessage("Refused a message: it is malformed.") from None
        if frame.HasField("refusal"):
            raise TransferFailed(frame.refusal)
        require(frame.WhichOneof("body") == kind, f"it is not the expected {kind or 'acceptance'}")
        return frame

    # Spans of host memory. The caller vouches for the addresses.

    def send_spans(self, addresses: Ints, sizes: Ints, sealed: bool) -> None:
        key = os.urandom(KEY_BYTES) if sealed else b""
        self.send_frame(Frame(key=key), socket.MSG_MORE)
        if not sealed:
            self._move(_libc.sendmsg, addresses, sizes, lambda _: None)
            return
        with _record_buffer() as record:
            for number, (pieces, nbytes) in enumerate(_cut_into_records(addresses, sizes)):
                encryptor, at = _cipher(key, number).encryptor(), 0
                for piece in pieces if len(pieces) <= _FEW_PIECES else [b"".join(pieces)]:
                    at += encryptor.update_into(piece, record[at:])
                encryptor.finalize()
                record[nbytes : nbytes + TAG_BYTES] = encryptor.tag
                self._send_all(record[: nbytes + TAG_BYTES])

    def receive_spans(
        self, addresses: Ints, sizes: Ints, sealed: bool, arrived: Callable[[int], None]
    ) -> None:
        """Fill the spans, and tell `arrived` of the bytes as they come.

        A record is decrypted straight into its place, which is zeroed if it proves to be forged.
        """
        key = self.receive_frame("key").key
        require(len(key) == (KEY_BYTES if sealed else 0), "its key has the wrong size")
        if not sealed:
            self._move(_libc.recvmsg, addresses, sizes, arrived)
            return
        with _record_buffer() as record:
            for number, (pieces, nbytes) in enumerate(_cut_into_records(addresses, sizes)):
                self._fill(record, nbytes, arrived)
                _decrypt(_cipher(key, number), record[: nbytes + TAG_BYTES], pieces)

    def _fill(self, record: memoryview, nbytes: int, arrived: Callable[[int], None]) -> None:
        """Receive a record. Its bytes count before it is whole, or a slow link would look dead."""
        done, size = 0, nbytes + TAG_BYTES
        while done < size:
            more = self._receiving(self._socket.recv_into, record[done:], size - done)
            arrived(min(done + more, nbytes) - min(done, nbytes))
            done += more

    def _move(
        self, call: Callable[..., int], addresses: Ints, sizes: Ints, moved: Callable[[int], None]
    ) -> None:
        """Repeat libc's `sendmsg` or `recvmsg` until all spans have moved.

        Python's own want an object for each span, and these take up to 1,024 as one array.
        """
        iovecs = array("q", bytes(_IOVEC_BYTES * len(sizes)))
        iovecs[0::2], iovecs[1::2] = array("q", addresses.tobytes()), array("q", sizes.tobytes())
        header, ends = _MessageHeader(), sizes.cumsum()
        first = done = 0

        def once(flags: int) -> int:
            while (count := call(self.fileno(), header, flags)) < 0:
                if (code := ctypes.get_errno()) != errno.EINTR:
                    raise OSError(code, os.strerror(code))
            return count

        repeat = self._receiving if call is _libc.recvmsg else self._sending
        while True:
            header.spans = iovecs.buffer_info()[0] + first * _IOVEC_BYTES
            header.span_count = min(len(sizes) - first, _IOV_MAX)
            moved(more := repeat(once))
            if (done := done + more) == ends[-1]:
                return
            first = int(ends.searchsorted(done, "right"))
            left = ends[first] - done
            iovecs[2 * first] = addresses[first] + sizes[first] - left
            iovecs[2 * first + 1] = left

    # The socket

    def _connect(self, host: str, port: int) -> None:
        require(0 < port < 1 << 16, "its port is out of range")
        self._socket.setblocking(False)
        if (code := self._socket.connect_ex((host, port))) == errno.EINPROGRESS:
            seconds = min(CONNECT_SECONDS, self._timeout)
            deadline = time.monotonic() + seconds
            while not (self._interrupted or self._poll(select.POLLOUT, TICK_SECONDS)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no connection after {seconds:g} seconds")
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code := errno.ECONNABORTED if self._interrupted else code:
            raise OSError(code, os.strerror(code))
        self._socket.setblocking(True)

    def _run_tls(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                self._flush()
                self._take_tls_record()

    def _take_tls_record(self) -> None:
        header = self._exactly(_TLS_HEADER_BYTES)
        self._incoming.write(header + self._exactly(_tls_length(header)))

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._send_all(self._outgoing.read())

    def _send_all(self, data: bytes | memoryview, flags: int = 0) -> None:
        self._sending(lambda always: self._socket.sendall(data, flags | always))

    def _sending(self, call: Callable[[int], T]) -> T:
        try:
            return call(socket.MSG_NOSIGNAL)
        except BlockingIOError:
            raise TimeoutError("the peer has stopped reading") from None

    def _exactly(self, size: int) -> bytes:
        chunks = []
        while size:
            chunks.append(self._receiving(self._socket.recv, size))
            size -= len(chunks[-1])
        return b"".join(chunks)

    def _arriving(self, size: int) -> Generator[Wait, None, bytes]:
        """Do as _exactly, but yield where that would block."""
        chunks = []
        while size:
            try:
                chunks.append(self._socket.recv(size, socket.MSG_DONTWAIT))
            except BlockingIOError:
                yield Wait(self.fileno(), select.POLLIN)
                continue
            if not chunks[-1]:
                raise ConnectionResetError(_CLOSED)
            size -= len(chunks[-1])
        return b"".join(chunks)

    def _receiving(self, call: Callable[..., T], *arguments: object) -> T:
        """Repeat a call that receives until it brings something.

        Ticks are counted, and not the clock, so this process's own stalls cost the peer nothing.
        """
        silent = 0.0
        while silent < self._timeout:
            try:
                if received := call(*arguments, socket.MSG_WAITALL):
                    return received
                raise ConnectionResetError(_CLOSED)
            except BlockingIOError:
                silent += TICK_SECONDS
        raise TimeoutError(f"no byte has come for {self._timeout:g} seconds")

    def _poll(self, events: int, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._socket, events)
        return bool(poll.poll(1000 * seconds))

    def _set_timeout(self, option: int, seconds: float) -> None:
        timeval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)


@cache
def _client_context() -> ssl.SSLContext:
    """Trust no authority. TLS still proves that the listener has its certificate's key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _tls_length(header: bytes) -> int:
    return int.from_bytes(header[-2:])


def _head(data: bytes, limit: int) -> tuple[int, bytes]:
    """Return a message's length, and the message itself if it is short, or else its key."""
    length = int.from_bytes(data[: _LENGTH.size], "little")
    require(length <= limit, f"it is over {limit:,} bytes")
    whole = len(data) == _LENGTH.size + (length if length <= MAX_SHORT_BYTES else KEY_BYTES)
    require(whole, "it does not have the length that it gives")
    return length, data[_LENGTH.size :]


def _unseal(key: bytes, record: bytes) -> bytes:
    try:
        return AESGCM(key[:_AES_BYTES]).decrypt(_nonce(key, 0), record, None)
    except InvalidTag:
        raise InvalidMessage(_FORGED) from None


def _nonce(key: bytes, number: int) -> bytes:
    return key[_AES_BYTES:] + number.to_bytes(4)


def _cipher(key: bytes, number: int) -> Cipher[modes.GCM]:
    return Cipher(algorithms.AES(key[:_AES_BYTES]), modes.GCM(_nonce(key, number)))


# More pieces than this are cheaper to join than to give to the cipher one by one.
_FEW_PIECES = 32
# `update_into` of cryptography 42 wants almost a block more room than it fills.
_SPARE_BYTES = 16
_ADDRESS_SPACE = ctypes.c_ubyte * (1 << 62)
_spare_buffers: deque[memoryview] = deque(maxlen=16)


@contextmanager
def _record_buffer() -> Iterator[memoryview]:
    """Lend room for a record. That of its tag also serves as _SPARE_BYTES."""
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = np.empty(RECORD_BYTES + TAG_BYTES, np.uint8).data
    yield buffer
    _spare_buffers.append(buffer)


def _cut_into_records(addresses: Ints, sizes: Ints) -> Iterator[tuple[list[memoryview], int]]:
    """Give the pieces of memory that make up each record, and the sum of their sizes."""
    starts = addresses.tolist()
    base = min(starts)
    memory = memoryview(_ADDRESS_SPACE.from_address(base)).cast("B")
    pieces: list[memoryview] = []
    room = RECORD_BYTES
    for start, size in zip(starts, sizes.tolist(), strict=True):
        start -= base
        while size >= room:
            yield [*pieces, memory[start : start + room]], RECORD_BYTES
            start, size = start + room, size - room
            pieces, room = [], RECORD_BYTES
        if size:
            pieces.append(memory[start : start + size])
            room -= size
    if pieces:
        yield pieces, RECORD_BYTES - room


def _decrypt(cipher: Cipher[modes.GCM], record: memoryview, pieces: list[memoryview]) -> None:
    decryptor = cipher.decryptor()
    end = 0
    if len(pieces) <= _FEW_PIECES:
        for piece in pieces:
            start, end = end, end + len(piece)
            tail = max(end - _SPARE_BYTES, start)
            if tail > start:
                decryptor.update_into(record[start:tail], piece)
            piece[tail - start :] = decryptor.update(record[tail:end])
    else:
        with _record_buffer() as plain:
            decryptor.update_into(record[:-TAG_BYTES], plain)
            for piece in pieces:
                start, end = end, end + len(piece)
                piece[:] = plain[start:end]
    try:
        decryptor.finalize_with_tag(bytes(record[-TAG_BYTES:]))
    except InvalidTag:
        for piece in pieces:
            piece[:] = bytes(len(piece))
        raise InvalidMessage(_FORGED) from None


# Linux's limit on the spans of one call.
_IOV_MAX = 1024
# C's `struct iovec` is an address and a size.
_IOVEC_BYTES = 16


class _MessageHeader(ctypes.Structure):
    """C's `struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint32),
        ("spans", ctypes.c_void_p),
        ("span_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes = ctypes.c_int, ctypes.POINTER(_MessageHeader), ctypes.c_int
    _call.restype = ctypes.c_ssize_t

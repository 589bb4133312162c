"""What the long-running commands share: probes, metrics, files that change, and a clean end."""

import json
import logging
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from enum import StrEnum
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated, Generic, TypeVar
from urllib.parse import urlsplit

import typer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from kuberefit.errors import RefitError
from kuberefit.net.connection import family

log = logging.getLogger(__name__)


class Format(StrEnum):
    text = "text"
    json = "json"


FormatOption = Annotated[Format, typer.Option(help="How to write log lines.")]
# What the library passes as `extra`.
RECORD_FIELDS = ("job", "weight_set", "version", "revision", "replica", "rank")


class Formatter(logging.Formatter):
    def __init__(self, style: str, fields: dict[str, str]) -> None:
        super().__init__()
        self._json = style == Format.json
        self._fields = {name: value for name, value in fields.items() if value}

    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields | {
            n: vars(record)[n] for n in RECORD_FIELDS if vars(record).get(n, "") != ""
        }
        time, message = self.formatTime(record), super().format(record)
        if self._json:
            line = {"time": time, "level": record.levelname, "logger": record.name}
            return json.dumps(line | {"message": message} | fields)
        context = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time} {record.levelname}{context} {message}"


def configure(style: str, **fields: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(style, fields))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


T = TypeVar("T")

# Returns what is wrong, or "" if nothing is.
Probe = Callable[[], str]
_STOPPING = (signal.SIGTERM, signal.SIGINT)


def serve_http(
    host: str, port: int, registry: CollectorRegistry, probes: Mapping[str, Probe]
) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            url = urlsplit(self.path)
            if url.path == "/metrics":
                self._reply(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif url.path in probes:
                problem = probes[url.path]()
                # kubectl shows no body that comes with an error.
                fails = problem and url.query.rstrip("=") != "why"
                self._reply(503 if fails else 200, f"{problem or 'ok'}\n".encode())
            else:
                self._reply(404, b"")

        def _reply(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = family(host)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise RefitError(f"Cannot serve HTTP on {host}:{port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()


class Followed(Generic[T]):
    """Keeps what `read` last gave. It may raise at the start. Later, the last good value stands."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read, self.value, self._problem = read, read(), ""

    def changed(self) -> bool:
        before = self.value
        try:
            self.value, self._problem = self._read(), ""
        except RefitError as error:
            if str(error) != self._problem:
                log.warning("%s What was read before still holds.", error)
            self._problem = str(error)
        return self.value != before


class StopSignal:
    """Catches SIGTERM and Ctrl-C, from when it is made.

    An Event would not do: the kernel may hand the signal to another thread, as it does in a process
    that was stopped, and the main thread would then never wake to run the handler.
    """

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        for number in _STOPPING:
            signal.signal(number, lambda *_: None)

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for a signal, and return whether one has come."""
        self._reader.settimeout(seconds)
        try:
            while self._reader.recv(1)[0] not in _STOPPING:
                pass
        except TimeoutError:
            return False
        return True

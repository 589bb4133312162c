"""What the long-running commands share: HTTP probes and metrics, and a clean end on a signal."""

import signal
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from kuberefit.errors import RefitError

# Returns what is wrong, or "" if nothing is.
Probe = Callable[[], str]
_STOPPING = (signal.SIGTERM, signal.SIGINT)


def serve_http(
    host: str, port: int, registry: CollectorRegistry, probes: Mapping[str, Probe]
) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path == "/metrics":
                self._reply(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif self.path in probes:
                problem = probes[self.path]()
                self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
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
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise RefitError(f"Cannot serve HTTP on {host}:{port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()


class StopSignal:
    """SIGTERM or Ctrl-C, from when this is made.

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
        """Returns whether it has come."""
        self._reader.settimeout(seconds)
        try:
            while self._reader.recv(1)[0] not in _STOPPING:
                pass
        except TimeoutError:
            return False
        return True

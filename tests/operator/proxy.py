"""A proxy in front of the real API server, which records requests and can misbehave."""

import contextlib
import http.client
import json
import ssl
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.control_plane import ControlPlane

GONE = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}


class Proxy(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, plane: ControlPlane) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = plane.server.removeprefix("https://")
        self.tls = ssl.create_default_context(cafile=plane.authority)
        # The method and the path of each request that could change something, but for the Lease.
        self.writes: list[tuple[str, str]] = []
        # The path and the query of each of the others.
        self.reads: list[str] = []
        # A method and the end of a path, which get the status 500.
        self.refused: tuple[str, str] = ("", "")
        # "silent" or "expired" for watches, or an HTTP status for every request.
        self.fault: str | int | None = None
        self.faults_served = 0
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    @contextlib.contextmanager
    def failing(self, fault: str | int) -> Iterator[None]:
        self.fault, self.faults_served = fault, 0
        try:
            yield
        finally:
            self.fault = None

    @contextlib.contextmanager
    def refusing(self, method: str, ending: str) -> Iterator[None]:
        self.refused, self.faults_served = (method, ending), 0
        try:
            yield
        finally:
            self.refused = ("", "")

    def close(self) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Clients hang up on watches."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route, (method, ending) = self.path.partition("?")[0], self.server.refused
        code = 500 if self.command == method and route.endswith(ending) else self.server.fault
        if isinstance(code, int):
            self.server.faults_served += 1
            self.begin(code)
            self.chunks(json.dumps({"kind": "Status", "code": code, "message": "no"}).encode(), b"")
            return
        if self.command == "GET" or self.path.endswith("dryRun=All"):
            self.server.reads.append(self.path)
        elif "/leases" not in route:
            self.server.writes.append((self.command, route))
        upstream = http.client.HTTPSConnection(self.server.upstream, context=self.server.tls)
        with contextlib.closing(upstream):
            keep = ("Authorization", "Content-Type")
            headers = {name: self.headers[name] for name in keep if name in self.headers}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            self.begin(response.status)
            if "watch=true" in self.path:
                self.relay(response)
            else:
                self.chunks(response.read(), b"")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def relay(self, response: http.client.HTTPResponse) -> None:
        for line in response:
            if (fault := self.server.fault) is not None:
                self.server.faults_served += 1
                if fault == "silent":
                    self.server.closed.wait()  # This watch never delivers again, and never ends.
                if fault == "expired":
                    self.chunks(json.dumps(GONE).encode() + b"\n")
                break
            self.chunks(line)
        self.chunks(b"")

    def begin(self, status: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunks(self, *chunks: bytes) -> None:
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in chunks))

    def log_message(self, *_: object) -> None:
        pass

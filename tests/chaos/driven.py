"""An engine of two ranks that its sidecar drives, through the routes that vLLM has for that."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from kuberefit import RefitError
from kuberefit.inference.capture import capture
from kuberefit.inference.rank import EngineRank
from kuberefit.net import ASLEEP, WHOLE
from tests.chaos.damage import Parameters, digest
from tests.chaos.members import ROWS, STEP_SECONDS, Sample, patiently
from tests.refit.rig import Engine


class Worker:
    def __init__(self, rank, size, strikes, options):
        self._model = model = Engine(rank, strikes.parts, ROWS)
        self._parameters = Parameters(model, strikes)
        options |= {"rank": rank, "world_size": size}
        self._rank = patiently(lambda: EngineRank(lambda c: capture(model, None, c), **options))

    def forward(self):
        return self._parameters.forward()

    def update(self, version, timeout):
        """Returns the run or the error, and whether the weights have changed."""
        before = digest(self._model.parameters())
        try:
            run = self._rank.update(version, timeout).commit.run
        except RefitError as error:
            print(f"{time.time():.3f} update: {error!r}", flush=True)
            return error, before != digest(self._model.parameters())
        self._parameters.installed()
        return run, True


class Server(ThreadingHTTPServer):
    """Like vLLM, it generates whenever it is not paused, under the last version it was told."""

    def __init__(self, peer):
        super().__init__(("127.0.0.1", 0), Routes)
        self.worker, self._peer, self.lock = None, peer, threading.Lock()
        self.paused, self.label, self.outcomes = False, ("", None), []
        # Since the last update that succeeded on both ranks.
        self._touched = False

    def on_all(self, method, *arguments):
        with _until_restart():
            self._peer.send((method, arguments))
            return [getattr(self.worker, method)(*arguments), self._peer.recv()]

    def samples(self):
        with self.lock:
            if self.paused:
                return [Sample("", None, 0)] * 2
            return [Sample(*self.label, *each) for each in self.on_all("forward")]

    def answer(self, route, body):
        if route == "/is_sleeping":
            return {"is_sleeping": self.paused}
        if route == "/collective_rpc":
            return {"results": [{ASLEEP: False, WHOLE: not self._touched}]}
        with self.lock:
            if route in ("/pause", "/resume"):
                self.paused = route == "/pause"
            elif route == "/update_weights":
                order = body["update_info"]
                self.outcomes = self.on_all("update", order["version"], order["timeout"])
                self._touched |= any(changed for _, changed in self.outcomes)
            elif route == "/finish_weight_update":
                self._finish(int(body["weight_version"]))
        return {}

    def _finish(self, version):
        results = [result for result, _ in self.outcomes]
        if errors := [each for each in results if isinstance(each, RefitError)]:
            raise errors[0]
        self.label, self._touched = (results[0], version), False


class Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(urlsplit(self.path).path, body)
        except RefitError as error:
            status, answer = 500, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST


@contextmanager
def _until_restart():
    try:
        yield
    except (OSError, EOFError):
        time.sleep(3600)


def engine(checker, peer, rank, size, strikes, options):
    if rank:
        worker = Worker(rank, size, strikes, options)
        with _until_restart():
            while True:
                method, arguments = peer.recv()
                peer.send(getattr(worker, method)(*arguments))
    server = Server(peer)
    control = f"http://127.0.0.1:{server.server_port}"
    server.worker = Worker(rank, size, strikes, options | {"control": control})
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        checker.send(server.samples())
        time.sleep(STEP_SECONDS)

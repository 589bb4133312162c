"""An engine of two ranks that its sidecar drives, through the plugin's socket."""

import threading
import time
from contextlib import contextmanager

from kuberefit import InstallFailed, RefitError
from kuberefit.agent.connection import locate
from kuberefit.engines.control import ControlSocket, ServerDriver
from kuberefit.inference.capture import capture
from kuberefit.inference.rank import EngineRank
from kuberefit.net import ASLEEP, WHOLE
from kuberefit.net.protocol import control_url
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


class Server(ServerDriver):
    """Like vLLM, it generates whenever it is not paused, under the last version it was told."""

    def __init__(self, peer):
        super().__init__()
        self.worker, self._peer, self.lock = None, peer, threading.Lock()
        self.paused, self.label = False, ("", None)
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

    def _states(self, deadline):
        return [{ASLEEP: False, WHOLE: not self._touched}]

    def _pause(self, plan, deadline):
        with self.lock:
            self.paused = True

    def _update(self, commit, plan, deadline):
        with self.lock:
            outcomes = self.on_all("update", commit.version, 0.9 * deadline.left)
            self._touched |= any(changed for _, changed in outcomes)
            results = [result for result, _ in outcomes]
            if errors := [each for each in results if isinstance(each, RefitError)]:
                raise InstallFailed(errors[0])
            self.label, self._touched = (results[0], commit.version), False

    def _resume(self, deadline):
        with self.lock:
            self.paused = False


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
    path = locate(options["rendezvous"]).parent.with_name("engine.sock")
    control = control_url(str(path), follows=False)
    server.worker = Worker(rank, size, strikes, options | {"control": control})
    ControlSocket(server, path, None)
    while True:
        checker.send(server.samples())
        time.sleep(STEP_SECONDS)

"""Keeps an engine rank's model captured, and the version that its agent hands over ready.

This happens while the engine serves, on other threads than the engine's. Three locks keep them
apart, and are taken in this order: the handover's, the model's, and the connection's.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from kuberefit import arguments
from kuberefit.agent.connection import AgentConnection
from kuberefit.agent.pipe import Arenas
from kuberefit.errors import IncompleteRefit, RefitError, RefitTimeout, UnsupportedReshard
from kuberefit.inference.agreement import Agreement, Calls
from kuberefit.inference.capture.casts import SentTooNarrow
from kuberefit.inference.in_place import StagedVersion
from kuberefit.inference.installer import Installer, Mode
from kuberefit.net.protocol import to_failure
from kuberefit.net.timing import Limits
from kuberefit.tiles import accelerators
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import RankState, Verdict

log = logging.getLogger(__name__)


class CancellableThread:
    """Runs one piece of work at a time, which must call check() often."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._cancelled: threading.Thread | None = None

    def start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name=self._name, daemon=True)
        thread.start()
        self._thread = thread

    def cancel(self) -> None:
        """Stop the work, and return once it has ended."""
        if thread := self._thread:
            self._cancelled = thread
            thread.join()

    @property
    def cancelled(self) -> bool:
        """Whether the work that is running is to stop."""
        return self._cancelled is not None and self._cancelled.is_alive()

    def check(self) -> None:
        if self.cancelled:
            raise RefitError("The work is no longer wanted.")


# Python's locks take no longer timeout.
MAX_SECONDS = 9e9


class Preparer:
    """Captures and receives on the connection's thread. The engine's threads call the rest.

    While `asleep()`, the model's memory may be unmapped, and nothing here looks at it. With no
    `mode`, it takes the RefitJob's at its first capture.
    """

    def __init__(
        self,
        installer: Installer,
        mode: Mode | None,
        asleep: Callable[[], bool],
        connection: AgentConnection,
        agreement: Agreement,
        calls: Calls,
    ) -> None:
        self._installer, self._mode, self._asleep = installer, mode, asleep
        self._connection, self._agreement, self._calls = connection, agreement, calls
        # Held while a handover is prepared or installed. It is taken before the other two.
        self._handling = threading.Lock()
        # Held while the model is captured or written. It is taken before the connection's lock.
        self._model = threading.RLock()
        # When the whole model was last compared with its capture.
        self._inspected = 0.0
        # A capture was asked for while the engine slept.
        self._postponed = False
        self._pull_to_gpu = CancellableThread("kuberefit-stage")
        # These two are under the connection's lock.
        self.needs = pb.Needs()
        self.staged: StagedVersion | None = None

    # On the engine's threads

    @contextmanager
    def model(self, timeout: float | None = None) -> Iterator[None]:
        """Keep everybody else from looking at the model."""
        with _holding(self._model, timeout or self._timeout):
            yield

    @contextmanager
    def installing(self, began: float, deadline: float) -> Iterator[None]:
        """Do as model(), once any handover is prepared and the model has been inspected."""
        left = deadline - time.monotonic()
        with _holding(self._handling, left), _holding(self._model, left):
            if self._inspected < began:
                self._inspect(thorough=True)
            yield

    def notice_change(self, thorough: bool) -> None:
        self._connection.fork_guard.check()
        if self._model.acquire(blocking=False):
            try:
                if not self._agreement.state.installing:
                    self._inspect(thorough)
            finally:
                self._model.release()

    def check_model(self) -> None:
        """Refuse the version at hand if the model cannot take it now, or ask again once it can.

        An install checks that too, but a group that has decided to install is then out of service.
        """
        refused, staged = self._installer.model_refused, self.staged
        # A plugin's driver would go on pausing the engine for a version that stays ready.
        serves_on = self._calls.lone and not self._agreement.state.plugin
        early = staged is not None and self._agreement.ready and not serves_on
        if not (refused or early) or self._asleep() or not self._model.acquire(blocking=False):
            return
        try:
            self._installer.check_model()
            if refused:
                self.ask_for_capture()
        except (IncompleteRefit, UnsupportedReshard) as error:
            if staged is not None:
                self._offer(None)
                self.refuse(error, self.needs.catalog, staged.handover.commit)
        finally:
            self._model.release()

    def wake(self) -> None:
        with self.model(), self._connection.lock:
            if self._postponed:
                self._postponed = False
                self.ask_for_capture()

    def stop_pulling(self) -> None:
        self._pull_to_gpu.cancel()

    def check_in_time(self, commit: Commit, deadline: float) -> None:
        self._connection.check_open()
        if time.monotonic() > deadline:
            raise RefitTimeout(f"Version {commit.version} did not arrive in time.")

    # On any thread

    def ask_for_capture(self) -> None:
        self._send_needs(pb.Needs())

    def set_staged(self, staged: StagedVersion | None) -> None:
        """Note the version that is ready to be installed. The caller reports the change."""
        self.staged = staged
        self._agreement.handed = staged.handover.commit if staged else Commit()

    def refuse(
        self, error: Exception, catalog: str, commit: Commit, transient: bool | None = None
    ) -> None:
        needs = pb.Needs(catalog=catalog, failure=to_failure(error, transient), commit=commit)
        if isinstance(error, SentTooNarrow):
            # This is a request to the trainer. The agent makes a refusal of it if none answers.
            needs.wider.update(error.wider)
        else:
            unexpected = not isinstance(error, RefitError)
            log.error("%s", error, exc_info=unexpected, extra={"rank": self._agreement.state.rank})
        with self._connection.lock:
            self._send_needs(needs)
            self._calls.report()

    # On the connection's thread, or on that of a pull to the GPU

    def capture(self, request: pb.Capture) -> None:
        self.stop_pulling()
        with self._model:
            try:
                needs = self._capture(request)
            except Exception as error:
                self.refuse(error, request.key, request.commit)
                return
            if needs is None:
                self._postponed = True
                return
            needs.catalog = request.key
            with self._connection.lock:
                state = self._agreement.state
                # The agent plans by these two, so it hears of them first.
                state.direct = self._mode is Mode.DIRECT
                state.ClearField("mover")
                state.ClearField("unplaced")
                state.MergeFrom(
                    RankState(mover=self._installer.mover, unplaced=self._installer.unplaced)
                )
                self._calls.report()
                self._send_needs(needs)

    def judge(self, trial: pb.Capture) -> None:
        """Tell the agent whether the model could take a version that is not committed yet."""
        verdict = Verdict(commit=trial.commit)
        try:
            with self._model, accelerators.visiting(self._installer.devices()):
                if self._asleep():
                    asleep = RefitError("The engine's weights are asleep.")
                    verdict.failure.CopyFrom(to_failure(asleep, transient=True))
                else:
                    verdict.unplaced.add(spans=self._installer.try_capture(trial))
        except Exception as error:
            verdict.failure.CopyFrom(to_failure(error))
        with self._connection.lock:
            self._connection.send(pb.ToAgent(verdict=verdict))

    def receive(self, handover: pb.Handover, arenas: Arenas) -> None:
        self.stop_pulling()
        if self._installer.mover:
            # A pull can take long, and this thread must hear that it is no longer wanted.
            self._pull_to_gpu.start(partial(self._receive, handover, arenas))
        else:
            self._receive(handover, arenas)

    def _capture(self, request: pb.Capture) -> pb.Needs | None:
        """Capture the loader and return its needs, or None if the engine sleeps."""
        self._mode = self._mode or Mode.named(request.mode.lower() or Mode.STAGED)
        with accelerators.visiting(self._installer.devices()):
            self._inspect(thorough=True)
            self._offer(None)
            return None if self._asleep() else self._installer.capture(request, self._mode)

    def _receive(self, handover: pb.Handover, arenas: Arenas) -> None:
        try:
            with self._handling, accelerators.visiting(self._installer.devices()):
                if not self._prepare(handover, arenas):
                    self._offer(None)
        except Exception as error:
            transient = None if isinstance(error, RefitError) else True
            if not (self._connection.closed or self._pull_to_gpu.cancelled):
                self.refuse(error, self.needs.catalog, handover.commit, transient)
            self._offer(None)

    def _prepare(self, handover: pb.Handover, arenas: Arenas) -> bool:
        """Get a handover ready. The model is let go in the slow part, so a sleep need not wait.

        Returns False if the handover is for a capture that no longer holds.
        """
        deadline = time.monotonic() + self._timeout

        def outdated() -> bool:
            return handover.serial != self.needs.serial or self._connection.closed

        def in_time() -> None:
            self._pull_to_gpu.check()
            self.check_in_time(handover.commit, deadline)

        with self._model:
            self._inspect(thorough=True)
            if outdated():
                return False
            staged = self._installer.receive(handover, arenas)
        # The engine serves meanwhile, so it can wait for a holder that has fallen silent.
        self._installer.prefetch(staged, Limits(in_time, patient=lambda: True))
        with self._model:
            if outdated():
                return False
            self._installer.prepare(staged, self._agreement.state.holds)
            if not self._asleep():
                self._installer.prove_early(staged)
                if self._agreement.in_call and not self._calls.lone:
                    self._installer.check_model()  # The caller waits, so the model stays as it is.
            self._offer(staged)
        return True

    def _inspect(self, thorough: bool) -> None:
        """Have the model captured again if it has changed. The model's lock must be held."""
        if (recipe := self._installer.recipe) is None or self._asleep():
            return
        began = time.monotonic()
        if recipe.stale() if thorough else recipe.spot_check_stale():
            self._installer.forget_recipe()
            with self._connection.lock:
                self._agreement.lose_weights()
                self.set_staged(None)
                self.ask_for_capture()
                self._calls.report()
        elif thorough:
            self._inspected = began

    def _offer(self, staged: StagedVersion | None) -> None:
        with self._connection.lock:
            self.set_staged(staged)
            self._calls.report()

    def _send_needs(self, needs: pb.Needs) -> None:
        with self._connection.lock:
            needs.serial = self.needs.serial + 1
            self.needs = needs
            self._connection.send(pb.ToAgent(needs=needs))

    @property
    def _timeout(self) -> float:
        return arguments.seconds(None, self._agreement.view.timeout_seconds, MAX_SECONDS)


@contextmanager
def _holding(lock: threading.Lock | threading.RLock, limit: float) -> Iterator[None]:
    """Another thread's look at the model is waited for, however little time is left."""
    if not lock.acquire(timeout=max(limit, 1.0)):
        raise RefitTimeout("The model's loader is still being captured, or is installing.")
    try:
        yield
    finally:
        lock.release()

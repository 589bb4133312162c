"""An engine rank's conversation with its agent. `Receiver` and the engines' plugins wrap it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable

import torch

from kuberefit.capture import Recipe
from kuberefit.errors import (
    CorruptTransfer,
    IncompleteRefit,
    InstallFailed,
    RefitError,
    RefitTimeout,
    UnsupportedReshard,
)
from kuberefit.geometry.catalog import Catalog
from kuberefit.runtime.client import version_number
from kuberefit.runtime.installer import MODES, Installer
from kuberefit.runtime.report import Report
from kuberefit.runtime.tether import Tether, seconds
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import Answer, Ask, Decision, RankState
from kuberefit.wire.protocol import LASTING, Key, copy, key, to_error, to_failure

log = logging.getLogger(__name__)

# A rank that is a whole replica owes nobody an answer, so it waits no longer than this for one.
LONE_POLL_SECONDS = 2.0


class EngineRank:
    def __init__(
        self,
        capture: Callable[[Catalog], Recipe],
        *,
        rendezvous: str | None = None,
        mode: str = "staged",
        group: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        transport: str = "auto",
        control: str = "",
        devices: Callable[[], set[torch.device]] = set,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
        if not 0 <= rank < world_size:
            raise ValueError(f"Rank {rank} is not one of the {world_size} that world_size gives.")
        if world_size > 1 and not group:
            raise ValueError("With world_size over 1, pass group= to name the replica.")
        self._group, self._control = group or "", control
        self._installer = Installer(capture, mode, devices)
        # Held while the model is captured or written. It is taken before the tether's lock.
        self._model = threading.RLock()
        self._calling = threading.Lock()
        # Under the tether's lock.
        self._state = RankState(instance=secrets.token_hex(8), rank=rank, world_size=world_size)
        self._state.direct = mode == "direct"
        self._needs = pb.Needs()
        self._staged: pb.Staged | None = None
        self._view = pb.RankView()
        self._serial = 0
        self._raised: Key | None = None
        self._tether = Tether(rendezvous, transport, embed=mode == "direct", role="inference")
        try:
            self._tether.start(self._greet, self._hear)
            self._tether.await_registration(lambda: self._view)
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> int | None:
        self._notice_change()
        with self._tether.lock:
            state = self._state
            return state.holds.version if key(state.holds) and not state.installing else None

    def update(self, version: int | None = None, timeout: float | None = None) -> Report | None:
        version = None if version is None else version_number(version)
        limit = seconds(timeout, self._view.timeout_seconds)
        deadline = time.monotonic() + limit
        with self._calling:
            self._tether.check_open()
            self._notice_change()
            staged = self._ask(version, limit)
            return None if staged is None else self._install(staged, deadline)

    def invalidate(self, recapture: bool) -> None:
        """The model has lost its weights or, with `recapture`, its layout has changed too."""
        with self._model, self._tether.lock:
            self._state.ClearField("holds")
            if recapture:
                self._installer.recipe = self._staged = None
                self._send_needs(pb.Needs())
            self._send_state()

    def close(self) -> None:
        self._tether.close()
        with self._model:
            self._installer.release()

    def _notice_change(self) -> None:
        if self._model.acquire(blocking=False):
            try:
                recipe = self._installer.recipe
                if recipe is not None and not self._state.installing and recipe.stale():
                    self.invalidate(recapture=True)
            finally:
                self._model.release()

    def _ask(self, version: int | None, limit: float) -> pb.Staged | None:
        """What to install in this call, if anything."""
        tether, state = self._tether, self._state
        with tether.lock:
            call = state.next_call
            state.next_call += 1
            lone_poll = version is None and state.world_size == 1
            if lone_poll:
                self._raise_refusal()
            if version is None and (not key(state.ready) or (lone_poll and self._offline())):
                return None
            self._serial += 1
            state.ask.CopyFrom(Ask(serial=self._serial, call=call, version=version))
            self._send_state()
            try:
                answer = self._await_answer(LONE_POLL_SECONDS if lone_poll else limit)
                if answer is None and not lone_poll:
                    raise self._timeout(version, limit)
                if answer is not None and answer.failure.reason:
                    raise to_error(answer.failure)
                if answer is not None and answer.HasField("decision"):
                    return self._take(answer.decision)
                return None
            finally:
                state.ClearField("ask")
                self._send_state()

    def _await_answer(self, limit: float) -> Answer | None:
        def over() -> bool:
            self._tether.check_open()
            offline = self._offline()
            if offline and offline.reason != "Unreachable":
                raise to_error(offline)
            return self._view.answer.serial == self._serial

        return self._view.answer if self._tether.lock.wait_for(over, limit) else None

    def _take(self, decision: Decision) -> pb.Staged:
        state, staged = self._state, self._staged
        state.taken.CopyFrom(decision)
        state.next_call, self._view.due = 0, False
        if staged is None or key(staged.commit) != key(decision.commit):
            state.ClearField("holds")  # The other ranks go ahead.
            raise InstallFailed(f"Version {decision.commit.version} was lost as its install began.")
        staged = copy(staged)
        staged.commit.CopyFrom(decision.commit)
        state.installing = True
        return staged

    def _install(self, staged: pb.Staged, deadline: float) -> Report:
        state = self._state

        def in_time() -> None:
            if time.monotonic() > deadline:
                raise RefitTimeout(f"Version {staged.commit.version} did not arrive in time.")

        try:
            self._verify(staged, deadline)
            with self._model:
                self._installer.check(staged)
                refit = self._installer.install(staged, in_time)
        except (IncompleteRefit, UnsupportedReshard) as refusal:
            # A loader that branches on values is rehearsed now, before anything is written.
            with self._tether.lock:
                self._staged, state.installing = None, False
                self._refuse(refusal, self._needs.catalog)
            raise
        except BaseException as cause:
            error = (
                cause
                if isinstance(cause, RefitError)
                else InstallFailed(
                    f"The install of version {staged.commit.version} failed, and the model may "
                    f"hold a part of it until one succeeds. {type(cause).__name__}: {cause}"
                )
            )
            with self._tether.lock:
                state.ClearField("holds")
                state.failure.CopyFrom(to_failure(error))
                state.installing = False
                self._send_state()
            if error is cause or not isinstance(cause, Exception):
                raise
            raise error from cause
        with self._tether.lock:
            state.holds.CopyFrom(staged.commit)
            state.last_refit.CopyFrom(refit)
            state.ClearField("failure")
            state.installing = False
            if self._staged is not None:  # Installing it again pulls nothing.
                self._staged.pull.CopyFrom(type(refit)(transport=refit.transport))
            self._send_state()
        return Report._of(refit)

    def _verify(self, staged: pb.Staged, deadline: float) -> None:
        """Has the agent pull again whatever has changed while it waited."""
        tether = self._tether

        def repaired() -> bool:
            tether.check_open()
            return self._staged is not None and key(self._staged.commit) == key(staged.commit)

        with self._model:
            self._installer.check(staged)
            if self._installer.intact(staged):
                return
        with tether.lock:
            self._staged = None
            tether.send(pb.ToAgent(corrupt=True))
            tether.lock.wait_for(
                lambda: repaired() or self._view.failure.reason, deadline - time.monotonic()
            )
            if self._staged is None or not repaired():
                raise CorruptTransfer(
                    f"Version {staged.commit.version} has changed in staging, and could not be "
                    f"pulled again. {self._view.failure.message}".strip()
                )
            staged.stamp = self._staged.stamp
            staged.pull.wire_bytes += self._staged.pull.wire_bytes

    def _raise_refusal(self) -> None:
        """Once for each version. A rank of a larger group cannot: its answer is the group's."""
        view = self._view
        if view.failure.reason in LASTING and self._raised != key(view.target):
            self._raised = key(view.target)
            raise to_error(view.failure)

    def _offline(self) -> Failure | None:
        return self._tether.offline or (self._view.offline if self._view.offline.reason else None)

    def _timeout(self, version: int | None, limit: float) -> RefitTimeout:
        offline = self._offline()
        cause = (
            offline.message
            if offline
            else f"Still waiting for {self._view.waiting_for or 'the rendezvous'}."
        )
        what = "The group's decision" if version is None else f"Version {version}"
        return RefitTimeout(f"{what} did not come within {limit:g} s. {cause}")

    # With the tether's lock held

    def _send_state(self) -> None:
        state, staged = self._state, self._staged
        if (
            staged
            and not state.installing
            and (self._view.due or key(staged.commit) != key(state.holds))
        ):
            state.ready.CopyFrom(staged.commit)
        else:
            state.ClearField("ready")
        self._tether.send(pb.ToAgent(rank=state))

    def _send_needs(self, needs: pb.Needs) -> None:
        needs.serial = self._needs.serial + 1
        self._needs = needs
        self._tether.send(pb.ToAgent(needs=needs))

    def _greet(self, attach: pb.Attach) -> None:
        attach.receiver.CopyFrom(
            pb.ReceiverAttach(group=self._group, state=self._state, control=self._control)
        )
        self._tether.send(pb.ToAgent(attach=attach))
        self._tether.send(pb.ToAgent(needs=self._needs))

    # On the tether's thread

    def _hear(self, message: pb.ToRank, attachment: object) -> None:
        if message.HasField("rank"):
            self._see(message.rank)
        elif message.HasField("capture"):
            with self._model:
                self._capture(message.capture)
        elif message.HasField("staged"):
            with self._model:
                self._receive(message.staged, attachment)

    def _see(self, view: pb.RankView) -> None:
        with self._tether.lock:
            was_due, self._view = self._view.due, copy(view)
            moved = self._staged and key(view.target) not in (None, key(self._staged.commit))
            if moved:
                self._staged = None
            if moved or was_due != view.due:
                self._send_state()
            self._tether.lock.notify_all()

    def _capture(self, request: pb.Capture) -> None:
        self._notice_change()
        with self._tether.lock:
            self._staged = None
            self._send_state()
        try:
            needs = self._installer.capture(request)
        except Exception as error:
            self._refuse(error, request.key)
            return
        needs.catalog = request.key
        with self._tether.lock:
            self._send_needs(needs)

    def _receive(self, staged: pb.Staged, attachment: object) -> None:
        self._notice_change()
        usable = key(staged.commit) and staged.serial == self._needs.serial
        try:
            if usable:
                self._installer.prepare(staged, attachment)
            elif not self._state.installing:
                self._installer.release()
        except Exception as error:
            usable = False
            self._refuse(error, self._needs.catalog)
        with self._tether.lock:
            self._staged = staged if usable else None
            self._send_state()
            self._tether.lock.notify_all()

    def _refuse(self, error: Exception, catalog: str) -> None:
        unexpected = not isinstance(error, RefitError)
        log.error("%s", error, exc_info=unexpected, extra={"rank": self._state.rank})
        with self._tether.lock:
            self._send_needs(pb.Needs(catalog=catalog, failure=to_failure(error)))
            self._send_state()

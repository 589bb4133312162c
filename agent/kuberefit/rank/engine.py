"""An engine rank's conversation with its agent. `Receiver` and the engines' plugins wrap it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable

import torch

from kuberefit.capture import Installable
from kuberefit.errors import (
    CorruptTransfer,
    IncompleteRefit,
    InstallFailed,
    RefitError,
    RefitTimeout,
    Unreachable,
    UnsupportedReshard,
)
from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.rank.agreement import Agreement
from kuberefit.rank.arguments import seconds, version_number
from kuberefit.rank.attachment import Attachment
from kuberefit.rank.connection import is_refusal
from kuberefit.rank.in_place import Delivery
from kuberefit.rank.installer import MODES, Installer
from kuberefit.rank.staged import StagingDamaged
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import SCOPE_ATTEMPT, SCOPE_VERSION, Commit, Failure, Refit, Scope
from kuberefit.v1.rendezvous_pb2 import Answer, RankState
from kuberefit.wire import codec
from kuberefit.wire.failures import needs_remedy, to_error, to_failure
from kuberefit.wire.pipe import Arenas
from kuberefit.wire.protocol import Key, copy, key

log = logging.getLogger(__name__)

# A rank that is a whole replica owes nobody an answer, so it waits no longer than this for one.
LONE_POLL_SECONDS = 2.0
# How often one install has damaged staging pulled again before it gives up.
MAX_REPAIRS = 2


class EngineRank:
    """The engine's thread calls it, and the connection's thread captures and prepares."""

    def __init__(
        self,
        capture: Callable[[Catalog], Installable],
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
        self._attachment = Attachment(rendezvous, transport, "inference", embed=mode == "direct")
        self._connection = self._attachment.connection
        self._installer = Installer(capture, mode, devices)
        # Held while the model is captured or written. It is taken before the connection's lock.
        self._model = threading.RLock()
        self._calling = threading.Lock()
        # The rest is under the connection's lock.
        identity = RankState(instance=secrets.token_hex(8), rank=rank, world_size=world_size)
        identity.direct = mode == "direct"
        self._agreement, self._reported = Agreement(identity), RankState()
        self._needs = pb.Needs()
        self._delivery: Delivery | None = None
        self._repair: pb.Repair | None = None
        self._raised: Key | None = None
        try:
            self._attachment.open(self._greet, self._hear)
            self._attachment.await_registration(
                lambda: self._view.registered, lambda: self._view.offline
            )
        except BaseException:
            self.close()
            raise

    @property
    def _state(self) -> RankState:
        return self._agreement.state

    @property
    def _view(self) -> pb.EngineRankView:
        return self._agreement.view

    @property
    def version(self) -> int | None:
        self._notice_change()
        with self._connection.lock:
            state = self._state
            return state.holds.version if key(state.holds) and not state.installing else None

    def update(self, version: int | None = None, timeout: float | None = None) -> Refit | None:
        version = None if version is None else version_number(version)
        limit, called_at = seconds(timeout, self._view.timeout_seconds), time.monotonic()
        with self._calling:
            self._connection.check_open()
            self._notice_change()
            at_hand = self._delivery
            if (delivery := self._ask(version, limit)) is None:
                return None
            # A caller that comes before the version does waits by choice, which is no pause.
            paused_at = called_at if delivery is at_hand else time.monotonic()
            return self._install(delivery, paused_at, called_at + limit)

    def invalidate(self, recapture: bool) -> None:
        """The model has lost its weights or, with `recapture`, its layout has changed too."""
        with self._model:
            if recapture:
                self._installer.forget_recipe()
            with self._connection.lock:
                self._agreement.lose_weights()
                if recapture:
                    self._set_delivery(None)
                    self._send_needs(pb.Needs())
                self._send_state()

    def close(self) -> None:
        self._connection.close()
        with self._model:
            self._installer.close()
            self._delivery = None
        self._attachment.close()

    def _notice_change(self) -> None:
        if self._model.acquire(blocking=False):
            try:
                recipe = self._installer.recipe
                if recipe is not None and not self._state.installing and recipe.stale():
                    self.invalidate(recapture=True)
            finally:
                self._model.release()

    # Agreeing with the replica's other ranks

    def _ask(self, version: int | None, limit: float) -> Delivery | None:
        """What to install in this call, if anything."""
        agreement = self._agreement
        lone_poll = version is None and self._state.world_size == 1
        with self._connection.lock:
            if lone_poll:
                self._raise_refusal()
            if (lone_poll and self._offline()) or not agreement.begin_call(version):
                return None
            self._send_state()
            try:
                answer = self._await_answer(LONE_POLL_SECONDS if lone_poll else limit)
                if answer is None and not lone_poll:
                    raise self._timeout(version, limit)
                if answer is not None and answer.failure.reason:
                    raise to_error(answer.failure)
                if answer is None or not answer.HasField("decision"):
                    return None
                if not agreement.take(answer.decision):
                    lost = answer.decision.commit.version
                    raise InstallFailed(f"Version {lost} was lost as its install began.")
                return self._delivery
            finally:
                agreement.end_ask()
                self._send_state()

    def _await_answer(self, limit: float) -> Answer | None:
        def answer() -> Answer | None:
            self._connection.check_open()
            if (offline := self._offline()) and is_refusal(offline):
                raise to_error(offline)
            return self._agreement.answer

        return self._connection.lock.wait_for(answer, limit)

    def _raise_refusal(self) -> None:
        """Once for each version. A rank of a larger group cannot: its answer is the group's."""
        view = self._view
        if needs_remedy(view.failure) and self._raised != key(view.target):
            self._raised = key(view.target)
            raise to_error(view.failure)

    def _offline(self) -> Failure | None:
        reported = self._view.offline if self._view.offline.reason else None
        return self._connection.offline or reported

    def _timeout(self, version: int | None, limit: float) -> RefitTimeout:
        offline = self._offline()
        cause = (
            offline.message
            if offline
            else f"Still waiting for {self._view.waiting_for or 'the rendezvous'}."
        )
        what = "The group's decision" if version is None else f"Version {version}"
        return RefitTimeout(f"{what} did not come within {limit:g} s. {cause}")

    # Installing

    def _install(self, delivery: Delivery, paused_at: float, deadline: float) -> Refit:
        state, refit = self._state, copy(delivery.handover.pull)
        refit.commit.CopyFrom(state.taken.commit)
        began_to_write = False

        def in_time() -> None:
            self._connection.check_open()
            if time.monotonic() > deadline:
                raise RefitTimeout(f"Version {refit.commit.version} did not arrive in time.")

        try:
            for repairs_left in range(MAX_REPAIRS, -1, -1):
                try:
                    with self._model:
                        self._installer.check(delivery)
                        began_to_write = True
                        self._installer.install(delivery, state.holds, refit, in_time)
                    break
                except StagingDamaged as damage:
                    if not repairs_left:
                        raise
                    self._have_repaired(damage.rows, refit, deadline)
        except (IncompleteRefit, UnsupportedReshard) as refusal:
            # A loader that branches on values is rehearsed now, before anything is written.
            with self._connection.lock:
                self._set_delivery(None)
                self._agreement.refused()
                self._refuse(refusal, self._needs.catalog, refit.commit, SCOPE_VERSION)
            raise
        except BaseException as cause:
            error = self._fail(cause, refit.commit, began_to_write)
            if error is cause or not isinstance(cause, Exception):
                raise
            raise error from cause
        refit.seconds = sum(refit.stages.values())
        refit.pause_seconds = time.monotonic() - paused_at
        with self._connection.lock:
            self._agreement.installed(refit)
            # Installing it again pulls nothing.
            delivery.handover.pull.CopyFrom(Refit(transport=refit.transport))
            self._send_state()
        return refit

    def _have_repaired(self, rows: Ints, refit: Refit, deadline: float) -> None:
        """Without the model's lock, for which the connection's thread may be waiting."""
        connection, began = self._connection, time.monotonic()
        with connection.lock:
            self._repair = None
            damage = pb.Damage(commit=refit.commit, rows=codec.encode_ints(rows))
            connection.send(pb.ToAgent(damage=damage))
            connection.lock.wait_for(
                lambda: self._repair or connection.offline or connection.closed, deadline - began
            )
            repair = self._repair or pb.Repair(failure=connection.offline or Failure())
        if repair.HasField("failure"):
            raise CorruptTransfer(
                f"Version {refit.commit.version} has changed in staging, and could not be pulled "
                f"again. {repair.failure.message or 'The agent did not answer in time.'}"
            )
        refit.wire_bytes += repair.wire_bytes
        refit.stages["pull"] += time.monotonic() - began

    def _fail(self, cause: BaseException, commit: Commit, began_to_write: bool) -> RefitError:
        if isinstance(cause, RefitError):
            error = cause
        else:
            error = InstallFailed(
                f"The install of version {commit.version} failed, and the model may hold a part "
                f"of it until one succeeds. {type(cause).__name__}: {cause}"
            )
        with self._connection.lock:
            self._agreement.failed(to_failure(error), began_to_write=began_to_write)
            self._send_state()
        return error

    # With the connection's lock held

    def _send_state(self) -> None:
        if (report := self._agreement.report()) != self._reported:
            self._reported = report
            self._connection.send(pb.ToAgent(rank=report))

    def _set_delivery(self, delivery: Delivery | None) -> None:
        self._delivery = delivery
        self._agreement.handed = delivery.handover.commit if delivery else Commit()

    def _send_needs(self, needs: pb.Needs) -> None:
        needs.serial = self._needs.serial + 1
        self._needs = needs
        self._connection.send(pb.ToAgent(needs=needs))

    def _greet(self, attach: pb.Attach) -> None:
        self._reported = self._agreement.report()
        attach.receiver.CopyFrom(
            pb.ReceiverAttach(group=self._group, state=self._reported, control=self._control)
        )
        self._connection.send(pb.ToAgent(attach=attach))
        self._connection.send(pb.ToAgent(needs=self._needs))
        # A repair that was asked for on the last line will never come.
        self._repair = pb.Repair(failure=to_failure(Unreachable("The agent has restarted.")))

    # On the connection's thread

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        if message.HasField("engine"):
            self._see(message.engine)
        elif message.HasField("repair"):
            with self._connection.lock:
                self._repair = message.repair
                self._connection.lock.notify_all()
        elif message.HasField("capture"):
            with self._model:
                self._capture(message.capture)
        elif message.HasField("handover"):
            with self._model:
                self._receive(message.handover, arenas)

    def _see(self, view: pb.EngineRankView) -> None:
        with self._connection.lock:
            self._agreement.see(view)
            self._send_state()
            self._connection.lock.notify_all()

    def _capture(self, request: pb.Capture) -> None:
        self._notice_change()
        with self._connection.lock:
            self._set_delivery(None)
            self._send_state()
        try:
            needs = self._installer.capture(request)
        except Exception as error:
            self._refuse(error, request.key, request.commit)
            return
        needs.catalog = request.key
        with self._connection.lock:
            self._send_needs(needs)

    def _receive(self, handover: pb.Handover, arenas: Arenas) -> None:
        self._notice_change()
        delivery = None
        if handover.serial == self._needs.serial and not self._connection.closed:
            try:
                delivery = self._installer.prepare(handover, arenas, self._attachment.agent)
            except Exception as error:
                scope = None if isinstance(error, RefitError) else SCOPE_ATTEMPT
                self._refuse(error, self._needs.catalog, handover.commit, scope)
        with self._connection.lock:
            self._set_delivery(delivery)
            self._send_state()
            self._connection.lock.notify_all()

    def _refuse(
        self, error: Exception, catalog: str, commit: Commit, scope: Scope | None = None
    ) -> None:
        unexpected = not isinstance(error, RefitError)
        log.error("%s", error, exc_info=unexpected, extra={"rank": self._state.rank})
        with self._connection.lock:
            failure = to_failure(error, scope)
            self._send_needs(pb.Needs(catalog=catalog, failure=failure, commit=commit))
            self._send_state()

"""An engine rank's conversation with its agent. `Receiver` and the engines' plugins wrap it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from kuberefit import accelerators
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
from kuberefit.rank.attachment import Attachment
from kuberefit.rank.calls import Calls
from kuberefit.rank.errand import Errand
from kuberefit.rank.in_place import Delivery
from kuberefit.rank.installer import Installer, Mode
from kuberefit.rank.reader import Limits, TileReader
from kuberefit.rank.staged import StagingDamaged
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import SCOPE_ATTEMPT, SCOPE_VERSION, Commit, Failure, Refit, Scope
from kuberefit.v1.rendezvous_pb2 import RankState
from kuberefit.wire import arguments, codec
from kuberefit.wire.failures import to_failure
from kuberefit.wire.pipe import Arenas
from kuberefit.wire.protocol import copy, key, own_store

log = logging.getLogger(__name__)

# How often one install has damaged staging pulled again before it gives up.
MAX_REPAIRS = 2
# Python's locks take no longer timeout.
MAX_SECONDS = 9e9


@dataclass
class _Call:
    """One call of update()."""

    polls: bool
    limit: float
    began: float = field(default_factory=time.monotonic)
    # Set once it has taken up a decision.
    delivery: Delivery | None = None
    began_to_write: bool = False

    @property
    def deadline(self) -> float:
        return self.began + self.limit


class EngineRank:
    """The engine's threads call it, and the connection's thread captures and prepares.

    While `asleep()`, the model's memory may be unmapped, and nothing here looks at it. With no
    `mode`, it takes the RefitJob's at its first capture.
    """

    def __init__(
        self,
        capture: Callable[[Catalog], Installable],
        *,
        rendezvous: str | None = None,
        mode: str | None = "staged",
        group: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        transport: str = "auto",
        control: str = "",
        devices: Callable[[], set[torch.device]] = set,
        asleep: Callable[[], bool] = bool,
    ) -> None:
        self._mode = None if mode is None else Mode.named(mode)
        rank, world_size = arguments.ranks(rank, world_size)
        self._group, self._control, self._asleep = arguments.text("group", group), control, asleep
        if world_size > 1 and not group:
            raise ValueError("With world_size over 1, pass group= to name the replica.")
        self._attachment = attachment = Attachment(rendezvous, transport)
        self._connection = self._attachment.connection
        # Held while a handover is prepared or installed. It is taken before the other two.
        self._handling = threading.Lock()
        # Held while the model is captured or written. It is taken before the connection's lock.
        self._model = threading.RLock()
        instance = secrets.token_hex(8)
        self._installer = Installer(
            capture,
            devices,
            lambda: TileReader(attachment.mover(), attachment.client()),
            own_store(instance),
        )
        # When the whole model was last compared with its capture.
        self._inspected = 0.0
        # A capture was asked for while the engine slept.
        self._postponed = False
        # The rest is under the connection's lock.
        identity = RankState(instance=instance, rank=rank, world_size=world_size)
        identity.direct = self._mode is Mode.DIRECT
        self._agreement = Agreement(identity)
        self._calls = Calls(self._agreement, self._connection)
        self._needs = pb.Needs()
        self._delivery: Delivery | None = None
        self._repair: pb.Repair | None = None
        self._pull_ahead = Errand("kuberefit-stage")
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
    def holds(self) -> Commit | None:
        self._notice_change(thorough=False)
        with self._connection.lock:
            state = self._state
            return copy(state.holds) if key(state.holds) and not state.installing else None

    @property
    def version(self) -> int | None:
        return None if (holds := self.holds) is None else holds.version

    def update(
        self, version: int | None = None, timeout: float | None = None, run: str | None = None
    ) -> Refit | None:
        version = None if version is None else arguments.integer("version", version)
        if (run := arguments.text("run", run)) and version is None:
            raise ValueError("run says which run a version is of, so pass a version too.")
        limit = arguments.seconds(timeout, self._view.timeout_seconds, MAX_SECONDS)
        call, at_hand = _Call(version is None, limit), self._delivery
        self._connection.check_open()
        # A version that is handed over later brings an inspection of its own.
        likely = self._agreement.ready if call.polls else self._agreement.handed.version == version
        self._notice_change(thorough=likely)
        try:
            self._ask(call, version, run)
            if call.delivery is None:
                return None
            # A caller that comes before the version does waits by choice, which is no pause.
            paused_at = call.began if call.delivery is at_hand else time.monotonic()
            return self._install(call, call.delivery, paused_at)
        except BaseException as cause:
            if call.delivery is None:
                raise
            error = self._fail(cause, call, call.delivery.handover.commit)
            if error is cause or not isinstance(cause, Exception):
                raise
            raise error from cause

    def invalidate(self) -> None:
        """The model has lost its weights. If it refused a version, it is asked again."""
        self._connection.birthplace.check()
        with _holding(self._model, self._default_limit), self._connection.lock:
            self._agreement.lose_weights()
            if self._needs.failure.reason:
                self._send_needs(pb.Needs())
            self._calls.report()

    def wake(self) -> None:
        with _holding(self._model, self._default_limit), self._connection.lock:
            if self._postponed:
                self._postponed = False
                self._send_needs(pb.Needs())

    def close(self) -> None:
        if not self._connection.birthplace.here:
            return
        self._connection.close()
        self._pull_ahead.cancel()
        with suppress(RefitTimeout), _holding(self._model, self._default_limit):
            # First, so that no peer reads what the installer frees.
            self._attachment.close()
            self._installer.close()
            self._delivery = None
        self._attachment.close()

    # Looking at the model

    @property
    def _default_limit(self) -> float:
        return arguments.seconds(None, self._view.timeout_seconds, MAX_SECONDS)

    def _notice_change(self, thorough: bool) -> None:
        self._connection.birthplace.check()
        if self._model.acquire(blocking=False):
            try:
                if not self._state.installing:
                    self._inspect(thorough)
            finally:
                self._model.release()

    def _inspect(self, thorough: bool) -> None:
        """With the model's lock held. A model that has changed is captured again."""
        if (recipe := self._installer.recipe) is None or self._asleep():
            return
        began = time.monotonic()
        if recipe.stale() if thorough else recipe.stale_at_a_glance():
            self._installer.forget_recipe()
            with self._connection.lock:
                self._agreement.lose_weights()
                self._set_delivery(None)
                self._send_needs(pb.Needs())
                self._calls.report()
        elif thorough:
            self._inspected = began

    # Installing

    def _ask(self, call: _Call, version: int | None, run: str) -> None:
        calls = self._calls
        with self._connection.lock:
            again = calls.raised == key(self._needs.commit) and self._needs.failure.reason
            if version is not None and again and calls.lone:
                self._send_needs(pb.Needs())  # The caller may have mended what was refused.
            if (
                calls.poll(call.limit)
                if version is None
                else calls.wait_for(version, run, call.limit)
            ):
                call.delivery = self._delivery

    def _install(self, call: _Call, delivery: Delivery, paused_at: float) -> Refit:
        state, refit = self._state, copy(delivery.handover.pull)
        refit.commit.CopyFrom(state.taken.commit)

        def patient() -> bool:
            free_to_serve = call.polls and self._calls.lone and not call.began_to_write
            return not (free_to_serve or self._view.superseded)

        limits = Limits(partial(self._check_in_time, refit.commit, call.deadline), patient)
        for repairs_left in range(MAX_REPAIRS, -1, -1):
            try:
                left = call.deadline - time.monotonic()
                with _holding(self._handling, left), _holding(self._model, left):
                    if self._inspected < call.began:
                        self._inspect(thorough=True)
                    self._installer.check(delivery, state.holds, refit, limits)
                    call.began_to_write = True
                    self._installer.install(delivery, state.holds, refit)
                break
            except StagingDamaged as damage:
                if not repairs_left:
                    raise
                if not self._installer.repair(damage.rows, delivery, refit, limits):
                    self._have_repaired(damage.rows, refit, call.deadline)
        refit.seconds = sum(refit.stages.values())
        refit.pause_seconds = time.monotonic() - paused_at
        with self._connection.lock:
            self._agreement.installed(refit)
            call.delivery = None
            # Installing it again pulls nothing.
            delivery.handover.pull.CopyFrom(Refit(transport=refit.transport))
            self._calls.report()
        return refit

    def _check_in_time(self, commit: Commit, deadline: float) -> None:
        self._connection.check_open()
        if time.monotonic() > deadline:
            raise RefitTimeout(f"Version {commit.version} did not arrive in time.")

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

    def _fail(self, cause: BaseException, call: _Call, commit: Commit) -> RefitError:
        if isinstance(cause, IncompleteRefit | UnsupportedReshard) and not call.began_to_write:
            with self._connection.lock:
                self._set_delivery(None)
                self._agreement.refused()
                self._calls.raised = key(commit)
                self._refuse(cause, self._needs.catalog, commit, SCOPE_VERSION)
            return cause
        if isinstance(cause, RefitError):
            error = cause
        else:
            left = (
                "may hold a part of it until one succeeds" if call.began_to_write else "is intact"
            )
            error = InstallFailed(
                f"The install of version {commit.version} failed, and the model {left}. "
                f"{type(cause).__name__}: {cause}"
            )
        with self._connection.lock:
            self._agreement.failed(to_failure(error), began_to_write=call.began_to_write)
            self._calls.report()
        return error

    # With the connection's lock held

    def _set_delivery(self, delivery: Delivery | None) -> None:
        self._delivery = delivery
        self._agreement.handed = delivery.handover.commit if delivery else Commit()

    def _send_needs(self, needs: pb.Needs) -> None:
        needs.serial = self._needs.serial + 1
        self._needs = needs
        self._connection.send(pb.ToAgent(needs=needs))

    def _greet(self, attach: pb.Attach) -> None:
        state = self._calls.report_anew()
        attach.receiver.CopyFrom(
            pb.ReceiverAttach(group=self._group, state=state, control=self._control)
        )
        self._connection.send(pb.ToAgent(attach=attach))
        self._connection.send(pb.ToAgent(needs=self._needs))
        # A repair that was asked for on the last line will never come.
        self._repair = pb.Repair(failure=to_failure(Unreachable("The agent has restarted.")))

    # On the connection's thread, or on that of a pull to the GPU

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        if message.HasField("engine"):
            self._see(message.engine)
        elif message.HasField("repair"):
            with self._connection.lock:
                self._repair = message.repair
                self._connection.lock.notify_all()
        elif message.HasField("capture"):
            self._pull_ahead.cancel()
            with self._model:
                self._capture(message.capture)
        elif message.HasField("handover"):
            self._pull_ahead.cancel()
            receive = partial(self._receive, message.handover, arenas)
            # A pull can take long, and this thread must hear that it is no longer wanted.
            self._pull_ahead.start(receive) if self._installer.mover else receive()

    def _see(self, view: pb.EngineRankView) -> None:
        with self._connection.lock:
            self._agreement.see(view)
            self._calls.report()

    def _capture(self, request: pb.Capture) -> None:
        try:
            self._mode = self._mode or Mode.named(request.mode.lower() or Mode.STAGED)
            with accelerators.visiting(self._installer.devices()):
                self._inspect(thorough=True)
                self._drop_delivery()
                if self._asleep():
                    self._postponed = True
                    return
                needs = self._installer.capture(request, self._mode)
        except Exception as error:
            self._refuse(error, request.key, request.commit)
            return
        needs.catalog = request.key
        with self._connection.lock:
            # The agent plans by these two, so it hears of them first.
            self._state.direct = self._mode is Mode.DIRECT
            self._state.ClearField("mover")
            self._state.MergeFrom(RankState(mover=self._installer.mover))
            self._calls.report()
            self._send_needs(needs)

    def _drop_delivery(self) -> None:
        with self._connection.lock:
            self._set_delivery(None)
            self._calls.report()

    def _receive(self, handover: pb.Handover, arenas: Arenas) -> None:
        try:
            with self._handling, accelerators.visiting(self._installer.devices()):
                self._prepare(handover, arenas)
        except Exception as error:
            scope = None if isinstance(error, RefitError) else SCOPE_ATTEMPT
            if isinstance(error, IncompleteRefit | UnsupportedReshard):
                scope = SCOPE_VERSION
            if not (self._connection.closed or self._pull_ahead.cancelled):
                self._refuse(error, self._needs.catalog, handover.commit, scope)
            self._drop_delivery()

    def _prepare(self, handover: pb.Handover, arenas: Arenas) -> None:
        """It lets go of the model for the slow part, so that a sleep need not wait for that."""

        def outdated() -> bool:
            return handover.serial != self._needs.serial or self._connection.closed

        with self._model:
            self._inspect(thorough=True)
            if outdated():
                self._drop_delivery()
                return
            delivery = self._installer.receive(handover, arenas)
        deadline = time.monotonic() + self._default_limit

        def in_time() -> None:
            self._pull_ahead.check()
            self._check_in_time(handover.commit, deadline)

        # The engine serves meanwhile, so it can wait for a holder that has fallen silent.
        self._installer.bring_near(delivery, Limits(in_time, patient=lambda: True))
        with self._model:
            if outdated():
                self._drop_delivery()
                return
            self._installer.prepare(delivery, self._state.holds)
            if not self._asleep():
                self._installer.prove_early(delivery)
            with self._connection.lock:
                self._set_delivery(delivery)
                self._calls.report()

    def _refuse(
        self, error: Exception, catalog: str, commit: Commit, scope: Scope | None = None
    ) -> None:
        unexpected = not isinstance(error, RefitError)
        log.error("%s", error, exc_info=unexpected, extra={"rank": self._state.rank})
        with self._connection.lock:
            failure = to_failure(error, scope)
            self._send_needs(pb.Needs(catalog=catalog, failure=failure, commit=commit))
            self._calls.report()


@contextmanager
def _holding(lock: "threading.Lock | threading.RLock", limit: float) -> Iterator[None]:
    """Another thread's look at the model is waited for, however little time is left."""
    if not lock.acquire(timeout=max(limit, 1.0)):
        raise RefitTimeout("The model's loader is still being captured, or is installing.")
    try:
        yield
    finally:
        lock.release()

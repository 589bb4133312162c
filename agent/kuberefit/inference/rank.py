"""An engine rank's conversation with its agent, which `Receiver` and the plugins wrap.

An install that fails after its first write leaves the model with no version, and one that fails
before it leaves the model intact. Every way out of update() must report which it was.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch

from kuberefit import arguments
from kuberefit.agent.attachment import Attachment
from kuberefit.agent.pipe import Arenas
from kuberefit.errors import (
    CorruptTransfer,
    IncompleteRefit,
    InstallFailed,
    RefitError,
    RefitTimeout,
    Unreachable,
    UnsupportedReshard,
)
from kuberefit.inference import guard
from kuberefit.inference.agreement import Agreement, Calls
from kuberefit.inference.capture.recipe import Installable
from kuberefit.inference.in_place import StagedVersion
from kuberefit.inference.installer import Installer, Mode
from kuberefit.inference.preparer import MAX_SECONDS, Preparer
from kuberefit.inference.staged import StagingDamaged
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import encode_ints
from kuberefit.net.protocol import DEFAULT_SET, copy, key, own_tiles, removal_of, to_failure
from kuberefit.net.timing import Limits
from kuberefit.tiles.catalog import Catalog
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Refit
from kuberefit.v1.rendezvous_pb2 import RankState

if TYPE_CHECKING:
    from kuberefit.inference.reader import TileReader

# How often one install has damaged staging pulled again before it gives up.
MAX_REPAIRS = 2
_INVALIDATED = "invalidate() has said that it lost its weights"
_WITHDRAWN = "its adapter was trained on another base than the one that it has been given since"


@dataclass
class _UpdateCall:
    """One call of update()."""

    polls: bool
    limit: float
    began: float = field(default_factory=time.monotonic)
    # Set once it has taken up a decision.
    staged: StagedVersion | None = None
    began_to_write: bool = False

    @property
    def deadline(self) -> float:
        return self.began + self.limit


class EngineRank:
    """Installs versions on the engine's threads. `Preparer` describes `mode` and `asleep`.

    An engine's plugin gives `follow`, which the connection's thread calls with the companion sets.
    A `guarded` model raises in its forward pass for as long as it is not whole. `peers` is as in
    `Attachment`. A rank with `on_removal` closes itself when its set is removed, and calls that.
    """

    def __init__(
        self,
        capture: Callable[[Catalog], Installable],
        *,
        rendezvous: str | None = None,
        weight_set: str = DEFAULT_SET,
        mode: str | None = "staged",
        group: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        transport: str = "auto",
        control: str = "",
        devices: Callable[[], set[torch.device]] = set,
        asleep: Callable[[], bool] = bool,
        follow: Callable[[Sequence[str]], None] | None = None,
        initial_weights: bool = False,
        guarded: torch.nn.Module | None = None,
        peers: Hashable = None,
        on_removal: Callable[[], None] | None = None,
    ) -> None:
        chosen = None if mode is None else Mode.named(mode)
        rank, world_size = arguments.ranks(rank, world_size)
        self._group, self._control = arguments.text("group", group), control
        self._weight_set, self._follow, self._on_removal = weight_set, follow, on_removal
        # The second is the reason for which it has been blocked, if it has.
        self._guarded, self._blocked = guarded, ""
        if world_size > 1 and not group:
            raise ValueError("With world_size over 1, pass group= to name the replica.")
        self._attachment = attachment = Attachment(rendezvous, transport, weight_set, peers)
        self._connection = self._attachment.connection
        instance = secrets.token_hex(8)
        self._installer = Installer(
            capture,
            devices,
            lambda: _tile_reader(attachment),
            own_tiles(instance),
        )
        # The rest is under the connection's lock.
        identity = RankState(instance=instance, rank=rank, world_size=world_size)
        identity.direct = chosen is Mode.DIRECT
        identity.plugin, identity.initial_weights = follow is not None, initial_weights
        self._agreement = Agreement(identity)
        self._calls = Calls(self._agreement, self._connection)
        self._preparer = Preparer(
            self._installer, chosen, asleep, self._connection, self._agreement, self._calls
        )
        self._repair: pb.Repair | None = None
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
        self._preparer.notice_change(thorough=False)
        with self._connection.lock:
            state = self._state
            return copy(state.holds) if key(state.holds) and not state.installing else None

    @property
    def version(self) -> int | None:
        return None if (holds := self.holds) is None else holds.version

    @property
    def removed(self) -> bool:
        """Whether its weight set has been removed from the job."""
        return self._view.removed

    @property
    def unused(self) -> bool:
        """Whether the job has never had a version for it."""
        with self._connection.lock:
            asked = self._preparer.needs.serial or self._agreement.in_call
            # The other ranks may have begun, and only this one's driver can have them unload.
            drives_a_removal = self._view.removed and self._control
            has_a_version = key(self._view.target) or self._state.taken.turn
            return not (asked or drives_a_removal or has_a_version)

    def update(
        self, version: int | None = None, timeout: float | None = None, run: str | None = None
    ) -> Refit | None:
        version = None if version is None else arguments.integer("version", version)
        if (run := arguments.text("run", run)) and version is None:
            raise ValueError("run says which run a version is of, so pass a version too.")
        limit = arguments.seconds(timeout, self._view.timeout_seconds, MAX_SECONDS)
        call, at_hand = _UpdateCall(version is None, limit), self._preparer.staged
        self._connection.check_open()
        # A version that is handed over later brings an inspection of its own.
        likely = self._agreement.ready if call.polls else self._agreement.handed.version == version
        self._preparer.notice_change(thorough=likely)
        self._preparer.check_model()
        try:
            self._ask(call, version, run)
            if call.staged is None:
                return None
            # A caller that comes before the version does waits by choice, which is no pause.
            paused_at = call.began if call.staged is at_hand else time.monotonic()
            return self._install(call, call.staged, paused_at)
        except BaseException as cause:
            if call.staged is None:
                raise
            error = self._fail(cause, call, call.staged.handover.commit)
            if error is cause or not isinstance(cause, Exception):
                raise
            raise error from cause
        finally:
            if self._agreement.unfit != self._blocked:
                self._guard()

    def invalidate(self) -> None:
        """Note that the model has lost its weights. If it refused a version, it is asked again."""
        self._connection.fork_guard.check()
        with self._preparer.model(), self._connection.lock:
            self._agreement.lose_weights()
            self._agreement.unfit = self._agreement.unfit or _INVALIDATED
            self._guard()
            if self._preparer.needs.failure.reason:
                self._preparer.ask_for_capture()
            self._calls.report()

    def lose_initial_weights(self) -> None:
        with self._connection.lock:
            self._state.initial_weights = False
            self._calls.report()

    @property
    def has_adapter(self) -> bool:
        """Whether it has installed an adapter, which has not been withdrawn since."""
        return self._installer.check_base is not None

    def is_on_another_base(self) -> bool:
        """Tell whether the model no longer has the base of the adapter that was installed last."""
        if (check := self._installer.check_base) is None:
            return False
        try:
            with self._preparer.model():
                check()
        except UnsupportedReshard:
            return True
        return False

    def withdraw(self) -> None:
        """Take its adapter out of service, until a version is installed that fits the base."""
        with self._preparer.model(), self._connection.lock:
            self._installer.check_base = None
            self._agreement.lose_weights()
            self._agreement.unfit = self._agreement.unfit or _WITHDRAWN
            self._state.withdrawn = True
            self._guard()
            self._calls.report()

    def check_model(self) -> None:
        """Do the check with which update() begins, as after an install of an adapter's base."""
        self._preparer.check_model()

    def sleep(self) -> None:
        """Note a sleep that keeps the weights. It waits until nothing looks at the model."""
        with self._preparer.model(), self._connection.lock:
            self._state.asleep = True
            self._calls.report()

    def wake(self) -> None:
        with self._connection.lock:
            self._state.asleep = False
            self._calls.report()
        self._preparer.wake()

    def say_goodbye(self) -> None:
        """Tell the agent that the engine is about to leave on purpose, so it is not missed."""
        if self._connection.fork_guard.here:
            with self._connection.lock:
                self._connection.send(pb.ToAgent(goodbye=True))

    def close(self) -> None:
        if not self._connection.fork_guard.here:
            return
        with self._connection.lock:
            # The weights are now the owner's to bring back.
            if self._blocked in (_INVALIDATED, _WITHDRAWN):
                self._unguard()
        self._shut()

    def _leave_removed_set(self, on_removal: Callable[[], None]) -> None:
        with self._preparer.model(MAX_SECONDS), self._connection.lock:
            if self._connection.closed:
                return
            self._agreement.lose_weights()
            on_removal()
        self.say_goodbye()
        self._shut(str(removal_of(self._weight_set)))

    def _shut(self, why: str = "") -> None:
        self._connection.close(why)
        self._preparer.stop_pulling()
        with suppress(RefitTimeout), self._preparer.model():
            # First, so that no peer reads what the installer frees.
            self._attachment.close()
            self._installer.close()
            self._preparer.staged = None
        self._attachment.close()

    def _guard(self) -> None:
        with self._connection.lock:
            if self._guarded is not None and self._agreement.unfit and not self._state.installing:
                self._blocked = self._agreement.unfit
                guard.block(self._guarded, self._weight_set, self._blocked)

    def _unguard(self) -> None:
        self._blocked = ""
        if self._guarded is not None:
            guard.unblock(self._guarded, self._weight_set)

    # Installing

    def _ask(self, call: _UpdateCall, version: int | None, run: str) -> None:
        calls = self._calls
        with self._connection.lock:
            needs = self._preparer.needs
            again = calls.raised == key(needs.commit) and needs.failure.reason
            if version is not None and again and calls.lone:
                self._preparer.ask_for_capture()  # The caller may have mended what was refused.
            if (
                calls.poll(call.limit)
                if version is None
                else calls.wait_for(version, run, call.limit)
            ):
                call.staged = self._preparer.staged

    def _install(self, call: _UpdateCall, staged: StagedVersion, paused_at: float) -> Refit:
        refit = copy(staged.handover.pull)
        refit.commit.CopyFrom(self._state.taken.commit)

        def patient() -> bool:
            free_to_serve = call.polls and self._calls.lone and not call.began_to_write
            return not (free_to_serve or self._view.superseded)

        limits = Limits(partial(self._preparer.check_in_time, refit.commit, call.deadline), patient)
        for repairs_left in range(MAX_REPAIRS, -1, -1):
            try:
                with self._preparer.installing(call.began, call.deadline):
                    holds = self._state.holds
                    self._installer.check(staged, holds, refit, limits)
                    call.began_to_write = True
                    self._unguard()  # The loader may call the model's modules.
                    self._installer.install(staged, holds, refit)
                    patch_only = self._installer.patch_only
                break
            except StagingDamaged as damage:
                if not repairs_left:
                    raise
                if not self._installer.repair(damage.numbers, staged, refit, limits):
                    self._have_repaired(damage.numbers, refit, call.deadline)
        refit.seconds = sum(refit.stages.values())
        refit.pause_seconds = time.monotonic() - paused_at
        with self._connection.lock:
            self._agreement.installed(refit)
            call.staged = None
            # Installing it again pulls nothing.
            if staged.handover.pull != (nothing := Refit(transport=refit.transport)):
                staged.handover.pull.CopyFrom(nothing)
            self._calls.report()
            if patch_only:
                self._connection.send(pb.ToAgent(patch_only=patch_only))
        return refit

    def _have_repaired(self, numbers: Ints, refit: Refit, deadline: float) -> None:
        """Ask the agent for a repair, without the model's lock, which its reply may need."""
        connection, began = self._connection, time.monotonic()
        with connection.lock:
            self._repair = None
            damage = pb.Damage(commit=refit.commit, tiles=encode_ints(numbers))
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

    def _fail(self, cause: BaseException, call: _UpdateCall, commit: Commit) -> RefitError:
        if isinstance(cause, IncompleteRefit | UnsupportedReshard) and not call.began_to_write:
            with self._connection.lock:
                self._preparer.set_staged(None)
                self._agreement.refused()
                self._calls.raised = key(commit)
                self._preparer.refuse(cause, self._preparer.needs.catalog, commit)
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

    # On the connection's thread

    def _greet(self, attach: pb.Attach) -> None:
        state = self._calls.report_anew()
        attach.receiver.CopyFrom(
            pb.ReceiverAttach(
                group=self._group, state=state, control=self._control, weight_set=self._weight_set
            )
        )
        self._connection.send(pb.ToAgent(attach=attach))
        self._connection.send(pb.ToAgent(needs=self._preparer.needs))
        # A repair that was asked for on the last connection will never come.
        self._repair = pb.Repair(failure=to_failure(Unreachable("The agent has restarted.")))

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        if message.HasField("engine"):
            self._see(message.engine)
        elif message.HasField("repair"):
            with self._connection.lock:
                self._repair = message.repair
                self._connection.lock.notify_all()
        elif message.HasField("capture"):
            self._preparer.capture(message.capture)
        elif message.HasField("trial"):
            self._preparer.judge(message.trial)
        elif message.HasField("handover"):
            self._preparer.receive(message.handover, arenas)

    def _see(self, view: pb.EngineRankView) -> None:
        with self._connection.lock:
            self._agreement.see(view)
            self._calls.report()
        if self._follow and view.registered and self._weight_set == DEFAULT_SET:
            self._follow(view.companions)
        if view.removed and (on_removal := self._on_removal):
            self._on_removal = None
            # Closing waits for this thread.
            threading.Thread(
                target=self._leave_removed_set, args=[on_removal], name="kuberefit-leave"
            ).start()


def _tile_reader(attachment: Attachment) -> TileReader:
    """Start to read from the network in this process, which a rank in staged mode never does."""
    from kuberefit.inference.reader import TileReader

    return TileReader(attachment.mover(), attachment.client())

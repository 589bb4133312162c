"""A trainer rank's conversation with its agent, which `Publisher` wraps.

Each publish claims a slot that no reader needs, has the pass write it, and offers it with its
sealed digests. The agent may restart at any time, so a greeting offers all slots again. Tiles that
the agent cannot map, which are lent ones and those on a GPU, are served by the rank itself.

With `optimizer=`, a publish only reads where the weights are. It then hands its turn to a thread,
which does the rest, and keeps any failure for the trainer's next call.

When an engine asks for a tensor uncast, a thread of its own takes a publish's turn, and makes the
last version again.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from kuberefit.agent.attachment import Attachment
from kuberefit.agent.linger import linger, linger_at_exit
from kuberefit.agent.pipe import Arenas
from kuberefit.arguments import seconds as timeout_or_default
from kuberefit.errors import RefitError
from kuberefit.net.address import Address
from kuberefit.net.documents import DocumentCache, decode_edges, encode_ints, encode_step, offer_of
from kuberefit.net.mover import Mover
from kuberefit.net.protocol import (
    DEFAULT_TIMEOUT,
    LEASE_SECONDS,
    copy,
    own_tiles,
    some,
    to_error,
    to_failure,
)
from kuberefit.tiles.layout import Edges
from kuberefit.tiles.tileset import TileSet
from kuberefit.trainer import sigterm
from kuberefit.trainer.formats.quantizer import Quantizer
from kuberefit.trainer.guard import WeightGuard
from kuberefit.trainer.snapshots import Contents, Keep, PublishPlan, Slot, SnapshotWriter
from kuberefit.trainer.sources.source import LocalShards, Source
from kuberefit.trainer.tracing import Tracer
from kuberefit.trainer.widening import Widening
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure
from kuberefit.v1.rendezvous_pb2 import PublisherState, Refusal, WaitRequest, WaitResponse

log = logging.getLogger(__name__)

# The largest patch that is made, as a share of its tile. A patch is written three times, at the
# trainer, in staging and in the engine, so on a fast link a larger one costs more than it saves.
FAST_LINK_SHARE = 0.07
# With a GPU on either side, the slowest hop is PCIe, and for an engine that lies in the pause.
PCIE_SHARE = 0.25
SLOW_LINK_SHARE = 0.4
# How long a publish waits for the rendezvous to hear of a refusal, or of its end.
REFUSAL_SECONDS = 2.0
# While an engine may yet ask for tensors uncast, a wait asks the rendezvous afresh this often.
UNSETTLED_SECONDS = 1.0


class PublishOptions(NamedTuple):
    """What a Publisher's arguments say about its snapshots."""

    keep: Keep
    retain: int
    delta: bool | None
    require_finite: bool


class _Call:
    """Times one call of `publish`, whose version may be offered before or after it returns."""

    def __init__(self) -> None:
        self.began, self.ended = time.perf_counter(), 0.0

    @property
    def seconds(self) -> float:
        return (self.ended or time.perf_counter()) - self.began


class TrainerRank:
    """Publishes on the trainer's thread. The connection's thread tells it what the agent says."""

    def __init__(
        self,
        source: Source,
        quantizer: Quantizer | None,
        guard: WeightGuard | None,
        identity: PublisherState,
        options: PublishOptions,
        rendezvous: str | None,
        transport: str,
    ) -> None:
        self._source, self._identity, self._transport = source, identity, transport
        self._lend, self._delta = options.keep is Keep.LENT, options.delta
        identity.instance, self._launch = secrets.token_hex(8), identity.launch
        self._quantizer, self._guard = quantizer, guard
        peers = "publishers" if identity.weight_set else None
        self._attachment = Attachment(rendezvous, transport, identity.weight_set, peers)
        self._connection = self._attachment.connection
        # Held for a whole publish. It is taken before the connection's lock.
        self._publishing = threading.Lock()
        folder = None if self._lend else self._attachment.folder
        self._writer = SnapshotWriter(identity.rank, options.keep, folder, options.require_finite)
        # The tiles that it serves itself, and the mover that it asks for once it has any.
        self._own: TileSet | None = None
        self._mover: Mover | None = None
        self._serving = threading.RLock()
        # It runs the last version's pass beside the trainer. No call has yet raised its failure.
        self._passing: threading.Thread | None = None
        self._unraised: Failure | None = None
        # For a version from a GPU, it finishes the slot or the patches, and offers them.
        self._finishing: threading.Thread | None = None
        self._slots = [Slot(number) for number in range(1 if self._lend else options.retain)]
        # The last number that was used up, and whether no version has been published yet.
        self._last, self._first = -1, True
        self._call, self._widening = _Call(), Widening()
        # Tensors that have had a NaN or an Inf, and failures to serve from the GPU.
        self._warned_of: set[str] = set()
        # The rendezvous's warnings, by reason and tensor.
        self._logged: set[tuple[str, str]] = set()
        # The rendezvous's last failure that the caller has been given, so close() need not.
        self._raised = Failure()
        # Whether a store lacked the version when a wait last asked.
        self._unstored = False
        self._tracer = Tracer(identity.weight_set, self._ask_for_a_trace)
        # The rest is under the connection's lock.
        self._edges, self._has_readers = Edges(), False
        # The tensors that engines have ever asked to get uncast.
        self._wanted_wider: frozenset[str] = frozenset()
        # It is not a part of `_identity`, as a message never frees what was assigned to it.
        self._refusal: Refusal | None = None
        # False from the end of a run until the next one connects. Views are then the old run's.
        self._greeted = False
        self._view = pb.TrainerRankView()
        # What readers may pull, by slot.
        self._offered: dict[int, Contents] = {}
        # What was last offered in each slot on this connection, even if withdrawn since.
        self._told: dict[int, tuple[PublishPlan, int]] = {}
        self._cancel_linger_at_exit = linger_at_exit(self._linger)
        try:
            self._attachment.open(self._greet, self._hear)
            self._await_admission()
            if guard:
                guard.open()
        except BaseException:
            self.close()
            raise

    @property
    def instance(self) -> str:
        return self._identity.instance

    @property
    def timeout_seconds(self) -> float:
        return self._view.timeout_seconds

    @property
    def is_first(self) -> bool:
        return self._identity.rank == 0

    @property
    def address(self) -> Address:
        return self._connection.address

    def publish(self, version: int) -> None:
        call = _Call()
        self._connection.fork_guard.check()
        if self._attachment.agent or self._lend:
            sigterm.defer(self._linger)
        with ExitStack() as turn:
            turn.enter_context(self._publishing)
            self._await_finish()
            self._check_can_publish(version)
            self._call = call
            if self._guard:
                self._publish_guarded(self._guard, version, turn)
            else:
                self._publish_or_refuse(version, self._source.read, lambda: None)
        call.ended = time.perf_counter()

    def await_pass(self) -> None:
        """Wait for a pass that runs beside the trainer, and raise what no call has raised yet."""
        self._connection.fork_guard.check()
        if passing := self._passing:
            passing.join()
        failure, self._unraised = self._unraised, None
        if failure:
            raise to_error(failure)

    def wait(self, request: WaitRequest) -> WaitResponse:
        """Ask the rendezvous about this rank's run, which `_widen` may end at any moment."""
        request.publisher = self.instance
        if self._widening.has_copies:
            request.timeout_seconds = min(request.timeout_seconds, UNSETTLED_SECONDS)
        response = self._attachment.client().wait(request)
        if request.publisher == self.instance:
            self._unstored = response.unstored
            if response.failure.reason:
                self._raised = response.failure
            return response
        return WaitResponse(waiting_for="the trainer to send some tensors uncast")

    def _ask_for_a_trace(self, request: WaitRequest) -> WaitResponse:
        request.publisher = self.instance
        return self._attachment.client().wait(request)

    def traced(self, version: int) -> AbstractContextManager[None]:
        timeout = self.timeout_seconds or DEFAULT_TIMEOUT
        return self._tracer.publishing(version, timeout) if self.is_first else nullcontext()

    def note_served(self, version: int) -> None:
        """Let SIGTERM end the process at once, if replicas and stores have the last version."""
        if version == self._last and not self._unstored:
            sigterm.cancel(self._linger)

    def take_back_lent(self) -> None:
        if self._lend:
            with self._publishing:
                self._widening.forget()
                self._withdraw_own()
                with self._connection.lock:
                    self._withdraw(0)

    def close(self, wait: bool = True) -> None:
        if not self._connection.fork_guard.here:
            return
        self._cancel_linger_at_exit()
        try:
            with self._publishing:
                self._await_finish()
            if wait:
                self._linger()
            self.await_pass()
        finally:
            if self._guard:
                self._guard.close()
            sigterm.cancel(self._linger)
            self._tracer.close()
            self._attachment.close()
            with self._serving:
                if self._mover and self._mover.listening:  # Other sets' ranks still use it.
                    self._serve_own(None)
            self._source.close()
            self._quantizer = None
            with self._publishing, self._connection.lock:
                self._own = self._mover = None
                self._slots, self._offered, self._told = [], {}, {}
                self._writer = SnapshotWriter(0, Keep.HOST, None, False)
                self._widening.forget()

    def _publish_guarded(self, guard: WeightGuard, version: int, turn: ExitStack) -> None:
        """Read the weights, and give the `turn` to a thread that publishes them."""
        turn.callback(guard.release)
        # A failure to read is raised within the publish, which tells the other ranks of it.
        shards: Future[LocalShards] = Future()
        try:
            shards.set_result(self._source.read(guard.hold))
        except Exception as error:
            shards.set_exception(error)
        earlier = self._unraised
        if shards.exception() or not guard.begin():
            self._publish_or_refuse(version, shards.result, lambda: None)
            self._unraised = None
        else:
            self._unraised = None
            self._passing = threading.Thread(
                target=self._publish_beside,
                args=(guard, version, shards.result, turn.pop_all()),
                name="kuberefit-publish",
            )
            self._passing.start()
        if earlier:
            raise to_error(earlier)

    def _publish_beside(
        self, guard: WeightGuard, version: int, read: Callable[[], LocalShards], turn: ExitStack
    ) -> None:
        with turn:
            try:
                with ExitStack() as beside:
                    try:
                        beside.enter_context(guard.beside())
                    except Exception as error:
                        self._fail(version, error)
                        raise
                    self._publish_or_refuse(version, read, partial(guard.check, version))
            except Exception as error:
                # Not the error itself, whose traceback would hold on to the trainer's memory.
                self._unraised = to_failure(error)
                log.error("Version %d has failed. %s", version, self._unraised.message)

    def _publish_or_refuse(
        self, version: int, read: Callable[[], LocalShards], check: Callable[[], None]
    ) -> None:
        """Publish what `read` gives, unless `check` raises once all of that has been read."""
        self._await_free_slot()
        self._widen()
        try:
            if self._quantizer:
                seconds = timeout_or_default(None, self.timeout_seconds)
                read = partial(self._quantizer.read, read, version, seconds)
            self._publish(version, self._widening.applied(read()), check)
        except Exception as error:
            self._fail(version, error)
            raise
        self._last = version

    def _fail(self, version: int, error: Exception) -> None:
        # Other ranks may have published this number, and a second try may be another step.
        if self._identity.world_size > 1:
            self._last = version
        self._refuse(Refusal(version=version, failure=to_failure(error)))

    def _publish(self, version: int, shards: LocalShards, check: Callable[[], None]) -> None:
        plan = self._writer.arrange(shards, self._edges)
        slot, began = self._claim(), time.perf_counter()
        self._withdraw_own()
        self._widening.forget()

        def end_reading() -> None:
            if self._lend:
                self._widening.keep_lent(shards)
            elif self._first or not self._has_readers or self._wanted_wider != self._widening.names:
                self._widening.keep_copies(shards, self._first)
            check()

        try:
            share = self._patch_share(plan)
            contents, rest = self._writer.write(slot, version, shards, plan, share, end_reading)
        except BaseException:
            self._widening.forget()
            raise
        self._first = False
        arguments = slot.number, contents, time.perf_counter() - began
        if rest is None:
            self._announce(*arguments)
        else:
            self._finishing = threading.Thread(
                target=self._finish, args=(rest, *arguments), name="kuberefit-snapshot"
            )
            self._finishing.start()
        if new := [name for name in contents.not_finite if name not in self._warned_of]:
            self._warned_of.update(new)
            log.warning("Version %d has NaN or Inf in %s.", version, some(new))

    def _widen(self) -> None:
        """Begin a new run if engines want more tensors uncast, and offer the last version in it.

        The ranks hear of that at different moments. As the names are a part of the launch, all
        shards of a version are cast alike even so. It is called with `_publishing` held.
        """
        names, dismissed = self._wanted_wider, self._view.publisher.dismissal.reason
        if names == self._widening.names or dismissed or self._connection.closed:
            return
        self._await_finish()
        with self._connection.lock:
            number, last = max(self._offered.items(), key=_version, default=(0, None))
        shards, own = self._widening.widen(names, last), self._own
        self._serve_own(None)
        if last and shards:
            try:
                slot, plan = Slot(number), self._writer.arrange(shards, self._edges)
                again, rest = self._writer.write(slot, last.version, shards, plan, 0)
                if rest:
                    rest()
                self._slots[number], last, own = slot, again, again.own
            except RefitError as error:
                log.warning("Version %d stays cast. %s", last.version, error)
        with self._connection.lock:
            identity = self._identity
            identity.earlier_runs.extend(filter(None, [identity.run_id]))
            identity.instance, identity.run_id = secrets.token_hex(8), ""
            identity.launch = f"{self._launch}/{xxh3_64_hexdigest(repr(sorted(names)).encode())}"
            self._offered, self._greeted = {}, False
            self._view = copy(self._view)
            self._view.ClearField("publisher")
            self._connection.send(pb.ToAgent(redial=True))
            self._connection.redial()
        if last:
            self._announce(number, last._replace(own=own), 0)

    def _widen_in_turn(self) -> None:
        with self._publishing:
            self._widen()

    def _await_admission(self) -> None:
        """Wait while the rendezvous finds out if another trainer is alive, and raise if it is."""
        self._attachment.await_registration(
            lambda: self._view.HasField("publisher"), lambda: self._view.offline
        )

        def judged() -> bool:
            # `_widen` clears the view.
            return self._view.HasField("publisher") and not self._view.publisher.contested

        with self._connection.lock:
            self._connection.lock.wait_for(
                lambda: judged() or self._view.offline.reason, 2 * LEASE_SECONDS
            )
        self._check_not_dismissed()

    def _linger(self) -> None:
        """Wait until the last version has been taken, also if it is made again meanwhile.

        Raise if it will never be committed, unless the caller has been told so.
        """
        waited_as, lost = "", Failure()
        while True:
            with self._publishing:
                self._await_finish()
                with self._connection.lock:
                    versions = [contents.version for contents in self._offered.values()]
                if self._connection.closed or not versions:
                    return
                if waited_as == self.instance:
                    break
                waited_as, last = self.instance, max(versions)
            lost = linger(self._attachment, self._identity, last, lambda: self._view, self._lend)
        if lost.reason and lost != self._raised and not self._refusal:
            raise to_error(lost)

    def _finish(
        self, rest: Callable[[], None], slot: int, contents: Contents, seconds: float
    ) -> None:
        try:
            rest()
            self._announce(slot, contents, seconds)
        except Exception as error:
            log.exception("Version %d could not be brought from the GPU", contents.version)
            self._refuse(Refusal(version=contents.version, failure=to_failure(error)))

    def _await_finish(self) -> None:
        if finishing := self._finishing:
            finishing.join()

    def _announce(self, slot: int, contents: Contents, seconds: float) -> None:
        try:
            self._serve_own(contents.own)
        except RefitError as error:
            if self._lend:
                raise
            if str(error) not in self._warned_of:
                self._warned_of.add(str(error))
                log.warning("Readers will take tiles from the host, and not the GPU. %s", error)
        changed = contents.plan.changed_elements(contents.version)
        contents = contents._replace(changed=changed, publish_seconds=self._call.seconds)
        with self._connection.lock:
            # The agent names the rank's mover, so nothing here needs to keep lent tensors alive.
            self._offer(slot, contents._replace(own=None), seconds)
            self._end_refusal(contents.version)

    def _serve_own(self, tiles: TileSet | None) -> None:
        with self._serving:
            if tiles and not self._mover:
                self._mover = self._attachment.mover()
            # Serving starts UCX on the trainer's GPU, which is of no use to a reader on the host.
            tiles = tiles if self._lend or self._edges.ranks_pull else None
            if self._mover:
                self._own = tiles
                self._mover.expose(own_tiles(self.instance), [tiles] if tiles else [])
            if self._mover and tiles:
                self._mover.serve(self._view.transport or self._transport)

    def _withdraw_own(self) -> None:
        with self._serving:
            if self._own and self._own.arena:
                self._own.forget()
                # The trainer may free its GPU memory for the engine, so none stays registered.
                if self._lend and any(each.device != "cpu" for each in self._own.arena.regions):
                    self._serve_own(None)

    def _check_can_publish(self, version: int) -> None:
        self._connection.check_open()
        self._check_not_dismissed()
        if version == self._last and self._refusal and self._refusal.version == version:
            raise RefitError(
                f"Version {version} has failed on this rank, and other ranks may have published "
                "it. Publish the next number on every rank, so that no version mixes two steps."
            )
        if version <= self._last:
            raise RefitError(
                f"Version {version} cannot follow version {self._last}. To go back to an earlier "
                "number, close this Publisher and make a new one on every rank."
            )

    def _check_not_dismissed(self) -> None:
        if (dismissal := self._view.publisher.dismissal).reason:
            self._raised = dismissal
            raise to_error(dismissal)

    def _refuse(self, refusal: Refusal) -> None:
        """Tell the rendezvous, so that whoever waits for the version hears why it will not come."""
        with self._connection.lock:
            self._refusal = refusal
            self._connection.send(pb.ToAgent(refusal=refusal))
            self._await_refusing(True)

    def _patch_share(self, plan: PublishPlan) -> float:
        if self._delta is False:
            return 0
        if self._delta or self._view.publisher.slow_link:
            return SLOW_LINK_SHARE
        on_gpu = self._edges.on_gpu or plan.tiles.device.type != "cpu"
        return PCIE_SHARE if on_gpu else FAST_LINK_SHARE

    def _await_free_slot(self) -> None:
        """Wait for readers to let go of a slot. One that wants wider tensors is not reading."""
        with self._connection.lock:
            self._connection.lock.wait_for(
                lambda: self._free() or self._wanted_wider != self._widening.names, LEASE_SECONDS
            )
            self._connection.lock.wait_for(
                lambda: not self._all_awaited(), self._view.timeout_seconds or DEFAULT_TIMEOUT
            )

    def _claim(self) -> Slot:
        """Withdraw and return an empty slot, else the oldest that no reader needs."""
        with self._connection.lock:
            # If all are still being read, the newest goes: its readers have lost the least, and
            # the slowest replica gets to finish.
            free = self._free()
            awaited = self._view.publisher.awaited
            spare = [
                s for s in self._spare() if self._version_in(s) not in awaited
            ] or self._spare()
            slot = min(free, key=self._age) if free else max(spare, key=self._age)
            self._withdraw(slot.number)
            return slot

    # With the connection's lock held

    def _version_in(self, slot: Slot) -> int:
        return self._offered[slot.number].version if slot.number in self._offered else -1

    def _age(self, slot: Slot) -> tuple[bool, int]:
        view, version = self._view.publisher, self._version_in(slot)
        return view.HasField("target") and version == view.target, version

    def _spare(self) -> list[Slot]:
        pinned = self._view.publisher.hold_target
        return [slot for slot in self._slots if not (pinned and self._age(slot)[0])] or self._slots

    def _free(self) -> list[Slot]:
        leased = () if self._connection.offline or self._lend else self._view.publisher.leased
        return [slot for slot in self._spare() if self._version_in(slot) not in leased]

    def _all_awaited(self) -> bool:
        """Whether each slot has a version that somebody waits for, and that the store lacks."""
        awaited = () if self._connection.offline or self._lend else self._view.publisher.awaited
        return all(self._version_in(slot) in awaited for slot in self._spare())

    def _end_refusal(self, version: int) -> None:
        if self._refusal and version >= self._refusal.version:
            again, self._refusal = version == self._refusal.version, None
            self._connection.send(pb.ToAgent(refusal=Refusal()))
            if again:  # A wait for it that follows must not be given the refusal.
                self._await_refusing(False)

    def _await_refusing(self, refusing: bool) -> None:
        self._connection.lock.wait_for(
            lambda: self._view.publisher.refusing == refusing, REFUSAL_SECONDS
        )

    def _withdraw(self, slot: int) -> None:
        if self._offered.pop(slot, None):
            self._connection.send(pb.ToAgent(withdraw=slot))

    def _offer(self, slot: int, contents: Contents, seconds: float = 0) -> None:
        plan, version = contents.plan, contents.version
        known = [told for of, told in self._told.values() if of is plan]
        kept = list(plan.log.steps)
        steps = [step for step in kept if max(known, default=-1) < step.version <= version]
        digests = DocumentCache().seal_digests(contents.tiles.digests, self._delta is False)
        offer = offer_of(version, plan.document, digests, contents.not_finite, bool(known))
        offer.snapshot.elements, offer.snapshot.changed = plan.elements, contents.changed
        offer.snapshot.publish_seconds = contents.publish_seconds
        offer.MergeFrom(
            pb.SnapshotOffer(
                slot=slot,
                changes=map(encode_step, steps),
                oldest=kept[0].since if kept else version,
                seconds=seconds,
                mover=self._mover.contact if self._mover else None,
            )
        )
        if arena := contents.tiles.arena:
            offer.arena, offer.offsets = arena.id, encode_ints(plan.tiling.offsets)
        arenas = list(filter(None, [arena, *(step.arena for step in steps)]))
        self._offered[slot], self._told[slot] = contents, (plan, version)
        self._connection.send(pb.ToAgent(offer=offer), arenas)

    def _greet(self, attach: pb.Attach) -> None:
        attach.publisher.CopyFrom(self._identity)
        if self._refusal:
            attach.publisher.refusal.CopyFrom(self._refusal)
        self._connection.send(pb.ToAgent(attach=attach))
        self._told, self._greeted = {}, True
        for slot, contents in sorted(self._offered.items(), key=_version):
            self._offer(slot, contents)

    # On the connection's thread

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        if message.HasField("edges"):
            self._edges = Edges.union(map(decode_edges, message.edges.edges))
            if not self._wanted_wider.issuperset(self._edges.wider):
                with self._connection.lock:
                    self._wanted_wider = self._wanted_wider.union(self._edges.wider)
                    self._connection.lock.notify_all()
                threading.Thread(target=self._widen_in_turn, name="kuberefit-widen").start()
            self._has_readers = bool(message.edges.edges)
        elif message.HasField("trainer"):
            warning = message.trainer.publisher.warning
            if warning.reason and (warning.reason, warning.tensor) not in self._logged:
                self._logged.add((warning.reason, warning.tensor))
                log.warning("%s", warning.message)
            try:
                if self._mover and message.trainer.transport != self._view.transport:
                    self._mover.serve(message.trainer.transport)
            except RefitError as error:
                log.error("%s", error)
            with self._connection.lock:
                if self._greeted:
                    self._view = message.trainer
                if self._view.publisher.run_id and not self._identity.run_id:
                    self._identity.run_id = self._view.publisher.run_id
                self._connection.lock.notify_all()


def _version(offered: tuple[int, Contents]) -> int:
    return offered[1].version

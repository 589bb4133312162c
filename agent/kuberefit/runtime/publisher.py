"""The trainer's side of a refit."""

import secrets
import threading
from typing import Self

from kuberefit.buffers.memory import Buffer
from kuberefit.errors import RefitError
from kuberefit.planning.edges import Edges
from kuberefit.planning.packing import ALIGNMENT
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.runtime import client
from kuberefit.runtime.holder import Live
from kuberefit.runtime.report import Outcome
from kuberefit.runtime.snapshots import Arrangement, Slot
from kuberefit.runtime.tether import Tether, seconds
from kuberefit.trainers.identity import resolve
from kuberefit.trainers.source import Convert, Held, Source, Weights, WireDtype
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import PublisherState
from kuberefit.wire import codec
from kuberefit.wire.protocol import LEASE_SECONDS, MAX_RETAIN


class Publisher:
    """Publishes one trainer rank's shards. Make one on every rank.

    `weights` is a module, a mapping, or a function that returns a mapping or pairs. Its values are
    tensors, DTensors, a `Shard` or a list of them, and it is read afresh at each publish.
    docs/trainers.md describes the other arguments.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        rendezvous: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        dtype: WireDtype = None,
        convert: Convert | None = None,
        snapshot: bool = True,
        retain: int = 2,
        delta: bool | None = None,
        transport: str = "auto",
    ) -> None:
        if not 1 <= retain <= MAX_RETAIN:
            raise ValueError(f"retain must be from 1 to {MAX_RETAIN}, not {retain}.")
        self._source = Source(weights, dtype=dtype, convert=convert)
        rank, world_size, run = resolve(rank, world_size, run)
        self._identity = PublisherState(
            instance=secrets.token_hex(8), rank=rank, world_size=world_size, run=run
        )
        self._lend, self._delta = not snapshot, delta
        self._slots = [Slot(number) for number in range(retain if snapshot else 1)]
        self._last = -1
        self._publishing = threading.Lock()
        self._arrangement: Arrangement | None = None
        self._edges = Edges()
        self._view = pb.PublisherView()
        # For each slot, the buffer and the arrangement that the agent has been sent.
        self._known: dict[int, tuple[str, Arrangement]] = {}
        self._connection: RendezvousClient | None = None
        self._tether = Tether(rendezvous, transport, embed=self._lend, role="trainer")
        try:
            self._tether.start(self._greet, self._hear)
            self._tether.await_registration(lambda: self._view)
        except BaseException:
            self.close()
            raise

    def publish(self, version: int) -> None:
        """Offer the weights as they are now. Versions must grow. It never waits for other ranks.

        The weights may change again when this returns, or with `snapshot=False` when wait() does.
        """
        version = client.version_number(version)
        with self._publishing:
            self._tether.check_open()
            if version <= self._last:
                raise RefitError(
                    f"Version {version} cannot follow version {self._last}. To go back to an "
                    "earlier number, make a new Publisher on every rank, which starts a new run."
                )
            held = self._source.read()
            edges, arrangement = self._edges, self._arrangement
            if arrangement is None or not arrangement.fits(held, edges):
                arrangement = self._arrangement = Arrangement(held, edges, self._lend)
            slot = self._claim()
            self._make_room(slot, arrangement, held)
            slot.fill(held)
            with self._tether.lock:
                assert slot.buffer is not None
                slot.buffer.stamp = slot.stamp = slot.stamp + 1
                slot.version = self._last = version
                self._offer(slot)

    def wait(self, version: int, timeout: float | None = None, *, min_replicas: int = 1) -> Outcome:
        """Wait until every live replica, and at least `min_replicas`, serves this version or a
        later one. The default timeout is the RefitJob's, else 300 seconds."""
        self._tether.check_open()
        try:
            self._connection = self._connection or RendezvousClient(self._tether.address)
            limit, instance = seconds(timeout, self._view.timeout_seconds), self._identity.instance
            return client.wait(self._connection, version, limit, "serving", min_replicas, instance)
        finally:
            if self._lend:
                with self._tether.lock:
                    self._withdraw(self._slots[0])

    def close(self) -> None:
        """A sidecar goes on serving the last snapshots. An embedded agent ends with them."""
        self._tether.close()
        if self._connection:
            self._connection.close()
        with self._publishing:
            self._slots, self._known, self._arrangement = [Slot(0)], {}, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claim(self) -> Slot:
        """An empty slot, else the oldest that no reader needs."""

        def age(slot: Slot) -> tuple[bool, int]:
            target = self._view.HasField("target") and slot.version == self._view.target
            return target, -1 if slot.version is None else slot.version

        def spare() -> list[Slot]:
            unpinned = [s for s in self._slots if not (self._view.hold_target and age(s)[0])]
            return unpinned or self._slots

        def free() -> list[Slot]:
            leased = () if self._tether.offline or self._lend else self._view.leased
            return [slot for slot in spare() if slot.version not in leased]

        with self._tether.lock:
            self._tether.lock.wait_for(free, LEASE_SECONDS)
            # If all are still being read, the newest goes: its readers have lost the least, and
            # the slowest replica gets to finish.
            slot = min(free(), key=age) if free() else max(spare(), key=age)
            self._withdraw(slot)
            return slot

    def _withdraw(self, slot: Slot) -> None:
        if slot.buffer and slot.version is not None:
            slot.buffer.stamp, slot.version = 0, None
            self._tether.send(pb.ToAgent(withdraw=slot.number))

    def _make_room(self, slot: Slot, arrangement: Arrangement, held: Held) -> None:
        if slot.arrangement is arrangement:
            return
        buffer, needed = slot.buffer, arrangement.packing.nbytes
        if buffer is None or buffer.nbytes < needed:
            # With room for the padding of other cuts, so that the slot can stay where it is.
            slack = ALIGNMENT * 64 * len(held.pieces)
            buffer = Buffer.allocate(needed + slack, self._tether.folder)
        slot.arrange(arrangement, held, buffer)

    def _offer(self, slot: Slot) -> None:
        buffer, arrangement = slot.buffer, slot.arrangement
        assert buffer and arrangement and slot.placement and slot.version is not None
        offer = pb.Offer(slot=slot.number, version=slot.version, buffer=buffer.id, stamp=slot.stamp)
        offer.layout, offer.placement = arrangement.documents[0].id, slot.placement.id
        known_buffer, known_arrangement = self._known.get(slot.number, ("", None))
        if known_arrangement is not arrangement:
            offer.documents.extend(d.sealed for d in (*arrangement.documents, slot.placement))
        attachment: object = None if known_buffer == buffer.id else buffer
        if self._lend:
            attachment = Live(buffer, arrangement.regions)
        self._known[slot.number] = buffer.id, arrangement
        self._tether.send(pb.ToAgent(offer=offer), attachment)

    def _greet(self, attach: pb.Attach) -> None:
        attach.publisher.identity.CopyFrom(self._identity)
        if self._delta is not None:
            attach.publisher.delta = self._delta
        self._tether.send(pb.ToAgent(attach=attach))
        self._known = {}
        for slot in self._slots:
            if slot.version is not None:
                self._offer(slot)

    def _hear(self, message: pb.ToRank, attachment: object) -> None:
        if message.HasField("edges"):
            self._edges = codec.decode_edges(message.edges)
        elif message.HasField("publisher"):
            with self._tether.lock:
                self._view = message.publisher
                self._identity.run_id = self._identity.run_id or self._view.run_id
                self._tether.lock.notify_all()

"""The agent's side of a Publisher: it digests each snapshot and makes it readable."""

import logging
import threading
from dataclasses import dataclass, field

import numpy as np

from kuberefit.buffers.digests import digests
from kuberefit.buffers.memory import Buffer
from kuberefit.errors import RefitError
from kuberefit.geometry.catalog import Ints
from kuberefit.runtime import deltas
from kuberefit.runtime.hub import Hub, region_of
from kuberefit.runtime.pipes import AgentEnd
from kuberefit.transport.base import Region
from kuberefit.v1 import documents_pb2
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import PublisherState, Snapshot
from kuberefit.wire import codec
from kuberefit.wire.documents import Document
from kuberefit.wire.protocol import MAX_RETAIN, copy, require, to_failure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Live:
    """What an embedded Publisher attaches when some tiles lie in its own tensors."""

    buffer: Buffer
    regions: tuple[Region, ...]


@dataclass(eq=False)
class Slot:
    offer: pb.Offer
    buffer: Buffer
    live: tuple[Region, ...]
    layout: Document
    placement: Document
    withdrawn: bool = False
    # Set by the worker.
    digests: Ints | None = None
    snapshot: Snapshot | None = None
    documents: list[Document] = field(default_factory=list)

    def tiles(self) -> deltas.Tiles:
        layout, placement = self.layout.layout, self.placement.body.placement
        offsets = codec.decode_ints(placement.offsets, len(layout.tiles))
        sizes = layout.tiles.nbytes(layout.catalog)
        require(self.live or self.buffer.contains(offsets, sizes), "a tile lies outside its buffer")
        item_sizes = layout.catalog.item_sizes[layout.tiles.tensor]
        return deltas.Tiles(self.buffer.address + offsets, sizes, item_sizes)


class Holder:
    """It outlives its rank, so that a finished or crashed trainer's last version can be pulled."""

    def __init__(self, hub: Hub, pipe: AgentEnd, attach: pb.Attach) -> None:
        self._hub, self._pipe, self._transport = hub, pipe, attach.transport
        self._delta = attach.publisher.delta if attach.publisher.HasField("delta") else None
        self.identity = copy(attach.publisher.identity)
        self._slots: dict[int, Slot] = {}
        self._patch_buffers: dict[int, Buffer] = {}
        self._registered: set[Region] = set()
        self._serving = self._edges = ""
        self._told: pb.PublisherView | None = None
        self._closed = False
        self._worker = threading.Thread(target=self._work, name="kuberefit-holder", daemon=True)
        self._worker.start()

    # With the hub's lock held

    def hear(self, message: pb.ToAgent, attachment: object) -> None:
        if message.HasField("offer"):
            self._accept(message.offer, attachment)
        else:
            require(message.HasField("withdraw"), "a trainer rank cannot send that")
            if slot := self._slots.get(message.withdraw):
                slot.withdrawn = True

    def detach(self) -> None:
        self.identity.detached = True

    def close(self) -> None:
        self._closed = True

    def state(self) -> PublisherState:
        state = copy(self.identity)
        state.snapshots.extend(
            slot.snapshot for slot in self._slots.values() if slot.snapshot and not slot.withdrawn
        )
        return state

    def react(self) -> None:
        view, identity = self._hub.view, self.identity
        identity.run_id = identity.run_id or view.runs.get(identity.instance, "")
        retention = view.retention
        ours = identity.run_id and retention.target.run_id == identity.run_id
        told = pb.PublisherView(
            run_id=identity.run_id,
            leased=[c.version for c in retention.leased if c.run_id == identity.run_id],
            target=retention.target.version if ours else None,
            hold_target=retention.hold_target,
            offline=self._hub.uplink.offline,
            registered=identity.instance in view.runs,
            timeout_seconds=view.policy.timeout_seconds,
        )
        if told.HasField("offline"):
            del told.leased[:]  # Nobody could tell us when they end.
        if told != self._told and not identity.detached:
            self._told = told
            self._pipe.send(pb.ToRank(publisher=told))

    def join(self) -> None:
        """Without the lock, after close()."""
        self._worker.join(10)

    def _accept(self, offer: pb.Offer, attachment: object) -> None:
        require(offer.slot < MAX_RETAIN, "a slot's number is too high")
        live = attachment.regions if isinstance(attachment, Live) else ()
        buffer = attachment.buffer if isinstance(attachment, Live) else attachment
        old = self._slots.get(offer.slot)
        if buffer is None and old and old.offer.buffer == offer.buffer:
            buffer = old.buffer
        require(isinstance(buffer, Buffer), "an offer has no buffer")
        assert isinstance(buffer, Buffer)
        library = self._hub.library
        brought = library.admit(offer.documents)
        slot = Slot(offer, buffer, live, library[offer.layout], library[offer.placement])
        slot.layout.closure()
        self._slots[offer.slot] = slot
        del brought

    def _fresh(self) -> Slot | None:
        fresh = [s for s in self._slots.values() if s.digests is None and not s.withdrawn]
        return min(fresh, key=lambda slot: slot.offer.version, default=None)

    def _has_work(self) -> bool:
        hub = self._hub
        news = (hub.transport(self._transport), hub.view.edges) != (self._serving, self._edges)
        return self._closed or self._fresh() is not None or (news and hub.uplink.view is not None)

    # The worker

    def _work(self) -> None:
        while self._step():
            pass
        self._slots.clear()
        self._patch_buffers.clear()
        self._register()

    def _step(self) -> bool:
        hub = self._hub
        with hub.lock:
            hub.lock.wait_for(self._has_work)
            slot, edges = self._fresh(), hub.view.edges
            self._serving = hub.transport(self._transport)
        if self._closed:
            return False
        try:
            if edges != self._edges:
                self._pass_on(edges)
            if slot:
                self._publish(slot)
            else:
                hub.serve(self._transport)
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, RefitError))
            with hub.lock:
                self.identity.failure.CopyFrom(to_failure(error))
                hub.metrics.failures.labels(self.identity.failure.reason).inc()
                if slot:
                    slot.withdrawn = True
                hub.changed()
        return True

    def _pass_on(self, edges: str) -> None:
        self._edges = edges
        try:
            for document in self._hub.fetch([edges]).values():
                self._pipe.send(pb.ToRank(edges=document.body.edges))
        except RefitError as error:
            # Tiles that ignore the readers' edges cost bytes, nothing else.
            log.info("The readers' edges are not to be had: %s", error)

    def _publish(self, slot: Slot) -> None:
        hub, tiles = self._hub, slot.tiles()
        with hub.metrics.stage_seconds.labels("digest").time():
            slot.digests = digests(tiles.addresses, tiles.sizes)
        body = documents_pb2.Digests(values=codec.encode_ints(slot.digests))
        slot.documents.append(hub.library.seal(documents_pb2.Document(digests=body)))
        snapshot = Snapshot(
            version=slot.offer.version,
            layout=slot.layout.id,
            digests=slot.documents[0].id,
            placement=slot.placement.id,
            base=slot.buffer.address,
            no_delta=self._delta is False,
        )
        self._add_patches(slot, tiles, snapshot)
        self._register()
        hub.serve(self._transport)
        with hub.lock:
            # The rank does not wait for us. If it has begun to overwrite the slot, the digests
            # would vouch for a mixture.
            if slot.buffer.stamp == slot.offer.stamp:
                slot.snapshot = snapshot
                self.identity.ClearField("failure")
                hub.changed()

    def _add_patches(self, slot: Slot, tiles: deltas.Tiles, snapshot: Snapshot) -> None:
        hub = self._hub
        with hub.lock:
            earlier = [
                other
                for other in self._slots.values()
                if other.snapshot and other.layout is slot.layout and not other.withdrawn
            ]
            pays = deltas.pays(hub.view.retention.slowest_rate)
        base = max(earlier, key=lambda other: other.offer.version, default=None)
        if base is None or not (pays if self._delta is None else self._delta):
            return
        assert base.digests is not None and slot.digests is not None
        room = deltas.room_for(tiles)
        buffer = self._patch_buffers.get(slot.offer.slot)
        if buffer is None or buffer.nbytes < room:
            buffer = self._patch_buffers[slot.offer.slot] = Buffer(room)
        with hub.metrics.stage_seconds.labels("patch").time():
            changed = np.flatnonzero(base.digests != slot.digests)
            offsets, sizes = deltas.write(base.tiles(), tiles, changed, buffer)
        if sizes.any():
            columns = (codec.encode_ints(column) for column in (base.digests, offsets, sizes))
            body = documents_pb2.Patches(
                **dict(zip(("bases", "offsets", "sizes"), columns, strict=True))
            )
            slot.documents.append(hub.library.seal(documents_pb2.Document(patches=body)))
            snapshot.patches, snapshot.patch_base = slot.documents[-1].id, buffer.address

    def _register(self) -> None:
        with self._hub.lock:
            slots = list(self._slots.values())
        wanted = {region_of(b) for b in (*(s.buffer for s in slots), *self._patch_buffers.values())}
        wanted.update(region for slot in slots for region in slot.live)
        for region in self._registered - wanted:
            self._registered.remove(region)
            self._hub.switch.deregister(region)
        for region in wanted - self._registered:
            self._hub.switch.register(region)
            self._registered.add(region)

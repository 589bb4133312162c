"""The conversation of `kuberefit push` with its agent. It has one snapshot, which never changes."""

import secrets
from collections.abc import Mapping

from kuberefit.memory.arena import Arena
from kuberefit.planning.edges import Edges
from kuberefit.rank.attachment import Attachment
from kuberefit.transfer.snapshots import ServedSnapshots
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import PublisherState
from kuberefit.wire import codec
from kuberefit.wire.pipe import Arenas
from kuberefit.wire.protocol import own_store

# How long it waits for the readers' edges. Without them, readers only pull some spare bytes.
EDGES_SECONDS = 5.0


class PushRank:
    """The connection's thread tells it what the agent says, under the connection's lock."""

    def __init__(self, attachment: Attachment, weight_set: str, adapter: bool) -> None:
        self._attachment, self._connection = attachment, attachment.connection
        self.instance = secrets.token_hex(8)
        self._identity = PublisherState(instance=self.instance, world_size=1)
        self._identity.weight_set, self._identity.adapter = weight_set, adapter
        self.view = pb.TrainerRankView()
        self._edges: Edges | None = None
        self._offer: pb.SnapshotOffer | None = None
        attachment.open(self._greet, self._hear)
        attachment.await_registration(
            lambda: self.view.HasField("publisher"), lambda: self.view.offline
        )

    def edges(self) -> Edges:
        with self._connection.lock:
            if self.view.publisher.edges:
                self._connection.lock.wait_for(lambda: self._edges, EDGES_SECONDS)
            return self._edges or Edges()

    def publish(self, offer: pb.SnapshotOffer, arenas: Mapping[str, Arena]) -> None:
        """This process serves the tiles. Its agent is told only that they exist."""
        mover = self._attachment.mover()
        self._served = ServedSnapshots(mover, own_store(self.instance), rank=0)
        self._served.serve(offer, arenas, self.view.transport or "auto")
        with self._connection.lock:
            self._offer = pb.SnapshotOffer(
                snapshot=offer.snapshot, documents=offer.documents, mover=mover.contact
            )
            self._connection.send(pb.ToAgent(offer=self._offer))

    def _greet(self, attach: pb.Attach) -> None:
        attach.publisher.CopyFrom(self._identity)
        self._connection.send(pb.ToAgent(attach=attach))
        if self._offer:
            self._connection.send(pb.ToAgent(offer=self._offer))

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        with self._connection.lock:
            if message.HasField("edges"):
                self._edges = Edges.union(map(codec.decode_edges, message.edges.edges))
            elif message.HasField("trainer"):
                self.view = message.trainer
                self._identity.run_id = self._identity.run_id or self.view.publisher.run_id
            self._connection.lock.notify_all()

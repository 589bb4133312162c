"""Serves a process's tiles and documents to its peers, and reaches theirs."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from kuberefit.errors import TransferFailed
from kuberefit.net.connection import Connection
from kuberefit.net.documents import DocumentCache
from kuberefit.net.offers import TileServer
from kuberefit.net.protocol import copy
from kuberefit.net.queries import Answer, PeerClient, answer_queries
from kuberefit.net.transports.base import Link
from kuberefit.net.transports.host import Domains, address_of
from kuberefit.net.transports.selector import TransportSelector
from kuberefit.tiles.arena import Arena, Region
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.tileset import TileSet
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.peer_pb2 import PeerRequest, PeerResponse, TileOffer, TileQuery
from kuberefit.v1.rendezvous_pb2 import Holding
from kuberefit.v1.transport_pb2 import Contact, Endpoint, Frame


class Mover:
    """Serves this process's TileSets to peers, and reaches theirs. Any thread may call it.

    `folder` is where to make arenas that other processes map. With none, they are private.
    """

    def __init__(self, agent: str, *, interface: str, host: str, folder: Path | None) -> None:
        host = address_of(interface) if interface else host
        self._folder = folder
        self.cache = DocumentCache()
        self._selector = TransportSelector(agent, host=host)
        self._client = PeerClient(self._selector.domains.encode())
        self._endpoints: dict[str, Endpoint] = {}
        self.tiles = TileServer()
        self._registering = threading.Lock()
        self._arenas: dict[str, set[Arena]] = {}
        self._selector.listener.handlers["queries"] = self._serve_reader

    @property
    def contact(self) -> Contact:
        return self._selector.listener.contact

    @property
    def listening(self) -> bool:
        return self._selector.listener.listening

    @property
    def encrypt(self) -> bool:
        """Whether its next reads over TCP are sealed. Its owner sets this from the job's policy."""
        return self._selector.encrypt

    @encrypt.setter
    def encrypt(self, sealed: bool) -> None:
        self._selector.encrypt = sealed

    def close(self) -> None:
        self._client.close()
        self._selector.close()
        self.tiles, self._arenas = TileServer(), {}

    # Its own memory

    def allocate(self, nbytes: int) -> HostArena:
        self._selector.sweep()  # Or the pod might hold an abandoned arena's pages beside these.
        return HostArena.allocate(nbytes, self._folder)

    def allocate_for_patches(self, nbytes: int) -> HostArena:
        return HostArena.for_patches(nbytes, shared=self._folder is not None)

    def serve(self, transport: str) -> None:
        """Let peers read by that choice of transport."""
        self._selector.serve(transport)

    def expose(self, name: str, sets: Sequence[TileSet]) -> None:
        """Serve these TileSets under that name. Call it again when their arenas change."""
        arenas = {arena for tiles in sets for arena in tiles.arenas}
        with self._registering:
            registered = self._arenas.setdefault(name, set())
            # A borrowed arena shares most regions with the one before it, so new ones come first.
            for arena in arenas - registered:
                self.register(arena.regions)
                registered.add(arena)
            self.tiles.put(name, sets)
            for arena in registered - arenas:
                registered.remove(arena)
                self.deregister(arena.regions)
            if not sets:
                del self._arenas[name]

    def register(self, regions: Iterable[Region]) -> None:
        for region in regions:
            self._selector.register(region)

    def deregister(self, regions: Iterable[Region]) -> None:
        for region in regions:
            self._selector.deregister(region)

    # Its peers' memory

    def documents(
        self, questions: Sequence[tuple[Holding, list[str]]], wait: float = 0
    ) -> list[Sequence[Sealed] | TransferFailed]:
        """Ask each holder for those of some documents that it has. With a wait, all or none."""
        calls = [
            (holding.contact, PeerRequest(documents=names, wait_seconds=wait))
            for holding, names in questions
        ]
        answers = self._client.call(calls)
        return [each if isinstance(each, TransferFailed) else each.documents for each in answers]

    def query(
        self, questions: Sequence[tuple[Holding, TileQuery]], wait: float = 0
    ) -> list[TileOffer | TransferFailed]:
        """Ask each holder for its offer of some tiles."""
        calls = []
        for holding, query in questions:
            known = self._endpoints.get(holding.contact.agent)
            query.generation = known.generation if known else 0
            calls.append((holding.contact, PeerRequest(query=query, wait_seconds=wait)))
        answers = zip(calls, self._client.call(calls), strict=True)
        return [self._offer_in(answer, contact.agent) for (contact, _), answer in answers]

    def link(self, holding: Holding, transport: str) -> Link:
        """Give the link to the tiles that this holder has offered."""
        if (endpoint := self._endpoints.get(holding.contact.agent)) is None:
            raise TransferFailed("The link to it is closed.")
        return self._selector.link(endpoint, transport)

    def disconnect(self, agent: str) -> None:
        self._endpoints.pop(agent, None)
        self._selector.forget(agent)

    def drop_departed_peers(self) -> None:
        for agent in self._client.departed():
            self.disconnect(agent)

    def _offer_in(self, answer: Answer, agent: str) -> TileOffer | TransferFailed:
        if isinstance(answer, TransferFailed):
            return answer
        if answer.offer.HasField("endpoint"):
            if answer.offer.endpoint.agent != agent:
                return TransferFailed("Its endpoint is another's.")
            # A copy, or the whole answer would stay in memory with it.
            self._endpoints[agent] = copy(answer.offer.endpoint)
        return answer.offer

    def _serve_reader(self, connection: Connection, hello: Frame.Hello) -> None:
        reader = Domains.decode(hello.queries.memory_domain)
        answer_queries(connection, lambda request: self._answer(request, reader))

    def _answer(self, request: PeerRequest, reader: Domains) -> PeerResponse:
        names, wait = request.documents, request.wait_seconds

        def documents() -> list[Sealed]:
            found = list(filter(None, map(self.cache.get, names)))
            return [each.sealed for each in found] if not wait or len(found) == len(names) else []

        if not request.HasField("query"):
            return PeerResponse(documents=self.tiles.wait_for(names, documents, wait))
        response, query = PeerResponse(), request.query
        if offer := self.tiles.wait_for([query.tile_set], lambda: self.tiles.offer(query), wait):
            response.offer.CopyFrom(offer)
            self._selector.expect_reader(reader)
            endpoint = self._selector.endpoint()
            if endpoint.generation != query.generation:
                response.offer.endpoint.CopyFrom(endpoint)
        return response

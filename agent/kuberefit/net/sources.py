"""Chooses whom to ask for each document and tile: the parent, its trainer, a replica or the store.

It does not matter who answers. A commit names its documents by hash, and the documents give every
tile's digest, so a holder can be slow or absent but cannot have other bytes taken.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from kuberefit.errors import (
    CorruptTransfer,
    InvalidMessage,
    TransferFailed,
    Unreachable,
    VersionGone,
)
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document
from kuberefit.net.mover import Mover
from kuberefit.net.offers import Backlog, Lacking, Offer
from kuberefit.net.protocol import require
from kuberefit.net.timing import Silent
from kuberefit.net.transports.base import Link
from kuberefit.tiles.layout import Assembly, assemble, trainer_ranks
from kuberefit.tiles.patch_log import UNKNOWN
from kuberefit.tiles.tileset import Target
from kuberefit.tiles.tiling import Slots, Tiling
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.v1.peer_pb2 import TileOffer
from kuberefit.v1.rendezvous_pb2 import Holding, Route

log = logging.getLogger(__name__)

T = TypeVar("T")

# A reader behind a replica that is slower than usual tries the other holders after this long, then
# after twice as long, and so on. It leaves a parent that is this many times slower than they.
PROBE_SECONDS = 2.0
PROBE_ADVANTAGE = 4


# Documents by id, with None for those that have yet to be found.
Found = dict[str, Document | None]


class Following(Enum):
    PARENT = auto()
    # For one round, it reads a few tiles from the other holders to see how fast they are.
    PROBE = auto()
    NOBODY = auto()


class ParentSpeedCheck:
    """Notices when the replica that a reader follows is holding it up.

    `best_rate` is that of the reader's fastest large pull so far, in bytes a second, or 0.
    """

    def __init__(self, best_rate: float) -> None:
        self._best_rate, self._interval = best_rate, PROBE_SECONDS
        self._state = Following.PARENT
        # When this stretch began, with the bytes of tiles then lacking, and the bytes pulled.
        self._start: tuple[float, int, int] | None = None
        self._parent_rate = 0.0

    def stalled(self) -> None:
        """Note that the parent did not get its documents in time, so others are tried first."""
        self._interval = 0

    def step(self, now: float, lacking: int, pulled: int) -> Following:
        """Say whom to read from. Call it before each round."""
        began, lacked, had_pulled = self._start = self._start or (now, lacking, pulled)
        elapsed = max(now - began, 1e-6)
        rate = (lacked - lacking) / elapsed
        if self._state is Following.PROBE:
            faster = rate > PROBE_ADVANTAGE * self._parent_rate
            self._state = Following.NOBODY if faster else Following.PARENT
            self._start = now, lacking, pulled
        elif self._state is Following.PARENT and elapsed >= self._interval:
            as_usual = 0 < self._best_rate < PROBE_ADVANTAGE * (pulled - had_pulled) / elapsed
            self._state = Following.PARENT if as_usual else Following.PROBE
            self._parent_rate, self._interval = rate, 2 * (self._interval or PROBE_SECONDS)
            self._start = now, lacking, pulled
        return self._state


# A holder whose bytes fail their digest this often is not asked again in the same attempt.
STRIKES = 2
# A parent may wait this long for the first of the tiles that it is asked for.
PARENT_SECONDS = 0.25
PROBE_BYTES = 4 << 20


@dataclass
class PullStats:
    """Counts what an attempt has moved, and what went wrong in it."""

    # By the kind of holder, "trainer", "replica" or "store", and the transport.
    pulled: Counter[tuple[str, str]] = field(default_factory=Counter)
    # By the key of the widest domain that they entered.
    crossed: Counter[str] = field(default_factory=Counter)
    corrupt: int = 0
    # The holders that were given up, by agent.
    failed: dict[str, TransferFailed] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.pulled.total()

    def count(self, holding: Holding, transport: str, nbytes: int) -> None:
        kind = "trainer" if holding.HasField("trainer_rank") else "replica"
        self.pulled["store" if holding.stored else kind, transport] += nbytes
        if holding.crosses:
            self.crossed[holding.crosses] += nbytes

    def figures(self) -> Refit:
        return Refit(
            wire_bytes=self.nbytes,
            trainer_bytes=sum(n for (kind, _), n in self.pulled.items() if kind == "trainer"),
            transport="+".join(sorted({transport for _, transport in self.pulled})),
        )


@dataclass(frozen=True)
class Attempt:
    """One try at bringing some tiles of a commit."""

    commit: Commit
    transport: str = "auto"
    # Raises when the attempt is to stop.
    check: Callable[[], None] = lambda: None
    # Its place in the relay tree, which can change meanwhile.
    route: Callable[[], Route] = Route
    # Agents that failed in the last attempt. They are asked last, so they cannot stall each one.
    suspects: frozenset[str] = frozenset()
    best_rate: float = 0.0
    stats: PullStats = field(default_factory=PullStats)
    # Where a trainer rank has a tile both on its GPU and in its agent, it is read from the GPU.
    ranks_first: bool = False


class Lookup(Protocol):
    """The calls that the data path makes of the rendezvous."""

    def find_holders(self, commit: Commit) -> list[Holding]: ...

    def fetch(self, names: Iterable[str]) -> list[Sealed]: ...


class Holders:
    """Remembers a run's trainers and where their tiles are listed, for the next warm refit."""

    def __init__(self, mover: Mover, lookup: Lookup) -> None:
        self.mover, self.lookup = mover, lookup
        self._trainers: tuple[str, list[Holding]] = "", []
        self._slots: tuple[Ints, Slots] | None = None

    def slots_of(self, numbers: Ints) -> Slots:
        if self._slots is None or self._slots[0] is not numbers:
            self._slots = numbers, Slots.of(numbers)
        return self._slots[1]

    def each_list(self, commit: Commit) -> Iterator[list[Holding]]:
        """Yield the trainers as last seen and then, for a caller that goes on, all holders now."""
        run_id, trainers = self._trainers
        if run_id == commit.run_id:
            yield trainers
        holdings = self.lookup.find_holders(commit)
        self._trainers = commit.run_id, [h for h in holdings if h.HasField("trainer_rank")]
        yield holdings


class Manifest(NamedTuple):
    """All tiles of the versions that are cut alike. It keeps their documents for peers."""

    document: Document
    layouts: list[Document]
    assembly: Assembly

    @classmethod
    def of(cls, document: Document, layouts: list[Document]) -> Manifest:
        """Raise IncompleteRefit unless the layouts' shards cover every tensor."""
        return cls(document, layouts, assemble([each.layout for each in layouts]))


class Sources:
    """Asks the holders during one attempt. Only the thread that runs the attempt calls it."""

    def __init__(self, holders: Holders, attempt: Attempt) -> None:
        self._mover, self._holders, self.attempt = holders.mover, holders, attempt
        self._failed, self._began = attempt.stats.failed, time.monotonic()
        self._strikes: Counter[str] = Counter()
        self._speed_check = ParentSpeedCheck(attempt.best_rate)
        self._looked_for_patches = False

    # Documents

    def manifest(self) -> Manifest:
        document = self._named_by_commit(self.attempt.commit.manifest)
        layouts = self._of_ranks(dict(enumerate(document.body.manifest.layouts)), "layout")
        named = {rank: each.body.layout.catalog for rank, each in layouts.items()}
        catalogs = self._of_ranks(named, "catalog")
        manifest = Manifest.of(document, list(layouts.values()))
        del catalogs  # The cache holds documents weakly. From here on the layouts hold these.
        return manifest

    def target(self, numbers: Ints) -> tuple[Target, list[Document]]:
        """Return what the commit says of these tiles, and the documents that say so.

        Peers can get the documents here for as long as the caller keeps them.
        """
        commit, (lengths, slots) = self.attempt.commit, self._holders.slots_of(numbers)
        listing = self._named_by_commit(commit.digests)
        names, makers = listing.listed_digests, np.flatnonzero(lengths).tolist()
        require(len(lengths) <= len(names), "a commit lacks a rank's digests")
        by_rank = self._of_ranks({rank: names[rank] for rank in makers}, "digests")
        parts = (by_rank[rank].digests[: lengths[rank]] for rank in makers)
        table = np.concatenate([numbers[:0], *parts])
        require(len(table) == lengths.sum(), "a rank's digests do not fit its layout")
        # Ranks that hold copies of the same shards have the same document.
        documents = list(dict.fromkeys(by_rank.values()))
        no_delta = any(each.body.digests.no_delta for each in documents)
        return Target(table[slots], commit.run_id, commit.version, no_delta), [listing, *documents]

    def _named_by_commit(self, name: str) -> Document:
        """Get a document from the route or the parent, else the rendezvous, else anyone."""
        cache = self._mover.cache
        routed = {each.id: each for each in cache.admit(self.attempt.route().documents)}
        found = {name: routed.get(name) or cache.get(name)}
        self._ask_parent_for(found)
        if found[name] is None:
            found |= {each.id: each for each in cache.admit(self._holders.lookup.fetch([name]))}
        self._ask_around_for(found, {})
        if (document := found[name]) is None:
            raise VersionGone(f"Nobody holds version {self.attempt.commit.version} any more.")
        self._mover.tiles.announce([name])
        return document

    def _of_ranks(self, names: dict[int, str], kind: str) -> dict[int, Document]:
        """Get a document of each of these trainer ranks."""
        found = {name: self._mover.cache.get(name) for name in names.values()}
        self._ask_parent_for(found)
        self._ask_around_for(found, names)
        documents = {rank: each for rank, name in names.items() if (each := found[name])}
        if absent := names.keys() - documents.keys():
            raise self._nobody_holds(f"the {kind}", min(absent))
        self._mover.tiles.announce(found)
        return documents

    def _ask_parent_for(self, found: Found) -> None:
        """Wait a while for the parent to get them, or a whole fleet would ask the trainers."""
        while None in found.values() and (parent := self._parent(self.attempt.route())):
            self.attempt.check()
            if time.monotonic() > self._began + PROBE_SECONDS:
                self._speed_check.stalled()
                return
            self._ask_for([(parent, _absent(found))], found, PARENT_SECONDS)

    def _ask_around_for(self, found: Found, made_by: dict[int, str]) -> None:
        lists = self._lists()
        while None in found.values() and (holdings := next(lists, None)) is not None:
            # A rank's documents are with its agent, which is asked once for all of its ranks.
            agents = [each for each in holdings if not each.in_rank]
            trainers = (each for each in agents if each.HasField("trainer_rank"))
            makers = {made_by.get(each.trainer_rank): each for each in trainers}
            questions: dict[str, tuple[Holding, list[str]]] = {}
            for name in _absent(found):
                if maker := makers.get(name):
                    questions.setdefault(maker.contact.agent, (maker, []))[1].append(name)
            self._ask_for(questions.values(), found)
            for replica in (each for each in agents if not each.HasField("trainer_rank")):
                self._ask_for([(replica, _absent(found))], found)

    def _ask_for(
        self, questions: Iterable[tuple[Holding, list[str]]], found: Found, wait: float = 0
    ) -> None:
        asked = [(holding, names) for holding, names in questions if names and self._sound(holding)]
        for (holding, _), answer in zip(asked, self._mover.documents(asked, wait), strict=True):
            with self._giving_up_on_failure(holding):
                found.update((each.id, each) for each in self._mover.cache.admit(_given(answer)))

    # Tiles

    def offers(self, backlog: Backlog, tiling: Tiling) -> list[Offer]:
        """Return what to read next, which is nothing while the parent has nothing new."""
        route = self.attempt.route()
        following = Following.NOBODY
        if self._parent(route):
            following = self._speed_check.step(
                time.monotonic(), backlog.nbytes, self.attempt.stats.nbytes
            )
        if following is Following.NOBODY:
            offers, rest = self._ask_around(backlog.whole())
            if len(rest.rows):
                name = tiling.name_of(int(rest.tiles[0]))
                raise self._nobody_holds(name, int(trainer_ranks(rest.tiles)[0]))
            return offers
        if following is Following.PROBE:
            count = np.cumsum(backlog.head.sizes).searchsorted(PROBE_BYTES) + 1
            return self._ask_around(backlog.head.take(slice(count)))[0]
        if not (route.same_base or self._looked_for_patches):
            # This parent may be pulling whole what we could take as a patch.
            self._looked_for_patches, lacking = True, backlog.whole()
            if (lacking.versions != UNKNOWN).any():
                return [each.only(each.patch_counts >= 0) for each in self._ask_around(lacking)[0]]
        return [self._ask(route.parent, backlog.head, PARENT_SECONDS)]

    def link(self, holding: Holding) -> Link | None:
        try:
            return self._mover.link(holding, self.attempt.transport)
        except TransferFailed as error:
            self.give_up(holding, error)
            return None

    def give_up(self, holding: Holding, error: Exception) -> None:
        agent = holding.contact.agent
        kind = Silent if isinstance(error, Silent) else TransferFailed
        self._failed[agent] = kind(f"Cannot read from {holding.label}: {error}")
        log.warning("%s", self._failed[agent])
        self._mover.disconnect(agent)

    def blame(self, holding: Holding, wrong: Lacking, tiling: Tiling) -> None:
        """Count it against a holder that these tiles of its did not match their digests."""
        if not len(self._ask(holding, wrong).rows):
            return  # It has begun the next version since its offer, as it may.
        error = CorruptTransfer(
            f"{tiling.name_of(int(wrong.tiles[0]))} of version {self.attempt.commit.version} "
            f"from {holding.label} does not match its digest. Either the holder has overwritten "
            "it, or its memory or link is faulty."
        )
        log.warning("%s", error)
        self.attempt.stats.corrupt += 1
        self._strikes[holding.contact.agent] += 1
        if self._strikes[holding.contact.agent] >= STRIKES:
            self._failed[holding.contact.agent] = error

    def _parent(self, route: Route) -> Holding | None:
        shunned = self.attempt.suspects | self._failed.keys()
        usable = route.HasField("parent") and route.parent.contact.agent not in shunned
        return route.parent if usable else None

    def _lists(self) -> Iterator[list[Holding]]:
        """Yield holders for as long as the caller goes on: the trusted first, the suspects last."""
        suspects, holdings = self.attempt.suspects, []
        try:
            for holdings in self._holders.each_list(self.attempt.commit):
                yield [each for each in holdings if each.contact.agent not in suspects]
        except Unreachable:
            if not holdings:
                raise
        yield [each for each in holdings if each.contact.agent in suspects]

    def _ask_around(self, lacking: Lacking) -> tuple[list[Offer], Lacking]:
        """Return the offers of the trainers and then of replicas, and what none of them has."""
        offers: list[Offer] = []
        for holdings in self._lists():
            lacking = self._ask_each(holdings, lacking, offers)
            if not len(lacking.rows):
                break
        return offers, lacking

    def _ask_each(self, holdings: list[Holding], lacking: Lacking, offers: list[Offer]) -> Lacking:
        """Add these holders' offers to `offers`, and return what is still lacking."""
        trainers = [holding for holding in holdings if holding.HasField("trainer_rank")]
        for in_rank in (self.attempt.ranks_first, not self.attempt.ranks_first):
            tier = [each for each in trainers if each.in_rank == in_rank]
            if tier and len(lacking.rows):
                lacking = self._ask_trainers(tier, lacking, offers)
        for holding in (each for each in holdings if not each.HasField("trainer_rank")):
            if len(lacking.rows):
                # Where ranks stage on their GPUs, their agent has the patches and nothing else.
                offer = self._ask(holding, lacking)
                offers.append(offer.only((offer.addresses != 0) | (offer.patch_counts > 0)))
                lacking = _without(lacking, offers[-1:])
        return lacking

    def _ask_trainers(
        self, trainers: list[Holding], lacking: Lacking, offers: list[Offer]
    ) -> Lacking:
        """Do as _ask_each, side by side. No two of the holdings are the same rank's."""
        ranks = trainer_ranks(lacking.tiles)
        # NumPy sorts 16-bit numbers in linear time, and a run has at most 65,536 ranks.
        by_rank = np.argsort(ranks.astype(np.uint16), kind="stable")
        ranks = ranks[by_rank]

        def made_by(rank: int) -> Ints:
            return by_rank[ranks.searchsorted(rank) : ranks.searchsorted(rank, "right")]

        questions = [
            (holding, lacking.take(own))
            for holding in trainers
            if len(own := made_by(holding.trainer_rank))
        ]
        new = self._ask_side_by_side(questions)
        offers += new
        return _without(lacking, new)

    def _ask(self, holding: Holding, lacking: Lacking, wait: float = 0) -> Offer:
        offers = self._ask_side_by_side([(holding, lacking)], wait)
        return offers[0] if offers else Offer.decode(holding, lacking, TileOffer())

    def _ask_side_by_side(
        self, questions: list[tuple[Holding, Lacking]], wait: float = 0
    ) -> list[Offer]:
        """Return the offers of those holders that answer. The others are given up."""
        asked = [(holding, lacking) for holding, lacking in questions if self._sound(holding)]
        version, offers = self.attempt.commit.version, []
        queries = [(each, lacking.query(each.tile_set, version)) for each, lacking in asked]
        for (holding, lacking), answer in zip(asked, self._mover.query(queries, wait), strict=True):
            with self._giving_up_on_failure(holding):
                offers.append(Offer.decode(holding, lacking, _given(answer)))
        return offers

    def _sound(self, holding: Holding) -> bool:
        return holding.contact.agent not in self._failed

    @contextmanager
    def _giving_up_on_failure(self, holding: Holding) -> Iterator[None]:
        try:
            yield
        except (TransferFailed, InvalidMessage) as error:
            if self._sound(holding):  # An agent with several ranks fails once for each.
                self.give_up(holding, error)

    def _nobody_holds(self, what: str, rank: int) -> TransferFailed:
        corrupt = [error for error in self._failed.values() if isinstance(error, CorruptTransfer)]
        for error in (*corrupt, *self._failed.values()):
            return error
        return TransferFailed(
            f"Nobody holds {what} of version {self.attempt.commit.version}: "
            f"trainer rank {rank} has overwritten it or is gone."
        )


def _given(answer: T | TransferFailed) -> T:
    if isinstance(answer, TransferFailed):
        raise answer
    return answer


def _absent(found: Found) -> list[str]:
    return [name for name, document in found.items() if document is None]


def _without(lacking: Lacking, offers: list[Offer]) -> Lacking:
    if sum(len(offer.rows) for offer in offers) == len(lacking.rows):
        return lacking.take(slice(0))
    offered = np.concatenate([lacking.rows[:0], *(offer.rows for offer in offers)])
    return lacking.take(~np.isin(lacking.rows, offered))

"""Where each tile comes from: the replica ahead of us, its trainer, any replica, or the store."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

import numpy as np

from kuberefit.errors import CorruptTransfer, InvalidMessage, TransferFailed, Unreachable
from kuberefit.kernels.tiles import Ints
from kuberefit.net.holders import Holders
from kuberefit.net.mover import Mover, at_once
from kuberefit.net.offers import Backlog, Lacking, Offer
from kuberefit.net.tileset import UNKNOWN, trainer_ranks
from kuberefit.net.timing import Silent
from kuberefit.net.transports.base import Link
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.v1.peer_pb2 import TileOffer
from kuberefit.v1.rendezvous_pb2 import Holding, Route

log = logging.getLogger(__name__)

# A reader behind a replica that is slower than usual tries the other holders after this long, then
# after twice as long, and so on. It leaves a parent that is this many times slower than they.
PROBE_SECONDS = 2.0
PROBE_ADVANTAGE = 4


class Following(Enum):
    PARENT = auto()
    # For one round, it reads a few tiles from the other holders to see how fast they are.
    PROBE = auto()
    NOBODY = auto()


class ParentSpeedCheck:
    """`best_rate` is that of the reader's fastest large pull so far, in bytes a second, or 0."""

    def __init__(self, best_rate: float) -> None:
        self._best_rate, self._patience = best_rate, PROBE_SECONDS
        self._state = Following.PARENT
        # When this stretch began, with the bytes of tiles then lacking, and the bytes pulled.
        self._start: tuple[float, int, int] | None = None
        self._parent_rate = 0.0

    def step(self, now: float, lacking: int, pulled: int) -> Following:
        """Call it before each round."""
        began, lacked, had_pulled = self._start = self._start or (now, lacking, pulled)
        elapsed = max(now - began, 1e-6)
        rate = (lacked - lacking) / elapsed
        if self._state is Following.PROBE:
            faster = rate > PROBE_ADVANTAGE * self._parent_rate
            self._state = Following.NOBODY if faster else Following.PARENT
            self._start = now, lacking, pulled
        elif self._state is Following.PARENT and elapsed >= self._patience:
            as_usual = 0 < self._best_rate < PROBE_ADVANTAGE * (pulled - had_pulled) / elapsed
            self._state = Following.PARENT if as_usual else Following.PROBE
            self._parent_rate, self._patience = rate, 2 * self._patience
            self._start = now, lacking, pulled
        return self._state


# A holder whose bytes fail their digest this often is not asked again in the same attempt.
STRIKES = 2
# A parent may wait this long for the first of the tiles that it is asked for.
PARENT_SECONDS = 0.25
PROBE_BYTES = 4 << 20


@dataclass
class PullStats:
    """What an attempt has moved, and what went wrong in it."""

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
    transport: str
    # Raises when the attempt is to stop.
    check: Callable[[], None]
    # Its place in the relay tree, which can change meanwhile.
    route: Callable[[], Route] = Route
    # Agents that failed in the last attempt. They are asked last, so they cannot stall each one.
    suspects: frozenset[str] = frozenset()
    best_rate: float = 0.0
    tally: PullStats = field(default_factory=PullStats)
    # Where a trainer rank has a tile both on its GPU and in its agent, it is read from the GPU.
    ranks_first: bool = False


class TileNames(Protocol):
    """For messages."""

    def name_of(self, tile: int) -> str: ...


class Sources:
    """The holders of one attempt. Only the thread that runs the fetch loop calls it."""

    def __init__(self, mover: Mover, holders: Holders, index: TileNames, attempt: Attempt) -> None:
        self._mover, self._holders, self._index, self.attempt = mover, holders, index, attempt
        self._failed = attempt.tally.failed
        self._strikes: Counter[str] = Counter()
        self._pace = ParentSpeedCheck(attempt.best_rate)
        self._looked_for_patches = False

    def offers(self, backlog: Backlog) -> list[Offer]:
        """What to read next, which is nothing while the parent has nothing new."""
        route = self.attempt.route()
        shunned = self.attempt.suspects | self._failed.keys()
        following = Following.NOBODY
        if route.HasField("parent") and route.parent.contact.agent not in shunned:
            following = self._pace.step(time.monotonic(), backlog.nbytes, self.attempt.tally.nbytes)
        if following is Following.NOBODY:
            offers, rest = self._ask_around(backlog.whole())
            if len(rest.rows):
                raise self._nobody_holds(int(rest.tiles[0]))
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

    def blame(self, holding: Holding, wrong: Lacking) -> None:
        """These tiles came from that holder, and do not match their digests."""
        if not len(self._ask(holding, wrong).rows):
            return  # It has begun the next version since its offer, as it may.
        error = CorruptTransfer(
            f"{self._index.name_of(int(wrong.tiles[0]))} of version {self.attempt.commit.version} "
            f"from {holding.label} does not match its digest. Either the holder has overwritten "
            "it, or its memory or link is faulty."
        )
        log.warning("%s", error)
        self.attempt.tally.corrupt += 1
        self._strikes[holding.contact.agent] += 1
        if self._strikes[holding.contact.agent] >= STRIKES:
            self._failed[holding.contact.agent] = error

    def _ask_around(self, lacking: Lacking) -> tuple[list[Offer], Lacking]:
        """The offers of the trainers and then of replicas, and the tiles that none of them has."""
        offers: list[Offer] = []
        suspects, holdings = self.attempt.suspects, []
        try:
            for holdings in self._holders.each_list(self.attempt.commit):
                trusted = [each for each in holdings if each.contact.agent not in suspects]
                lacking = self._ask_each(trusted, lacking, offers)
                if not len(lacking.rows):
                    return offers, lacking
        except Unreachable:
            if not holdings:
                raise
        doubted = [each for each in holdings if each.contact.agent in suspects]
        return offers, self._ask_each(doubted, lacking, offers)

    def _ask_each(self, holdings: list[Holding], lacking: Lacking, offers: list[Offer]) -> Lacking:
        """Adds to `offers`, and returns what is still lacking."""
        trainers = [holding for holding in holdings if holding.HasField("trainer_rank")]
        for in_rank in (self.attempt.ranks_first, not self.attempt.ranks_first):
            if (tier := [each for each in trainers if each.in_rank == in_rank]) and len(
                lacking.rows
            ):
                lacking = self._ask_trainers(tier, lacking, offers)
        for holding in (each for each in holdings if not each.HasField("trainer_rank")):
            if len(lacking.rows):
                # Where ranks stage on their GPUs, their agent has the patches and nothing else.
                offer = self._ask(holding, lacking)
                offers.append(offer.only((offer.addresses != 0) | (offer.patch_counts >= 0)))
                lacking = _without(lacking, offers[-1:])
        return lacking

    def _ask_trainers(
        self, trainers: list[Holding], lacking: Lacking, offers: list[Offer]
    ) -> Lacking:
        """As _ask_each. No two of them are the same rank's."""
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
        new = at_once(lambda question: self._ask(*question), questions)
        offers += new
        return _without(lacking, new)

    def _ask(self, holding: Holding, lacking: Lacking, wait: float = 0) -> Offer:
        if holding.contact.agent not in self._failed:
            try:
                message = self._mover.query(
                    holding, lacking.query(holding, self.attempt.commit, wait)
                )
                return Offer.decode(holding, lacking, message)
            except (TransferFailed, InvalidMessage) as error:
                self.give_up(holding, error)
        return Offer.decode(holding, lacking, TileOffer())

    def _nobody_holds(self, tile: int) -> TransferFailed:
        corrupt = [error for error in self._failed.values() if isinstance(error, CorruptTransfer)]
        for error in (*corrupt, *self._failed.values()):
            return error
        return TransferFailed(
            f"Nobody holds {self._index.name_of(tile)} of version {self.attempt.commit.version}: "
            f"trainer rank {trainer_ranks(np.array(tile))} has overwritten it or is gone."
        )


def _without(lacking: Lacking, offers: list[Offer]) -> Lacking:
    offered = np.concatenate([lacking.rows[:0], *(offer.rows for offer in offers)])
    if len(offered) == len(lacking.rows):
        return lacking.take(slice(0))
    return lacking.take(~np.isin(lacking.rows, offered))

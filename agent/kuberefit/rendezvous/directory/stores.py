"""What the job's stores have of one weight set: on their disks, and in memory for readers."""

from collections.abc import Iterable
from typing import NamedTuple

from kuberefit.rendezvous.directory.ledger import Entry
from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding
from kuberefit.wire.location import Location, crossed, nearness
from kuberefit.wire.protocol import Key, loaded_tiles


class Stock(NamedTuple):
    """What one store has."""

    stored: frozenset[Key] = frozenset()
    loaded: frozenset[Key] = frozenset()

    def lacks(self, entry: Entry) -> bool:
        """Whether it has yet to take that commit. It takes none that is older than its newest."""
        return not self.stored or entry.key > max(self.stored)


class Stores:
    """A store takes no lease and no turn, so nobody waits for one unless it is the last holder."""

    def __init__(self, weight_set: str) -> None:
        self._weight_set = weight_set
        self.stocks: dict[Session, Stock] = {}

    def note(self, session: Session) -> frozenset[Key]:
        """Its state has changed. Returns the commits that it has newly stored or loaded."""
        old, state = self.stocks.pop(session, Stock()), session.state
        if not state.HasField("store"):
            return frozenset()
        new = Stock(self._keys(state.store.stored), self._keys(state.store.loaded))
        self.stocks[session] = new
        return (new.stored - old.stored) | (new.loaded - old.loaded)

    def has_stored(self, at: Key) -> bool:
        return any(at in stock.stored for stock in self.stocks.values())

    def has_loaded(self, at: Key) -> bool:
        return any(at in stock.loaded for stock in self.stocks.values())

    def holdings(self, at: Key, reader: Location) -> list[Holding]:
        """The nearest first."""
        sessions = [session for session, stock in self.stocks.items() if at in stock.loaded]
        return [
            Holding(
                contact=session.contact,
                label=session.label("the store"),
                store=loaded_tiles(self._weight_set),
                crosses=crossed(session.location, reader),
                stored=True,
            )
            for session in sorted(sessions, key=lambda each: -nearness(each.location, reader))
        ]

    def _keys(self, commits: Iterable[Commit]) -> frozenset[Key]:
        return frozenset((c.run_id, c.version) for c in commits if c.weight_set == self._weight_set)

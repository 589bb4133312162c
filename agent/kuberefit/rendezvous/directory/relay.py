"""Which replicas and stores hold each commit, and each reader's place among those that pull it.

An agent gets its place along with its target, so it never has to choose between waiting and going
to the trainers.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kuberefit.net.protocol import Key, key, loaded_tiles, own_tiles, replica_tiles
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.directory.tree import Node, Tree
from kuberefit.rendezvous.location import Location, crossed, nearness
from kuberefit.v1.fleet_pb2 import Commit, Replica
from kuberefit.v1.rendezvous_pb2 import Holding, LocalReplicaState, RankState, Route, StoreState

# How many replicas of one plan a reader is told about, to fall back on.
SPARE_HOLDERS = 3

# An agent's session, and the group of one of its local replicas.
Who = tuple[Session, str]


class Relay:
    """Tracks holders and readers. `origin` says where a commit's trainers are, if they hold it."""

    def __init__(self, origin: Callable[[Key], Location | None]) -> None:
        self._origin = origin
        self._held: dict[Who, Key] = {}
        self._holders: dict[Key, dict[Who, LocalReplicaState]] = {}
        self._places: dict[Who, tuple[Tree, Node]] = {}
        # By the commit and the plan.
        self._trees: dict[tuple[Key, str], Tree] = {}

    def note_holder(self, session: Session, local: LocalReplicaState) -> None:
        who, at = (session, local.group), key(local.commit)
        self._drop_holder(who)
        if not (at and local.complete) or any(rank.direct for rank in local.ranks):
            return
        if all(has_staged(rank, at) for rank in local.ranks if rank.HasField("mover")):
            self._held[who] = at
            self._holders.setdefault(at, {})[who] = local

    def note_reader(
        self, session: Session, local: LocalReplicaState, target: Commit | None
    ) -> None:
        who = session, local.group
        at = key(target) if target and local.plan and local.manifest == target.manifest else None
        if who in self._places:
            tree, node = self._places[who]
            if (tree.commit, tree.plan, node.location) == (at, local.plan, session.location):
                node.local = local
                tree.update(node)
                return
            self._drop_reader(who)
        if at:
            if (at, local.plan) not in self._trees:
                self._trees[at, local.plan] = Tree(at, local.plan)
                self._trees[at, local.plan].origin = self._origin(at)
            tree = self._trees[at, local.plan]
            node = Node(session, local, session.location, at, key(local.base))
            self._places[who] = tree, node
            tree.add(node)

    def note_trainers(self) -> None:
        """Look again where the trainers are. They may have gone, or have become known."""
        for tree in self._trees.values():
            tree.origin = self._origin(tree.commit)

    def drop(self, session: Session, group: str) -> None:
        self._drop_holder((session, group))
        self._drop_reader((session, group))

    def route(self, session: Session, group: str) -> Route | None:
        if (session, group) not in self._places:
            return None
        tree, node = self._places[session, group]
        route = Route(plan=tree.plan)
        if parent := node.parent:
            route.parent.CopyFrom(_holding(parent.session, parent.local, session.location))
            for rank, holding in _ranks_holdings(parent.session, parent.local).items():
                route.ranks[rank].CopyFrom(holding)
            route.same_base = parent.base == node.base
        return route

    def source(self, session: Session, group: str) -> Who | None:
        """Whom that reader follows, or followed to the end of its pull. None for the trainers."""
        if (session, group) not in self._places:
            return None
        _, node = self._places[session, group]
        return (node.parent.session, node.parent.local.group) if node.parent else node.source

    def holds(self, at: Key) -> bool:
        return at in self._holders

    def holdings(self, at: Key, reader: Location) -> list[Holding]:
        """Return the nearest replicas of each plan that hold all their tiles of a version."""
        held = [(session, local) for (session, _), local in self._holders.get(at, {}).items()]
        held.sort(key=lambda pair: -nearness(pair[0].location, reader))
        holdings: list[Holding] = []
        counts: Counter[str] = Counter()
        for session, local in held:
            counts[local.plan] += 1
            if counts[local.plan] <= SPARE_HOLDERS:
                holdings += (
                    _holding(session, local, reader),
                    *_ranks_holdings(session, local).values(),
                )
        return holdings

    def _drop_holder(self, who: Who) -> None:
        if at := self._held.pop(who, None):
            del self._holders[at][who]
            if not self._holders[at]:
                del self._holders[at]

    def _drop_reader(self, who: Who) -> None:
        if who in self._places:
            tree, node = self._places.pop(who)
            tree.remove(node)
            if not tree:
                del self._trees[tree.commit, tree.plan]


def has_staged(rank: RankState, at: Key) -> bool:
    """Tell whether a rank has it on its GPU. It says "ready" only until its install begins."""
    return at in (key(rank.ready), key(rank.holds)) or (
        rank.installing and at == key(rank.taken.commit)
    )


def _ranks_holdings(session: Session, local: LocalReplicaState) -> dict[int, Holding]:
    return {
        rank.rank: Holding(
            contact=rank.mover,
            label=session.label(f"rank {rank.rank} of replica {local.group}"),
            tile_set=own_tiles(rank.instance),
            in_rank=True,
        )
        for rank in local.ranks
        if rank.HasField("mover")
    }


def _holding(session: Session, local: LocalReplicaState, reader: Location) -> Holding:
    return Holding(
        contact=session.contact,
        label=session.label(f"replica {local.group}"),
        tile_set=replica_tiles(local.weight_set, local.group),
        crosses=crossed(session.location, reader),
    )


class StoreContents(NamedTuple):
    """What one store has."""

    stored: frozenset[Key] = frozenset()
    loaded: frozenset[Key] = frozenset()
    # The replicas of the jobs that follow it, without those that no wait includes.
    remote: tuple[Replica, ...] = ()
    # The ids of those jobs' Edges.
    edges: tuple[str, ...] = ()


class Stores:
    """Tracks what each store has of one weight set.

    A store takes no lease and no turn, so nobody waits for one unless it is the last holder.
    """

    def __init__(self, weight_set: str) -> None:
        self._weight_set = weight_set
        self.contents: dict[Session, StoreContents] = {}

    def note(self, session: Session, store: StoreState) -> frozenset[Key]:
        """Take what a session has of the set, and return what it has newly stored or loaded."""
        old = self.contents.pop(session, StoreContents())
        if not session.general.HasField("store"):
            return frozenset()
        # A store that is failing can bring them nothing, and must not stop the replicas here.
        remote = () if store.failures else (each for each in store.remote if not each.excused)
        edges = tuple(each.id for each in store.edges)
        new = StoreContents(_keys(store.stored), _keys(store.loaded), tuple(remote), edges)
        self.contents[session] = new
        return (new.stored - old.stored) | (new.loaded - old.loaded)

    @property
    def remote(self) -> list[Replica]:
        return [replica for contents in self.contents.values() for replica in contents.remote]

    def has_stored(self, at: Key) -> bool:
        return any(at in contents.stored for contents in self.contents.values())

    def has_loaded(self, at: Key) -> bool:
        return any(at in contents.loaded for contents in self.contents.values())

    def holdings(self, at: Key, reader: Location) -> list[Holding]:
        """Return the stores that have a version in memory, the nearest first."""
        sessions = [session for session, contents in self.contents.items() if at in contents.loaded]
        return [
            Holding(
                contact=session.contact,
                label=session.label("the store"),
                tile_set=loaded_tiles(self._weight_set),
                crosses=crossed(session.location, reader),
                stored=True,
            )
            for session in sorted(sessions, key=lambda each: -nearness(each.location, reader))
        ]


def _keys(commits: Iterable[Commit]) -> frozenset[Key]:
    return frozenset((commit.run_id, commit.version) for commit in commits)

"""Fan-out: who reads from whom.

Agents that pull the same tiles pull them in the same order, so each can read from the one before
it while that one is still pulling. Only the first reads from the trainers. An agent gets its place
along with its target, so it never has to choose between waiting and going to the trainers.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding, LocalReplicaState, RankState, Route
from kuberefit.wire.protocol import Key, key, own_store, replica_store

# A chain uses each link once but adds a tile's latency with each hop. Past this, it branches.
MAX_DEPTH = 16
# How many replicas of one plan a reader is told about, to fall back on.
SPARE_HOLDERS = 3

# An agent's session, and the group of one of its local replicas.
Who = tuple[Session, str]


@dataclass(eq=False)
class Node:
    """One local replica's place in the tree of all that pull the same tiles of one commit."""

    session: Session
    local: LocalReplicaState
    tree: tuple[Key, str]
    # The commit that it started from.
    base: Key | None
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)
    depth: int = 0

    @property
    def height(self) -> int:
        return max((child.height + 1 for child in self.children), default=0)

    @property
    def complete(self) -> bool:
        return self.local.complete and key(self.local.commit) == self.tree[0]

    @property
    def failed(self) -> bool:
        return bool(self.local.failure.reason) and key(self.local.commit) == self.tree[0]

    def follow(self, parent: Node | None) -> None:
        if self.parent:
            self.parent.children.remove(self)
        self.parent = parent
        if parent:
            parent.children.append(self)
        for node in self.family():
            node.depth = node.parent.depth + 1 if node.parent else 0
        self.session.wake()

    def family(self) -> list[Node]:
        """It and its descendants, each after its parent."""
        return [self, *(node for child in self.children for node in child.family())]


class Relay:
    """The replicas that hold each commit, and the trees of those that are pulling it."""

    def __init__(self) -> None:
        self._held: dict[Who, Key] = {}
        self._holders: dict[Key, dict[Who, LocalReplicaState]] = {}
        self._nodes: dict[Who, Node] = {}
        # Each tree's nodes by their base. The inner dictionaries are sets that keep their order.
        self._trees: dict[tuple[Key, str], dict[Key | None, dict[Node, None]]] = {}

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
        who, at = (session, local.group), target and key(target)
        planned = target and local.plan and local.manifest == target.manifest
        tree = (at, local.plan) if at and planned else None
        node = self._nodes.get(who)
        if node and node.tree != tree:
            self._drop_reader(who)
            node = None
        if tree is None:
            return
        fresh = node is None
        if node is None:
            node = self._nodes[who] = Node(session, local, tree, key(local.base))
            self._trees.setdefault(tree, {}).setdefault(node.base, {})[node] = None
        node.local = local
        if node.complete:
            if node.parent:
                node.follow(None)
        elif fresh or (node.parent and node.parent.session.agent in local.avoid):
            self._choose_parent(node)
        if node.failed:
            self._find_other_parents(node)

    def drop(self, session: Session, group: str) -> None:
        self._drop_holder((session, group))
        self._drop_reader((session, group))

    def route(self, session: Session, group: str) -> Route | None:
        node = self._nodes.get((session, group))
        if node is None:
            return None
        route = Route(plan=node.tree[1])
        if parent := node.parent:
            route.parent.CopyFrom(_holding(parent.session, parent.local))
            for rank, holding in _ranks_holdings(parent.session, parent.local).items():
                route.ranks[rank].CopyFrom(holding)
            route.same_base = parent.base == node.base
        return route

    def holds(self, at: Key) -> bool:
        return at in self._holders

    def holdings(self, at: Key) -> list[Holding]:
        """Some replicas of each plan that hold all their tiles of a version."""
        by_plan: dict[str, list[list[Holding]]] = {}
        for (session, _), local in self._holders.get(at, {}).items():
            if len(spares := by_plan.setdefault(local.plan, [])) < SPARE_HOLDERS:
                spares.append([_holding(session, local), *_ranks_holdings(session, local).values()])
        return [holding for spares in by_plan.values() for spare in spares for holding in spare]

    def _drop_holder(self, who: Who) -> None:
        if at := self._held.pop(who, None):
            del self._holders[at][who]
            if not self._holders[at]:
                del self._holders[at]

    def _drop_reader(self, who: Who) -> None:
        if node := self._nodes.pop(who, None):
            node.follow(None)
            by_base = self._trees[node.tree]
            del by_base[node.base][node]
            self._find_other_parents(node)
            if not any(by_base.values()):
                del self._trees[node.tree]

    def _find_other_parents(self, node: Node) -> None:
        for child in list(node.children):
            self._choose_parent(child)

    def _choose_parent(self, node: Node) -> None:
        """One with the same base if there is one, since that can relay the very same patches."""
        by_base = self._trees[node.tree]
        for base in sorted(by_base, key=lambda base: base != node.base):
            if parent := _least_followed(node, by_base[base]):
                node.follow(parent)
                return
        node.follow(None)


def _least_followed(node: Node, candidates: dict[Node, None]) -> Node | None:
    family, avoid, room = set(node.family()), set(node.local.avoid), MAX_DEPTH - node.height
    best = None
    for other in reversed(candidates):
        if other in family or other.failed or other.session.agent in avoid or other.depth >= room:
            continue
        # Of those that have children, the shallowest leaves the most room for a new chain.
        if best is None or (len(other.children), other.depth) < (len(best.children), best.depth):
            best = other
        if not best.children:
            break
    return best


def has_staged(rank: RankState, at: Key) -> bool:
    """For a rank that stages on its GPU. It says that it is ready only until its install begins."""
    return at in (key(rank.ready), key(rank.holds)) or (
        rank.installing and at == key(rank.taken.commit)
    )


def _ranks_holdings(session: Session, local: LocalReplicaState) -> dict[int, Holding]:
    return {
        rank.rank: Holding(
            contact=rank.mover,
            label=session.label(f"rank {rank.rank} of replica {local.group}"),
            store=own_store(rank.instance),
            in_rank=True,
        )
        for rank in local.ranks
        if rank.HasField("mover")
    }


def _holding(session: Session, local: LocalReplicaState) -> Holding:
    return Holding(
        contact=session.contact,
        label=session.label(f"replica {local.group}"),
        store=replica_store(local.weight_set, local.group),
    )

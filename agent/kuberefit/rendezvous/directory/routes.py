"""Fan-out: who reads from whom.

Stages that pull the same tiles pull them in the same order, so each can read from the one before
it while that one is still pulling. Only the first reads from the trainers.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.rendezvous_pb2 import Holding, Route, StageState
from kuberefit.wire.protocol import Key, key

# A chain uses each link once but adds a tile's latency with each hop. Past this, it branches.
MAX_DEPTH = 16
# How many replicas of one placement a reader is told about, to fall back on.
SPARE_HOLDERS = 3


@dataclass(eq=False)
class Node:
    session: Session
    stage: StageState
    at: Key
    parent: Node | None = None
    children: set[Node] = field(default_factory=set)
    depth: int = 0

    def holding(self) -> Holding:
        return Holding(
            agent=self.session.agent,
            label=self.session.label(f"replica {self.stage.group}"),
            endpoint=self.session.state.endpoint,
            placement=self.stage.placement,
            base=self.stage.base,
            verified=self.stage.verified,
        )

    def follow(self, parent: Node | None) -> None:
        if self.parent:
            self.parent.children.discard(self)
        self.parent, self.depth = parent, parent.depth + 1 if parent else 0
        if parent:
            parent.children.add(self)
            parent.session.wake()

    def family(self) -> set[Node]:
        return {self}.union(*(child.family() for child in self.children))


class Routes:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Session, str], Node] = {}
        # Dictionaries stand in for sets that keep their order.
        self._trees: dict[Key, dict[str, dict[Node, None]]] = {}
        self._complete: dict[Key, set[Node]] = {}

    def update(self, session: Session, stage: StageState) -> None:
        at = key(stage.commit)
        serves = stage.placement and not stage.failure.reason
        node = self._nodes.get((session, stage.group))
        if node and not (serves and (at, stage.placement) == (node.at, node.stage.placement)):
            self.drop(session, stage.group)
            node = None
        if at is None or not serves:
            return
        fresh = node is None
        if node is None:
            node = self._nodes[session, stage.group] = Node(session, stage, at)
            self._trees.setdefault(at, {}).setdefault(stage.placement, {})[node] = None
        node.stage = stage
        complete = self._complete.setdefault(at, set())
        if stage.complete:
            complete.add(node)
            node.follow(None)
        else:
            complete.discard(node)
            if fresh or (node.parent and node.parent.session.agent in stage.avoid):
                self._choose_parent(node)
        for child in node.children:
            child.session.wake()

    def drop(self, session: Session, group: str) -> None:
        node = self._nodes.pop((session, group), None)
        if node is None:
            return
        node.follow(None)
        trees = self._trees[node.at]
        del trees[node.stage.placement][node]
        self._complete[node.at].discard(node)
        for child in list(node.children):
            self._choose_parent(child)
        if not trees[node.stage.placement]:
            del trees[node.stage.placement]
        if not trees:
            del self._trees[node.at], self._complete[node.at]

    def route(self, session: Session, group: str, at: Key) -> Route | None:
        node = self._nodes.get((session, group))
        if node is None or node.at != at or node.stage.complete:
            return None
        parent = node.parent.holding() if node.parent else None
        return Route(placement=node.stage.placement, parent=parent, followed=bool(node.children))

    def staged(self, at: Key) -> bool:
        return bool(self._complete.get(at))

    def holdings(self, at: Key) -> list[Holding]:
        """Replicas that hold all their tiles of a version."""
        spares: dict[str, list[Node]] = {}
        for node in self._complete.get(at, ()):
            spares.setdefault(node.stage.placement, []).append(node)
        return [node.holding() for nodes in spares.values() for node in nodes[:SPARE_HOLDERS]]

    def _choose_parent(self, node: Node) -> None:
        family, avoid = node.family(), set(node.stage.avoid)
        best = None
        for other in reversed(self._trees[node.at][node.stage.placement]):
            if other.depth >= MAX_DEPTH or other in family or other.session.agent in avoid:
                continue
            if best is None or len(other.children) < len(best.children):
                best = other
            if not best.children:
                break
        node.follow(best)
        node.session.wake()

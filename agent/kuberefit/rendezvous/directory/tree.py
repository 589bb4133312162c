"""Decides who reads from whom, among the agents that pull the same tiles of one commit.

They pull them in the same order, so each can read from one that is ahead while that one is still
pulling. Each follows somebody in the narrowest of its domains that has anybody. So only the first
in a domain reads from outside it, and one copy enters.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from kuberefit.net.protocol import Key, key
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.location import Location, nearness
from kuberefit.rendezvous.parts import Kind, Part
from kuberefit.v1.rendezvous_pb2 import LocalReplicaState

# A chain uses each link once but adds a tile's latency with each hop. When it is this many hops
# from where it entered a domain, it branches.
MAX_DEPTH = 16


@dataclass(eq=False)
class Node:
    """One local replica's place. A level is a count of domains: 0 means the whole tree."""

    session: Session
    local: LocalReplicaState
    location: Location
    commit: Key
    # The commit that it started from.
    base: Key | None
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)
    # The level of the narrowest domain that the link to its parent stays in.
    level: int = 0
    # By level, its hops from where the tree enters its domain of that level.
    depths: list[int] = field(default_factory=list)
    # Whom it followed when its pull ended. None for the trainers.
    source: tuple[Session, str] | None = None

    @property
    def begun(self) -> bool:
        return key(self.local.commit) == self.commit and self.local.pulled_bytes > 0

    @property
    def complete(self) -> bool:
        return self.local.complete and key(self.local.commit) == self.commit

    @property
    def failed(self) -> bool:
        return bool(self.local.failure.reason) and key(self.local.commit) == self.commit

    def heights(self) -> list[int]:
        """Count, by level, the hops down to the last link of that level within its domain."""
        heights = [0] * len(self.depths)
        for child in self.children:
            for level, below in enumerate(child.heights()[: child.level + 1]):
                if below or level == child.level:
                    heights[level] = max(heights[level], below + 1)
        return heights

    def may_follow(self, other: Node) -> bool:
        return not other.failed and other.session.agent not in self.local.avoid

    def can_wait_for(self, newcomer: Node) -> bool:
        return self.base == newcomer.base and self.may_follow(newcomer) and not self.begun

    def follow(self, parent: Node | None) -> None:
        if self.parent:
            self.parent.children.remove(self)
        self.parent = parent
        if parent:
            parent.children.append(self)
            self.level = nearness(self.location, parent.location)
        for node in self.subtree():
            shared = node.parent.depths[: node.level + 1] if node.parent else []
            entered = [0] * (len(node.location) + 1 - len(shared))
            node.depths = [depth + 1 for depth in shared] + entered
        self.session.wake(Part(Kind.REPLICA, self.local.weight_set, self.local.group))

    def subtree(self) -> list[Node]:
        """List this node and its descendants, each after its parent."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes


# A set that keeps its order.
Nodes = dict[Node, None]


class Tree:
    """A tree of relays. `origin` is the narrowest domain with all the trainers, if any are left."""

    def __init__(self, commit: Key, plan: str) -> None:
        self.commit, self.plan = commit, plan
        self.origin: Location | None = None
        # Those in each domain, by their base.
        self._domains: dict[Location, dict[Key | None, Nodes]] = {}
        # Those that are reading from the trainers.
        self._roots: Nodes = {}

    def __bool__(self) -> bool:
        return bool(self._domains)

    def add(self, node: Node) -> None:
        for domain in _domains_of(node):
            self._domains.setdefault(domain, {}).setdefault(node.base, {})[node] = None
        node.follow(None)
        if not node.complete:
            self._attach(node)
            if far := self._far_reader(node, node.parent):
                self._roots.pop(far, None)
                far.follow(node)

    def update(self, node: Node) -> None:
        """Move a node, or its children, now that its state has changed."""
        if node.complete:
            self._roots.pop(node, None)
            if parent := node.parent:
                node.source = parent.session, parent.local.group
                node.follow(None)
        elif node.parent and node.parent.session.agent in node.local.avoid:
            self._attach(node)
        if node.failed:
            self._pass_on_children(node)

    def remove(self, node: Node) -> None:
        for domain in _domains_of(node):
            by_base = self._domains[domain]
            del by_base[node.base][node]
            if not any(by_base.values()):
                del self._domains[domain]
        self._roots.pop(node, None)
        self._pass_on_children(node)
        node.follow(None)

    def _pass_on_children(self, node: Node) -> None:
        """Put the nearest child in the node's place, so that no child's path gets longer."""
        children = sorted(node.children, key=lambda child: -child.level)
        for child in children:
            child.follow(node.parent if child is children[0] else children[0])
        for child in children:
            self._attach(child)

    def _attach(self, node: Node) -> None:
        self._roots.pop(node, None)
        subtree, heights = set(node.subtree()), node.heights()
        for level, candidates in self._choices(node):
            usable = (
                other
                for other in reversed(candidates)
                if other not in subtree and _has_room(other.depths, level, heights)
            )
            if parent := self._least_followed(node, level, usable):
                node.follow(parent)
                return
        node.follow(None)
        self._roots[node] = None

    def _least_followed(self, node: Node, level: int, candidates: Iterator[Node]) -> Node | None:
        best = None
        for other in candidates:
            readers = len(other.children)
            if not node.children and any(each.level < level for each in other.children):
                readers -= self._far_reader(node, other) is not None
            # Of those that have readers, the shallowest leaves the most room for a new chain.
            load = readers, other.depths[level]
            if (best is None or load < best[0]) and node.may_follow(other):
                best = load, other
                if not readers:
                    break
        return best[1] if best else None

    def _choices(self, node: Node) -> Iterator[tuple[int, Nodes]]:
        """List each level and its nodes, best first. No level is farther than the trainers are."""
        domains = _domains_of(node)[max(self._nearness_to_trainers(node), 0) :][::-1]
        choices = [
            (base != node.base, len(domain), nodes)
            for domain in domains
            for base, nodes in self._domains[domain].items()
        ]
        # One with the same base relays the very same patches, which is worth a longer path.
        patches = node.base is not None
        choices.sort(key=lambda each: (patches and each[0], -each[1], each[0]))
        return ((level, nodes) for _, level, nodes in choices)

    def _far_reader(self, node: Node, parent: Node | None) -> Node | None:
        """Find a node that reads from `parent` from farther away, and could follow `node`.

        So a domain's chain is one line, in whatever order its replicas came.
        """
        if parent:
            near = nearness(node.location, parent.location)
            far = [each for each in parent.children if each.level < near]
            depths = [depth + 1 for depth in parent.depths]
        else:
            near = self._nearness_to_trainers(node)
            far = [each for each in self._roots if self._nearness_to_trainers(each) < near]
            depths = node.depths
        for each in far:
            level = nearness(each.location, node.location)
            if each.can_wait_for(node) and _has_room(depths, level, each.heights()):
                return each
        return None

    def _nearness_to_trainers(self, node: Node) -> int:
        return -1 if self.origin is None else nearness(node.location, self.origin)


def _domains_of(node: Node) -> list[Location]:
    return [node.location[:level] for level in range(len(node.location) + 1)]


def _has_room(depths: list[int], level: int, heights: list[int]) -> bool:
    """Whether a link of that level fits under a node with `depths`, to one with `heights`."""
    wider = (depths[each] + heights[each] < MAX_DEPTH for each in range(level) if heights[each])
    return depths[level] + heights[level] < MAX_DEPTH and all(wider)

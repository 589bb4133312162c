"""Cuts states and views into parts, so that a message costs what has changed.

A part is kept as a message of its own that has nothing else in it. Merging any number of those
gives a valid message again. Nothing here does I/O or takes a lock.
"""

from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum, auto
from typing import NamedTuple

from kuberefit.net.documents import Document
from kuberefit.net.protocol import copy
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest, StoreState, View


class Kind(IntEnum):
    """What a part is about."""

    # In a state, the fields that concern no one weight set. In a view, the policy.
    GENERAL = auto()
    TRIGGER = auto()
    # In a state, what a store has of a weight set. In a view, the set's commits and its StoreView.
    SET = auto()
    PUBLISHER = auto()
    REPLICA = auto()


class Part(NamedTuple):
    """Names a part. A publisher has only its instance as `name`, and a replica its group."""

    kind: Kind
    weight_set: str = ""
    name: str = ""


GENERAL = Part(Kind.GENERAL)


def publisher_part(instance: str) -> Part:
    return Part(Kind.PUBLISHER, name=instance)


def split_state(state: AgentState) -> dict[Part, AgentState | None]:
    """Return the parts that a state speaks of, with None for each that has gone."""
    parts: dict[Part, AgentState | None] = {GENERAL: _general_part(state)}
    parts |= dict.fromkeys(map(publisher_part, state.gone_publishers))
    parts |= {Part(Kind.REPLICA, each.weight_set, each.group): None for each in state.gone_replicas}
    parts |= {Part(Kind.TRIGGER, name): None for name in state.gone_triggers}
    parts |= {Part(Kind.SET, name): None for name in state.stored_sets}
    for name, revision in state.triggers.items():
        parts[Part(Kind.TRIGGER, name)] = AgentState(triggers={name: revision})
    parts |= {Part(Kind.SET, name): each for name, each in _stored_sets(state.store).items()}
    for publisher in state.publishers:
        parts[publisher_part(publisher.instance)] = AgentState(publishers=[publisher])
    for local in state.replicas:
        parts[Part(Kind.REPLICA, local.weight_set, local.group)] = AgentState(replicas=[local])
    return parts


def _general_part(state: AgentState) -> AgentState:
    general, store = AgentState(trigger_problem=state.trigger_problem), state.store
    if state.HasField("store"):
        general.store.CopyFrom(
            StoreState(damage=store.damage, follows=store.follows, opening=store.opening)
        )
        general.store.SetInParent()
        for field in filter(store.HasField, ("refusal", "outage", "transfer")):
            getattr(general.store, field).CopyFrom(getattr(store, field))
    return general


def _stored_sets(store: StoreState) -> dict[str, AgentState]:
    sets: dict[str, AgentState] = defaultdict(AgentState)
    for commit in store.stored:
        sets[commit.weight_set].store.stored.append(commit)
    for commit in store.loaded:
        sets[commit.weight_set].store.loaded.append(commit)
    for replica in store.remote:
        sets[replica.weight_set].store.remote.append(replica)
    for edges in store.edges:
        sets[edges.weight_set].store.edges.append(edges)
    for failure in store.failures:
        sets[failure.commit.weight_set].store.failures.append(failure)
    for name, revision in store.last_revisions.items():
        sets[name].store.last_revisions[name] = revision
    return sets


def merge_state(parts: Mapping[Part, AgentState | None]) -> AgentState:
    """Do the opposite of `split_state`."""
    state = AgentState()
    for (kind, weight_set, name), part in parts.items():
        if part is not None:
            state.MergeFrom(part)
        elif kind is Kind.PUBLISHER:
            state.gone_publishers.append(name)
        elif kind is Kind.REPLICA:
            state.gone_replicas.add(weight_set=weight_set, group=name)
        elif kind is Kind.TRIGGER:
            state.gone_triggers.append(weight_set)
        elif kind is Kind.SET:
            state.stored_sets.append(weight_set)
    return state


def split_view(view: View) -> dict[Part, View | None]:
    """Return the parts that a view speaks of, with None for each that has gone."""
    parts: dict[Part, View | None] = {}
    if view.HasField("policy"):
        parts[GENERAL] = View(policy=view.policy, signature=view.signature)
    parts |= dict.fromkeys(map(publisher_part, view.gone_publishers))
    parts |= {Part(Kind.REPLICA, each.weight_set, each.group): None for each in view.gone_replicas}
    sets: dict[str, View] = defaultdict(View)
    for commit in view.commits:
        sets[commit.weight_set].commits.append(commit)
    for commit in view.held:
        sets[commit.weight_set].held.append(commit)
    for name, store in view.store.items():
        sets[name].store[name].CopyFrom(store)
    for name, signature in view.signatures.items():
        sets[name].signatures[name] = signature
    parts |= {Part(Kind.SET, name): sets.get(name) for name in view.sets}
    for instance, publisher in view.publishers.items():
        parts[publisher_part(instance)] = View(publishers={instance: publisher})
    for local in view.replicas:
        parts[Part(Kind.REPLICA, local.weight_set, local.group)] = View(replicas=[local])
    return parts


def merge_view(parts: Mapping[Part, View | None], life: float, settling: bool) -> View:
    """Do the opposite of `split_view`."""
    view = View(life=life, settling=settling)
    for (kind, weight_set, name), part in parts.items():
        if kind is Kind.SET:
            view.sets.append(weight_set)
        if part is not None:
            view.MergeFrom(part)
        elif kind is Kind.PUBLISHER:
            view.gone_publishers.append(name)
        elif kind is Kind.REPLICA:
            view.gone_replicas.add(weight_set=weight_set, group=name)
    return view


class StateOutbox:
    """Keeps an agent's whole state, and gives out what the rendezvous has yet to hear of it."""

    def __init__(self) -> None:
        self._parts: dict[Part, AgentState] = {GENERAL: AgentState()}
        self._documents: dict[Part, dict[str, Document]] = {}
        # By each part that has changed, the documents that the rendezvous keeps for it.
        self._unsent: dict[Part, frozenset[str]] = {}

    def update(self, change: AgentState, documents: Mapping[str, Document]) -> None:
        """Take a partial state, and the documents that it names."""
        self._change(split_state(change), documents)

    def replace(self, state: AgentState, documents: Mapping[str, Document]) -> None:
        """Take a whole state, and the documents that it names."""
        self._change(dict.fromkeys(self._parts) | split_state(state), documents)

    def take(self, whole: bool) -> JoinRequest | None:
        """Return the next request, if there is news. A stream's first one must be `whole`."""
        unsent, self._unsent = self._unsent, {}
        if whole:
            unsent = dict.fromkeys(self._parts, frozenset())
        if not unsent:
            return None
        documents = {
            name: document.sealed
            for part, kept in unsent.items()
            for name, document in self._documents.get(part, {}).items()
            if name not in kept
        }
        state = merge_state({part: self._parts.get(part) for part in (GENERAL, *unsent)})
        request = JoinRequest(state=state, documents=documents.values(), partial=not whole)
        request.state.SetInParent()
        return request

    def _change(
        self, parts: Mapping[Part, AgentState | None], documents: Mapping[str, Document]
    ) -> None:
        for part, state in parts.items():
            named = {name: documents[name] for name in _documents_in(state) if name in documents}
            before = frozenset(self._documents.get(part, ()))
            if state == self._parts.get(part) and before == named.keys():
                continue
            self._unsent.setdefault(part, before)
            if state is None:
                del self._parts[part]
                self._documents.pop(part, None)
            else:
                self._parts[part], self._documents[part] = state, named


def _documents_in(state: AgentState | None) -> list[str]:
    if state is None:
        return []
    names = [name for local in state.replicas for name in (local.edges, local.commit.manifest)]
    names += [edges.id for edges in state.store.edges]
    return names + [commit.manifest for commit in state.store.stored]


class ViewInbox:
    """Puts the views of a stream together, and keeps the last for the next stream's hello."""

    def __init__(self) -> None:
        self._parts: dict[Part, View] = {}
        self._life, self._settling = 0.0, False

    def add(self, view: View) -> None:
        if not view.partial:
            self._parts = {}
        self._life, self._settling = view.life, view.settling
        for part, content in split_view(view).items():
            if content is None:
                self._parts.pop(part, None)
            else:
                self._parts[part] = content

    def whole(self) -> View:
        return merge_view(self._parts, self._life, self._settling)

    def hello(self, base: Hello) -> Hello:
        """Add to a hello what a restarted rendezvous needs to know of this one's word."""
        hello, view = copy(base), self.whole()
        hello.commits.extend([*view.commits, *view.held])
        hello.signatures.update(view.signatures)
        hello.told_by, hello.signature = view.life, view.signature
        if view.HasField("policy"):
            hello.policy.CopyFrom(view.policy)
        return hello

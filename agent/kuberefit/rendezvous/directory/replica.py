"""What one replica stages, and when its ranks install it.

All ranks must install in the same call of update(). A rank that has a version ready says so along
with the number of its next call, and from then on asks in every call. The first ask that finds the
whole replica ready fixes the call; each other rank owes that install until it gets there. While
anything is owed the target stays, so no staging buffer is overwritten under a slow rank.
"""

import math
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from kuberefit.errors import RefitError, TransferFailed, VersionGone
from kuberefit.net.protocol import (
    LEASE_SECONDS,
    NEXT_CALL,
    Key,
    asks_for,
    copy,
    install_path,
    key,
    removal_of,
    timeout_of,
    to_failure,
)
from kuberefit.rendezvous.directory import unplaced
from kuberefit.rendezvous.directory.ledger import Ledger
from kuberefit.rendezvous.directory.order import Entry
from kuberefit.rendezvous.directory.relay import has_staged
from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.fleet_pb2 import Commit, Failure, Policy, Refit
from kuberefit.v1.rendezvous_pb2 import (
    Answer,
    Ask,
    Decision,
    DriverState,
    LocalReplicaState,
    RankState,
)

# How long a version may have no holder before a caller who waits for it is told so. It covers a
# sidecar's restart.
MISSING_SECONDS = 5.0
# A pull that fails for one of these reasons has only not found the right holder yet.
_NO_HOLDER = (TransferFailed.__name__, VersionGone.__name__)


class ReplicaContext(Protocol):
    """Its weight set, as a replica sees it."""

    name: str
    ledger: Ledger

    @property
    def policy(self) -> Policy: ...

    @property
    def settling(self) -> bool: ...

    @property
    def held(self) -> bool: ...

    @property
    def untriggered_target(self) -> Entry | None: ...

    def run_id(self, name: str) -> str: ...

    def refusal(self, at: Key) -> Failure | None: ...

    def readable(self, entry: Entry) -> bool: ...

    def available(self, entry: Entry) -> bool: ...

    def has_every_tile(self, entry: Entry) -> bool: ...

    def may_return(self, entry: Entry) -> bool: ...

    def take_turn(self, replica: "Replica") -> bool: ...

    def host_of(self, name: str) -> "Replica | None": ...


@dataclass(frozen=True)
class RankRecord:
    """An engine rank's state, and the session of the agent that reports it."""

    session: Session
    state: RankState


class Replica:
    """The engine ranks that serve together, on one agent or several. advance() is its one step."""

    def __init__(self, name: str, context: ReplicaContext) -> None:
        self.name = name
        self._context = context
        # Each agent's share of it.
        self.locals: dict[Session, LocalReplicaState] = {}
        self._arrivals: dict[str, int] = {}
        self._counter = count()
        # These follow from `locals`, at the start of each step.
        self.records: dict[int, RankRecord] = {}
        self.ranks: list[RankState] = []
        self.world_size = 0
        self.driver: DriverState | None = None
        self.serving: Entry | None = None
        self._seen_whole = False

        self.target: Entry | None = None
        # What will be its target once a store has read it from disk.
        self.awaited: Entry | None = None
        # Counts the changes of target.
        self.aim = 0
        self._target_since = 0.0
        self._hold_until: float | None = None
        self._missing_since: float | None = None
        self.decision = Decision()
        self._decided_at = -math.inf
        self.owed: set[str] = set()
        # Since when the decision has been owed although its driver is through with it.
        self._driven_at: float | None = None
        # Calls below this number have been told that there is nothing to install.
        self._first_open_call = 0
        self.answers: dict[str, Answer] = {}
        # Why its ranks together cannot take the target, and those that have raised it.
        self._refusal: Failure | None = None
        self._told_of_refusal: set[str] = set()
        # It is an adapter or a draft, and its engine's model has yet to come.
        self.awaits_base = False
        # It still has a set that has been removed, and these instances were there at that time.
        self.removed = False
        self._to_leave: set[str] = set()

        self.ready = True
        # It is in an install that has neither failed nor passed the job's timeout.
        self.installing_in_time = False
        self.lag = 0
        # When advance() has to run again even if nothing happens.
        self.alarm = math.inf

    # Facts

    @property
    def whole(self) -> bool:
        return len(self.records) == self.world_size > 0

    @property
    def unheard(self) -> bool:
        """Whether an agent with no driver has yet to say that it knows of the decision."""
        others = (local for local in self.locals.values() if not local.HasField("driver"))
        return any(local.heard_turn != self.decision.turn for local in others)

    @property
    def busy(self) -> bool:
        """Whether an install has been decided and is not over."""
        driver = self.driver
        return self._ranks_busy or (driver is not None and driver.busy)

    @property
    def staged(self) -> bool:
        at = self.target and self.target.key
        return bool(
            at and self.whole and all(at in (key(r.ready), key(r.holds)) for r in self.ranks)
        )

    def last_refit(self) -> Refit | None:
        """Sum up its ranks' last installs."""
        refits = [rank.last_refit for rank in self.ranks if rank.HasField("last_refit")]
        if not refits:
            return None
        # The ranks of one pod share a pull.
        pulls = [local.ranks[0].last_refit for local in self.locals.values()]
        driver = self.driver
        total = copy(max(refits, key=lambda refit: (refit.commit.revision, refit.seconds)))
        total.needed_bytes = sum(refit.needed_bytes for refit in refits)
        total.patched_bytes = sum(refit.patched_bytes for refit in refits)
        total.rewritten_bytes = sum(refit.rewritten_bytes for refit in refits)
        total.rewrite_reason = install_path(refits)[1]
        total.wire_bytes = sum(pull.wire_bytes for pull in pulls)
        total.trainer_bytes = sum(pull.trainer_bytes for pull in pulls)
        total.pause_seconds = max(
            driver.pause_seconds if driver else 0, *(r.pause_seconds for r in refits)
        )
        return total

    @property
    def due(self) -> bool:
        if self.target is None or not self.whole or self._engaged or self.awaits_base:
            return False
        if self.serving is not self.target:
            return True
        return (ask := self._lowest_ask()) is not None and self._meant_by(ask) == self.target.key

    @property
    def lease(self) -> Key | None:
        """The version that holders must keep for it, because it is reading that now."""
        if self.target is None or not self.whole or self.fetch_failure():
            return None
        # In direct mode the reads wait for the engine, which may not ask for a long time.
        return self.target.key if not self._pulled or (self.direct and self.busy) else None

    @property
    def to_read(self) -> Entry | None:
        """The version that it needs a holder for, now or in its next install."""
        unread = self.direct and self.serving is not self.target
        needed = self.target if unread or self.lease or self.fetch_failure() else None
        return (self.awaited or needed) if self.whole else None

    @property
    def follows(self) -> bool:
        """Whether it would take up a newer version, since nothing has failed."""
        deaf = any(session.general.trigger_problem for session in self.locals)
        return self.whole and not (deaf or self.fetch_failure() or self.install_failure())

    @property
    def is_taking(self) -> bool:
        """Whether it is pulling or installing its target, or its engine has called for that."""
        if not self.whole or self.fetch_failure() or self.install_failure():
            return False
        called_for = self.due and (self.driver is not None or bool(self._asking()))
        return self.lease is not None or self.busy or called_for

    @property
    def released(self) -> Entry | None:
        """The newest commit that its agents' triggers allow."""
        context = self._context
        triggers = [s.triggers.get(context.name, 0) for s in self.locals if s.triggers]
        if not triggers:
            return context.untriggered_target
        entry = context.ledger.at(min(triggers))
        # Any agent can claim a trigger, but only the policy says what is pinned.
        return None if context.held and entry is not context.untriggered_target else entry

    @property
    def direct(self) -> bool:
        return any(rank.direct for rank in self.ranks)

    @property
    def plugin(self) -> bool:
        return any(rank.plugin for rank in self.ranks)

    @property
    def has_weights(self) -> bool:
        """Whether all ranks hold a version, or the checkpoint that the engine started on."""
        return all(key(rank.holds) or rank.initial_weights for rank in self.ranks)

    def fetch_failure(self) -> tuple[Session, Failure] | None:
        for session, local in self.locals.items():
            if local.failure.reason and self.target and key(local.commit) == self.target.key:
                return session, local.failure
        return (self.records[0].session, self._refusal) if self._refusal else None

    def install_failure(self) -> tuple[Session, Failure] | None:
        """Return a failed install. A harmless one is forgotten once there is nothing to install."""
        failures = [(record.session, record.state.failure) for record in self.records.values()]
        failures += [(session, local.driver.failure) for session, local in self.locals.items()]
        failure = next((pair for pair in failures if pair[1].reason), None)
        over = failure and self.target and self.serving is self.target and not self._stopped
        return None if over else failure

    @property
    def _engaged(self) -> bool:
        """Whether it is busy, and not with a call that still lacks a decision.

        A driver's call lacks one if the last sidecar's call, which outlived it, has used it up.
        """
        return self._ranks_busy or (self.busy and self._lowest_ask() is None)

    @property
    def _stopped(self) -> bool:
        return any(local.driver.stopped for local in self.locals.values())

    @property
    def _pulled(self) -> bool:
        """Whether its agents, and its ranks that stage on their GPUs, have all of the target."""
        if self.target is None:
            return False
        at = self.target.key
        on_gpus = all(has_staged(rank, at) for rank in self.ranks if rank.HasField("mover"))
        return on_gpus and all(s.complete and key(s.commit) == at for s in self.locals.values())

    @property
    def _unreadable(self) -> bool:
        """Whether nobody can feed an install in direct mode, which would only spoil the weights."""
        return self.direct and self.target is not None and not self._context.readable(self.target)

    def _asking(self) -> list[RankState]:
        return [
            rank
            for rank in self.ranks
            if rank.ask.serial > self.answers.get(rank.instance, Answer()).serial
        ]

    def _lowest_ask(self) -> Ask | None:
        named = (rank.ask for rank in self._asking() if rank.ask.HasField("version"))
        return min(named, key=lambda ask: ask.version, default=None)

    def _meant_by(self, ask: Ask) -> Key:
        return self._context.run_id(ask.run), ask.version

    # Steps

    def note_removal(self) -> None:
        """Have its present ranks leave, also those that have yet to get any of the set."""
        self._to_leave = {rank.instance for local in self.locals.values() for rank in local.ranks}

    def advance(self, now: float) -> None:
        self.alarm = math.inf
        self._list_ranks()
        # A sidecar that has died keeps its session for a while after its successor has the ranks.
        current = (self.locals[record.session] for record in self.records.values())
        self.driver = next((local.driver for local in current if local.HasField("driver")), None)
        self.serving = self._find_serving()
        self.removed = self._has_removed_set()
        if self.removed:
            self._stand_down(now)
            return
        self._check_places()
        # Also while others are away: a rank that took a decision twice would count its calls anew.
        self.owed -= {rank.instance for rank in self.ranks if rank.taken.turn >= self.decision.turn}
        if self.whole:
            self._seen_whole = True
            self._recover(now)
            self._clear_owed()
            self._clear_owed_after_driver(now)
            if not self._engaged:
                self._choose_target(now)
                self._check_places()
        self._check_base()
        for rank in self._asking():
            if (answer := self._answer(rank, now)) is not None:
                answer.serial = rank.ask.serial
                self.answers[rank.instance] = answer
        driver = self.driver
        if driver is not None and driver.asking and self.due:
            self._decide(NEXT_CALL, now)
        self._update_readiness(now)

    def _list_ranks(self) -> None:
        """List the ranks. Where two receivers claim one, the later replaces the earlier."""
        present = [
            RankRecord(session, r) for session, local in self.locals.items() for r in local.ranks
        ]
        self._arrivals = {
            name: self._arrivals.get(name) or next(self._counter) + 1
            for name in (record.state.instance for record in present)
        }
        present.sort(key=lambda record: self._arrivals[record.state.instance])
        self.world_size = present[-1].state.world_size if present else 0
        self.records = {s.state.rank: s for s in present if s.state.world_size == self.world_size}
        self.ranks = [record.state for record in self.records.values()]
        listed = {rank.instance for rank in self.ranks}
        self.answers = {name: a for name, a in self.answers.items() if name in listed}
        replaced = RefitError(
            f"Another receiver has registered for this rank of the group {self.name}. "
            "Give each replica a group of its own."
        )
        for record in present:
            if record.state.instance not in listed and record.state.ask.serial:
                answer = Answer(serial=record.state.ask.serial, failure=to_failure(replaced))
                self.answers[record.state.instance] = answer

    def _has_removed_set(self) -> bool:
        ledger = self._context.ledger
        if not ledger.removal.revision:
            return False
        ranks = [rank for local in self.locals.values() for rank in local.ranks]
        commits = [local.commit for local in self.locals.values()]
        commits += [each for rank in ranks for each in (rank.holds, rank.ready, rank.taken.commit)]
        is_old = any(rank.instance in self._to_leave for rank in ranks)
        return is_old or any(map(ledger.was_removed, commits))

    def _stand_down(self, now: float) -> None:
        """Take no version, and fail every call. Its ranks come back as new ones, if at all."""
        self.target = self.awaited = self._refusal = None
        self.owed, self.awaits_base = set(), False
        failure = to_failure(removal_of(self._context.name))
        for rank in self._asking():
            self.answers[rank.instance] = Answer(serial=rank.ask.serial, failure=failure)
        self._update_readiness(now)

    def _check_places(self) -> None:
        at = self.target.key if self.target and self.whole else None
        all_ready = at is not None and all(key(rank.ready) == at for rank in self.ranks)
        lacking = [rank.unplaced for rank in self.ranks]
        self._refusal = unplaced.refusal(lacking) if all_ready else None

    def _check_base(self) -> None:
        """Hold an adapter back until its base has come. A plugin compares them only in a pause."""
        if (host := self._context.host_of(self.name)) is None:
            self.awaits_base = False
            return
        self.awaits_base = not host.has_weights or (host.serving is None and host.is_taking)

    def _find_serving(self) -> Entry | None:
        return self._context.ledger.find(self.ranks[0].holds) if self._has_one_version() else None

    def _has_one_version(self) -> bool:
        if not self.whole or len({key(rank.holds) for rank in self.ranks}) > 1:
            return False
        # Until the driver has finished, the engine's caches may still be the old version's.
        driver = self.driver
        return not (driver and any(r.taken.turn > driver.finished_turn for r in self.ranks))

    def _recover(self, now: float) -> None:
        """Take up a decision of an earlier rendezvous that only some ranks have heard."""
        last = max((rank.taken for rank in self.ranks), key=lambda taken: taken.turn)
        if last.turn > self.decision.turn:
            self.decision, self._decided_at = copy(last), now
            self.owed = {r.instance for r in self.ranks if r.taken.turn == last.turn - 1}
            # A driver that has paused since then did so for a later one, which its agent remembers.
            driver = self.driver
            moved_on = driver is not None and driver.busy and driver.finished_turn >= last.turn
            entry = None if moved_on else self._context.ledger.find(last.commit)
            if entry and self._may_finish(entry):
                self._set_target(entry, now)

    def _may_finish(self, entry: Entry) -> bool:
        """Tell whether a rank's word that it was decided on may make a commit the target.

        Anybody with the token to read can pose as a rank. So a held target gives way only to what
        all ranks have staged already, also those that another has registered in the place of.
        """
        present = (rank for local in self.locals.values() for rank in local.ranks)
        return not self._context.held or all(has_staged(rank, entry.key) for rank in present)

    def _clear_owed(self) -> None:
        """Release each rank that has installed, left, or lost what it would install."""
        at = key(self.decision.commit)
        self.owed &= {
            rank.instance
            for rank in self.ranks
            if rank.taken.turn < self.decision.turn
            and key(rank.ready) == at
            and not _wants_another(rank, self.decision.commit)
        }

    def _clear_owed_after_driver(self, now: float) -> None:
        """Release all ranks once the driver has finished: it does not call a failed rank again."""
        driver = self.driver
        if not self.owed or driver is None or driver.finished_turn < self.decision.turn:
            self._driven_at = None
            return
        self._driven_at = self._driven_at or now
        # Its agent's word that it did take the decision up may still be on its way.
        if not self._before(self._driven_at + LEASE_SECONDS, now):
            self.owed = set()

    def _choose_target(self, now: float) -> None:
        asked = self._resolve(self._lowest_ask())
        wanted, self.awaited = asked or self.released, None
        if self.staged and self._hold_until is None:
            # Kept for as long as it took, so that an engine which looks now and then finds a
            # version at least half the time, however fast new ones come.
            self._hold_until = now + (now - self._target_since)
        if wanted is None or wanted is self.target:
            return
        if not self._context.readable(wanted):
            self.awaited = wanted if self._context.available(wanted) else None
            if self.awaited or self.target is not None:
                return
        if asked is None and self._worth_finishing(wanted, now):
            return
        self._set_target(wanted, now)

    def _set_target(self, target: Entry, now: float) -> None:
        self.target, self._target_since, self._hold_until = target, now, None
        self.aim, self._told_of_refusal = self.aim + 1, set()

    def _worth_finishing(self, wanted: Entry, now: float) -> bool:
        target = self.target
        if target is None or target is self.serving or self.fetch_failure() or self._unreadable:
            return False
        if self._context.held or target.key[0] != wanted.key[0] or target.key > wanted.key:
            return False
        if self._hold_until is None:
            until = self._target_since + timeout_of(self._context.policy)
            return self._context.readable(target) and self._before(until, now)
        return self._before(self._hold_until, now)

    def _resolve(self, ask: Ask | None) -> Entry | None:
        """Find the commit that a caller means, if the trigger has let it through."""
        released = self.released
        if ask is None or released is None:
            return None
        entry = self._context.ledger.entries.get(self._meant_by(ask))
        if entry is None or entry.revision > released.revision:
            return None
        held_elsewhere = self._context.held and entry is not released
        return None if held_elsewhere else entry

    def _answer(self, rank: RankState, now: float) -> Answer | None:
        """Answer a rank's ask, or return None to leave the caller waiting."""
        if rank.ask.HasField("version"):
            if rank.instance not in self.owed and self.whole:
                if failure := self._lasting_failure(rank.ask, now):
                    return Answer(failure=failure)
                if self.target and self.target is self._resolve(rank.ask):
                    self._decide(rank.ask.call, now)
            return Answer(decision=self.decision) if rank.instance in self.owed else None

        if not self._seen_whole:
            return None  # The missing ranks may have heard a decision of an earlier rendezvous.
        if self._refusal and rank.instance not in self._told_of_refusal | self.owed:
            self._told_of_refusal.add(rank.instance)
            return Answer(failure=self._refusal)
        # The first call that no other rank has returned from. One that is asking is still in its.
        asking = self._asking()
        calls = (r.ask.call if r in asking else r.next_call for r in self.ranks if r is not rank)
        first = max([self._first_open_call, *calls])
        if self.due and (rank.ask.call >= first or not self._in_step):
            self._decide(rank.ask.call, now)
        if rank.instance in self.owed:
            return Answer(decision=self.decision if rank.ask.call >= self.decision.call else None)
        self._first_open_call = max(self._first_open_call, rank.ask.call + 1)
        return Answer()

    @property
    def _in_step(self) -> bool:
        """Whether the ranks count their calls from the same decision."""
        return len({rank.taken.turn for rank in self.ranks}) == 1

    def _lasting_failure(self, ask: Ask, now: float) -> Failure | None:
        context, at, version = self._context, self._meant_by(ask), ask.version
        entry = context.ledger.entries.get(at)
        if entry is None and (refusal := context.refusal(at)):
            return refusal
        if entry is not None and context.may_return(entry):
            self._missing_since = None
            return None
        targeted = entry is not None and entry is self.target
        if entry is not None and targeted and (failure := self.fetch_failure()):
            passing = failure[1].reason in _NO_HOLDER and context.has_every_tile(entry)
            return None if passing else failure[1]
        in_hand = targeted and self.staged and not self.direct
        passed = context.ledger.has_passed(at)
        if context.settling or in_hand or (context.available(entry) if entry else not passed):
            self._missing_since = None
            return None
        self._missing_since = self._missing_since or now
        if not passed and self._before(self._missing_since + MISSING_SECONDS, now):
            return None
        self._missing_since = None
        cause = "the trainer has moved on" if passed else "its trainer has withdrawn it or is gone"
        return to_failure(VersionGone(f"Nobody holds version {version} any more: {cause}."))

    def _decide(self, call: int, now: float) -> None:
        target, driver = self.target, self.driver
        if target is None or not self.whole or self._ranks_busy or self._unreadable:
            return
        if self._refusal or any(key(rank.ready) != target.key for rank in self.ranks):
            return
        # That rank would not install it, and the replica would be left with two versions.
        if any(_wants_another(r, target.commit) and key(r.holds) != target.key for r in self.ranks):
            return
        # A target can go and come back, and an agent's word from before that no longer holds.
        if any(local.aim != self.aim for local in self.locals.values()):
            return
        if not self._context.take_turn(self):
            return
        turn = max(self.decision.turn, driver.finished_turn if driver else 0) + 1
        # Ranks that count from different decisions have no call in common, so each takes its next.
        call = call if self._in_step else NEXT_CALL
        self.decision = Decision(turn=turn, call=call, commit=target.commit)
        self.owed = {rank.instance for rank in self.ranks}
        self._decided_at, self._first_open_call = now, 0
        self._clear_owed()

    @property
    def _ranks_busy(self) -> bool:
        return bool(self.owed) or any(rank.installing for rank in self.ranks)

    def _update_readiness(self, now: float) -> None:
        """Decide whether it takes traffic. An install that is going well changes nothing."""
        policy, serving, released = self._context.policy, self.serving, self.released
        # The ledger may lack that version, since it takes none from an agent that may only read.
        settled = self._has_one_version() and key(self.ranks[0].holds) is not None
        if settled and released:
            held = serving.commit if serving else self.ranks[0].holds
            self.lag = max(released.commit.revision - held.revision, 0)
        in_time = self.busy and self._before(self._decided_at + timeout_of(policy), now)
        self.installing_in_time = in_time and self.whole and not self.install_failure()
        holds = self.whole and all(key(rank.holds) for rank in self.ranks)
        fresh = not policy.HasField("max_version_lag") or self.lag <= policy.max_version_lag
        steady = settled or (self.ready and in_time)
        self.ready = holds and fresh and steady and not self._stopped

    def _before(self, moment: float, now: float) -> bool:
        if now < moment:
            self.alarm = min(self.alarm, moment)
        return now < moment


def _wants_another(rank: RankState, commit: Commit) -> bool:
    return rank.ask.HasField("version") and not asks_for(rank.ask, commit)

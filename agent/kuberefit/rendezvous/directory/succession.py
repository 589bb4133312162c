"""Decides which of a weight set's runs may commit.

The run that made the newest commit keeps the set while all its ranks are there. A newcomer waits
until that run has either lost a rank, or has shown that it is alive, and is then admitted or
refused. So a trainer that restarts needs no argument, even if its old node has only fallen silent.
Nor does one whose old pod is being deleted, and has yet to end.

A trainer that begins a new run to send tensors uncast is no newcomer. That run is called an heir.
"""

import logging
import math
from typing import TypeVar

from kuberefit.errors import RefitError
from kuberefit.net.protocol import DEFAULT_NAME, HEARTBEAT_SECONDS, Key, removal_of, to_failure
from kuberefit.rendezvous.directory.ledger import HISTORY, Ledger
from kuberefit.rendezvous.directory.order import Source
from kuberefit.rendezvous.directory.runs import Run, Runs
from kuberefit.rendezvous.directory.session import Session
from kuberefit.v1.fleet_pb2 import Failure, TrainerWarning

log = logging.getLogger(__name__)

T = TypeVar("T")

# A trainer that has just ended can still be heard for a moment, so only a later word shows life.
GRACE_SECONDS = HEARTBEAT_SECONDS
# How often it looks whether that word has come.
LOOK_SECONDS = 0.25
# How long a trainer keeps its set when a stream has broken. It covers a sidecar's restart.
RETURN_SECONDS = 5.0


class Succession:
    """Admits, refuses and replaces one weight set's runs."""

    def __init__(self, weight_set: str, runs: Runs, ledger: Ledger) -> None:
        self._weight_set, self._runs, self._ledger = weight_set, runs, ledger
        self._removal = to_failure(removal_of(weight_set))
        # By id, the last runs that were dismissed. Their ranks may be away, and come back.
        self._dismissed: dict[str, Failure] = {}
        # By id, the last runs that had yet to commit, each with the newest commit that it has seen.
        self._seen: dict[str, Key] = {}
        # The first run of the trainer that was last let in.
        self._admitted = ""
        # A newcomer that is refused soon leaves, so the status tells of it until the next commit.
        self.warning: TrainerWarning | None = None
        # The run that had the set when a stream of its broke, and until when it may be back.
        self._away = "", -math.inf
        # When review() has to run again even if nothing happens.
        self.alarm = math.inf

    def may_commit(self, run: Run) -> bool:
        held_up = run.dismissal or run.contested
        return bool(run.id) and not held_up and not self._ledger.has_replaced(run.id)

    def dismissal(self, run_id: str) -> Failure | None:
        """Return why that run commits nothing more, if it does not."""
        if run := self._runs.by_id.get(run_id):
            return run.dismissal
        replaced = self._replaced() if self._ledger.has_replaced(run_id) else None
        return self._dismissed.get(run_id) or self._removed(run_id) or replaced

    def is_removed(self, run: Run | None) -> bool:
        return run is not None and run.dismissal == self._removal

    def dismiss_all(self) -> None:
        """End every run, since the set is being removed."""
        self.warning = None
        for run in (*self._runs.by_id.values(), *self._runs.forming.values()):
            self._dismiss(run, self._removal)

    def newest(self) -> Run | None:
        """Find the run that version numbers refer to, unless it has committed and has gone."""
        runs, committed = self._runs, self._ledger.latest_run
        candidates = [*reversed(runs.forming.values()), *reversed(runs.by_id.values())]
        newcomers = [run for run in candidates if self._is_coming(run)]
        going = next((run for run in newcomers if not run.aborted), None)
        return going or (runs.by_id.get(committed) if committed else next(iter(newcomers), None))

    def run_id(self, name: str = "") -> str:
        """Return the id of the last run of that name, or of the newest, once it has formed."""
        if not name:
            run = self.newest()
            return run.id if run else self._ledger.latest_run
        forming = (run for run in self._runs.forming.values() if run.attached)
        for run in (*forming, *reversed(self._runs.by_id.values())):
            if run.label == name and self._is_coming(run) and not run.aborted:
                return run.id
        commits = (entry.commit for entry in reversed(self._ledger.entries.values()))
        dismissed = (run.id for run in self._runs.by_id.values() if run.label == name)
        return next((c.run_id for c in commits if c.run == name), None) or next(dismissed, "")

    def review(self, now: float, settling: bool) -> bool:
        """Look at every run. Return whether that has changed the order of the commits."""
        reordered, self.alarm = not settling and self._defend_live_run(), math.inf
        ledger, runs = self._ledger, self._runs
        owner = runs.by_id.get(ledger.latest_run)
        every = [*runs.by_id.values(), *runs.forming.values()]
        heirs = list(filter(self._is_heir, every))
        rivals = [run for run in (owner, *heirs) if run and run.live]
        # Ranks of the run that has the set may be back in a moment.
        ended = owner is not None and owner.attached < len(owner.members)
        away = self._away[0] == ledger.latest_run and now < self._away[1]
        unsure = (settling or away) and ledger.latest is not None and not ended
        unsure |= any(self._is_gathering(heir, every) for heir in heirs)
        for run in every:
            if run.dismissal:
                continue
            removed = self._removed(run.id, *run.asked.earlier_runs)
            if why := removed or self._dismissed.get(run.id) or self._outdated(run):
                self._dismiss(run, why)
            elif ledger.knows(run.id):
                self._contest(run, None)
            else:
                if run in heirs:
                    strangers = [r for r in rivals if not (r in heirs or run.continues(r))]
                    self._judge(run, strangers, False, now)
                else:
                    self._judge(run, rivals, unsure, now)
                if run.live and self.may_commit(run):
                    rivals.append(run)
                    self._admitted = run.first_id
                if run.id and ledger.latest:
                    _remember(self._seen, run.id, ledger.latest.key)
        return reordered

    def note_leaving(self, session: Session, instance: str) -> None:
        """Note a rank that is about to be dropped. If its stream broke, it may still be alive."""
        member = self._runs.members.get(instance)
        if member is None or member.session is not session or (run := member.run) is None:
            return
        if run.id != self._ledger.latest_run:
            return
        if member.state.detached or not session.ended:
            self._away = "", -math.inf
        elif run.live:
            self._away = run.id, session.heard + RETURN_SECONDS

    def note_commit(self, run: Run, first: bool) -> None:
        """Note that a run has committed. With its `first` commit, it replaces all before it."""
        self.warning = None
        if first:
            self._admitted = run.first_id
        for earlier in list(self._runs.by_id.values()) if first else ():
            if earlier is run:
                break
            # A newcomer that was waiting for this very trainer is yet to be told why it is refused.
            if not (earlier.dismissal or (earlier.contested and run.asked.earlier_runs)):
                self._dismiss(earlier, self._replaced())

    def _removed(self, *run_ids: str) -> Failure | None:
        removed = self._ledger.removal.run_ids
        return self._removal if any(each in removed for each in run_ids) else None

    def _is_coming(self, run: Run) -> bool:
        """Tell whether it is about to take the set. A push on trial has changed nothing yet."""
        on_trial = run.asked.trial and self._ledger.latest is not None
        return not (run.dismissal or on_trial or self._ledger.knows(run.id) or run.contested)

    def _is_heir(self, run: Run) -> bool:
        earlier, ledger = run.asked.earlier_runs, self._ledger
        if not earlier or run.dismissal or ledger.knows(run.id):
            return False
        return run.first_id == self._admitted or ledger.latest_run in earlier

    def _is_gathering(self, heir: Run, every: list[Run]) -> bool:
        """Tell whether all its trainer's ranks are there, and some have yet to come over to it."""
        attached = sum(run.attached for run in every if heir.continues(run))
        return not heir.live and attached >= heir.world_size

    def _has_live_owner(self) -> bool:
        owner = self._runs.by_id.get(self._ledger.latest_run)
        return owner is not None and owner.live

    def _defend_live_run(self) -> bool:
        """Put a live trainer's commits behind those that a store has brought from elsewhere."""
        if self._has_live_owner():
            return False
        behind = (run for run in self._runs.by_id.values() if self._ledger.has_replaced(run.id))
        return any(run.live and self._ledger.put_last(run.id) for run in behind)

    def _outdated(self, run: Run) -> Failure | None:
        """Tell a run that a later one has committed."""
        ledger, latest = self._ledger, self._ledger.latest
        if latest is None or run.id == latest.commit.run_id:
            return None
        if ledger.knows(run.id):
            # If the later one was only found, this one prevails should all its ranks come back.
            committed = ledger.latest_committed
            newest = max(e.revision for e in ledger.entries.values() if e.key[0] == run.id)
            certain = self._has_live_owner() or (committed and committed.revision > newest)
            return self._replaced() if certain else None
        ended = next(filter(None, map(self._dismissed.get, run.asked.earlier_runs)), None)
        if ended and not self._is_heir(run):
            return ended
        left_over = run.returned and not run.attached and latest.source is Source.MADE
        return self._replaced() if left_over and self._was_overtaken(run, latest.key) else None

    def _was_overtaken(self, run: Run, latest: Key) -> bool:
        """Tell whether that commit was made while the run was away, and is not its to replace."""
        if (seen := self._seen.get(run.id)) is None:
            return True
        return seen[0] != latest[0] if run.asked.replace else seen != latest

    def _judge(self, run: Run, rivals: list[Run], unsure: bool, now: float) -> None:
        rivals = [rival for rival in rivals if not rival.terminating]
        if run.asked.replace or not (rivals or unsure):
            self._contest(run, None)
            return
        since = now if run.contested_since is None else run.contested_since
        self._contest(run, since)
        for rival in rivals:
            if min(m.session.heard for m in rival.members.values()) >= since + GRACE_SECONDS:
                self._refuse(run, rival)
                return
        self.alarm = now + LOOK_SECONDS

    def _contest(self, run: Run, since: float | None) -> None:
        if since != run.contested_since:
            run.contested_since = since
            run.wake()

    def _refuse(self, run: Run, rival: Run) -> None:
        where = rival.members[0].session.label(f"the run {rival.label}")
        message = (
            f"The weight set {self._weight_set or DEFAULT_NAME} has a live trainer, {where}. Give "
            "another model a name= of its own, or a push a --name. To take the set over and end "
            "that run, pass replace=True, or --replace to a push."
        )
        log.warning("Refused a second trainer. %s", message)
        self.warning = TrainerWarning(reason="NewcomerRefused", message=message)
        self._dismiss(run, to_failure(RefitError(message)))

    def _replaced(self) -> Failure:
        latest = self._ledger.latest
        return to_failure(
            RefitError(
                f"A newer run, {latest.commit.run if latest else ''}, has replaced this one, whose "
                "versions reach no engine any more. To take the weight set back, make a new "
                "Publisher on every rank, with replace=True if that run is still alive."
            )
        )

    def _dismiss(self, run: Run, why: Failure) -> None:
        self._runs.dismiss(run, why)
        if run.id:
            _remember(self._dismissed, run.id, why)


def _remember(recent: dict[str, T], run_id: str, value: T) -> None:
    recent[run_id] = value
    if len(recent) > HISTORY:
        del recent[next(iter(recent))]

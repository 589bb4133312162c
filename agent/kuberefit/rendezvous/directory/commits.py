"""Takes each version that all of a run's ranks hold through its checks, and then to the ledger.

The layouts never come here, so the agent of the run's rank 0 is asked to prove that they leave no
gap, and that the ranks' copies of a shard agree. A push must then pass a trial by the replicas.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from kuberefit.net.protocol import LEASE_SECONDS, key, some
from kuberefit.rendezvous.directory import unplaced
from kuberefit.rendezvous.directory.ledger import Ledger
from kuberefit.rendezvous.directory.order import Entry
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.runs import Run
from kuberefit.rendezvous.directory.succession import Succession
from kuberefit.v1.fleet_pb2 import Failure, TrainerWarning
from kuberefit.v1.rendezvous_pb2 import Proof


class Trial:
    """Collects the live replicas' verdicts on a version that is not committed yet."""

    def __init__(self, run: Run, draft: Entry, replicas: Iterable[Replica]) -> None:
        self.run, self.draft = run, draft
        # The replicas that have yet to answer, each with what keeps it from that, if it has said.
        self._awaited: dict[str, str] = {}
        # Until when it waits for each of those that has lost a rank, and may be back to refuse.
        self.deadlines: dict[str, float] = {}
        self.failure: Failure | None = None
        for replica in replicas:
            self.note(replica, 0)

    @property
    def over(self) -> bool:
        return bool(self.failure) or not self._awaited

    @property
    def waiting_for(self) -> str:
        late = some(f"{name} ({why})" if why else name for name, why in self._awaited.items())
        return f"replica {late} to try the version" if late else "agents to rejoin the rendezvous"

    def give_up(self, now: float) -> None:
        for name in [name for name, deadline in self.deadlines.items() if deadline <= now]:
            del self.deadlines[name], self._awaited[name]

    def note(self, replica: Replica, now: float) -> None:
        if not replica.whole:
            if replica.name in self._awaited:
                self.deadlines.setdefault(replica.name, now + LEASE_SECONDS)
            return
        self._awaited.pop(replica.name, None)
        self.deadlines.pop(replica.name, None)
        sessions = dict.fromkeys(record.session for record in replica.records.values())
        lacking = []
        for verdict in (replica.locals[session].verdict for session in sessions):
            failure = verdict.failure
            if key(verdict.commit) != self.draft.key:
                self._awaited.setdefault(replica.name, "")
            elif failure.transient:
                self._awaited[replica.name] = failure.message
            elif failure.reason:
                self._fail(replica, failure)
            else:
                lacking += [rank.spans for rank in verdict.unplaced]
        if len(lacking) >= replica.world_size and (refusal := unplaced.refusal(lacking)):
            self._fail(replica, refusal)

    def _fail(self, replica: Replica, failure: Failure) -> None:
        message = f"Replica {replica.name}: {failure.message}"
        self.failure = self.failure or Failure(reason=failure.reason, message=message)


class Committer:
    """Commits or refuses one weight set's versions, each run's in their order."""

    def __init__(
        self, ledger: Ledger, succession: Succession, replicas: dict[str, Replica]
    ) -> None:
        self._ledger, self._succession, self._replicas = ledger, succession, replicas
        # The last manifest that was proved to have no gap and no copies.
        self._proved = ""
        # For each run, the version that waits for a proof.
        self.unproved: WeakKeyDictionary[Run, Entry] = WeakKeyDictionary()
        # Pushes are tried one at a time.
        self.trial: Trial | None = None

    def advance(self, runs: Iterable[Run], settling: bool) -> bool:
        """Commit what can be. Return whether that has changed the ledger or the trial."""
        before, changed = self.trial, False
        if before and not self._is_open(before.run, before.draft.commit.version):
            self.trial = None
        for run in runs:
            unproved = self.unproved.get(run)
            changed |= self._advance(run, settling)
            if self.unproved.get(run) is not unproved:
                run.wake()
        return changed or self.trial is not before

    def _is_open(self, run: Run, version: int) -> bool:
        at, ledger = (run.id, version), self._ledger
        closed = at in ledger.entries or at in ledger.refusals or ledger.has_passed(at)
        return not closed and run.holds(version) and self._succession.may_commit(run)

    def _advance(self, run: Run, settling: bool) -> bool:
        ledger, waiting = self._ledger, self.unproved.pop(run, None)
        changed = self._use_up_refused_numbers(run)
        for version in run.versions():
            if (entry := ledger.entries.get((run.id, version))) and entry.digests is None:
                draft, changed = ledger.draft(run, version), True
                entry.manifest, entry.digests = draft.manifest, draft.digests
            if not self._is_open(run, version):
                continue
            draft = self._draft(run, version, waiting)
            verdict = self._proof(run.members[0].state.proof, draft)
            if verdict is None:
                self.unproved[run] = draft
            elif not verdict.reason and run.asked.trial:
                verdict = self._try(run, draft, settling)
            if verdict is None:
                break
            self._conclude(run, draft, verdict)
            changed = True
        return changed

    def _use_up_refused_numbers(self, run: Run) -> bool:
        """Refuse for good what one rank has refused. The others may keep that attempt's shards."""
        ledger, changed = self._ledger, False
        for refusal in run.refusals.values() if run.world_size > 1 else ():
            at = run.id, refusal.version
            if at not in ledger.refusals and at not in ledger.entries:
                ledger.refuse(at, refusal.failure)
                changed = True
        return changed

    def _draft(self, run: Run, version: int, waiting: Entry | None) -> Entry:
        draft = self._ledger.draft(run, version)
        return waiting if waiting and waiting.commit == draft.commit else draft

    def _proof(self, proof: Proof, draft: Entry) -> Failure | None:
        """Return what the proof says of a version: an empty Failure to pass it, or None."""
        commit = draft.commit
        if commit.manifest == self._proved:
            return Failure()
        fits = proof.manifest == commit.manifest
        fits &= not proof.has_copies or proof.digests == commit.digests
        if not fits or proof.failure.transient:
            return None
        if not (proof.has_copies or proof.failure.reason):
            self._proved = commit.manifest
        return proof.failure

    def _try(self, run: Run, draft: Entry, settling: bool) -> Failure | None:
        """Return what the replicas say of a version: an empty Failure to pass it, or None."""
        trial = self.trial = self.trial or Trial(run, draft, self._replicas.values())
        if trial.run is not run or not trial.over or settling:
            return None
        self.trial = None
        if trial.failure:
            warning = TrainerWarning(reason="NewcomerRefused")
            warning.message = f"A push has failed its trial. {trial.failure.message}"
            self._succession.warning = warning
        return trial.failure or Failure()

    def _conclude(self, run: Run, draft: Entry, verdict: Failure) -> None:
        if verdict.reason:
            self._ledger.refuse(draft.key, verdict)
            return
        first = not self._ledger.knows(run.id)
        self._ledger.commit(draft)
        self._succession.note_commit(run, first)

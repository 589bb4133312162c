"""The directory as observers see it: the fleet, and whether a wait is over."""

from kuberefit.errors import RefitError
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.explain import next_commit, next_step, some
from kuberefit.rendezvous.directory.ledger import Entry
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.runs import Member
from kuberefit.v1 import fleet_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import WaitRequest, WaitResponse
from kuberefit.wire.protocol import LASTING, Key, copy, to_failure


def fleet(directory: Directory) -> pb.Fleet:
    ledger, run = directory.ledger, directory.runs.newest
    last = (run.id, max(run.versions(), default=0)) if run else ("", 0)
    return pb.Fleet(
        latest=ledger.latest.commit if ledger.latest else None,
        retained=[entry.commit for entry in ledger.entries.values() if directory.available(entry)],
        run=(run.name or run.id) if run else "",
        trainers=[_trainer(run.members[rank]) for rank in sorted(run.members)] if run else [],
        replicas=[_replica(r, directory) for _, r in sorted(directory.replicas.items())],
        pods=sorted({session.pod for session in directory.sessions.values() if session.pod}),
        refusal=ledger.refusals.get(last),
        waiting_for=next_commit(directory.runs),
        settling=directory.settling,
    )


def _trainer(member: Member) -> pb.Trainer:
    state = member.state
    return pb.Trainer(
        pod=member.session.pod,
        rank=state.rank,
        world_size=state.world_size,
        version=max((snapshot.version for snapshot in state.snapshots), default=None),
        attached=not state.detached,
        failure=state.failure if state.failure.reason else None,
    )


def _replica(replica: Replica, directory: Directory) -> pb.Replica:
    serving, failure = replica.serving, replica.stage_failure() or replica.install_failure()
    return pb.Replica(
        name=replica.name,
        pods=sorted({session.pod for session in replica.stages if session.pod}),
        ranks=len(replica.seats),
        world_size=replica.world_size,
        state=pb.REPLICA_STATE_FAILED if failure else _state(replica),
        serving=serving.commit if serving else None,
        target=replica.target.commit if replica.target else None,
        ready=replica.ready,
        pulled_bytes=sum(stage.pulled_bytes for stage in replica.stages.values()),
        total_bytes=sum(stage.total_bytes for stage in replica.stages.values()),
        last_refit=last_refit(replica),
        failure=failure[1] if failure else None,
        failed_pod=failure[0].pod if failure else "",
        waiting_for=next_step(replica, directory.turns),
    )


def _state(replica: Replica) -> pb.ReplicaState:
    if not replica.whole:
        return pb.REPLICA_STATE_FORMING
    if replica.busy:
        return pb.REPLICA_STATE_INSTALLING
    if replica.target is None or replica.target is replica.serving:
        return pb.REPLICA_STATE_SERVING if replica.serving else pb.REPLICA_STATE_WAITING
    return pb.REPLICA_STATE_STAGED if replica.staged else pb.REPLICA_STATE_PULLING


def last_refit(replica: Replica) -> pb.Refit | None:
    refits = [rank.last_refit for rank in replica.ranks if rank.HasField("last_refit")]
    if not refits:
        return None
    # The ranks of one pod share a pull.
    pulls = [stage.ranks[0].last_refit for stage in replica.stages.values()]
    driver = replica.driver
    total = copy(max(refits, key=lambda refit: (refit.commit.revision, refit.seconds)))
    total.needed_bytes = sum(refit.needed_bytes for refit in refits)
    total.wire_bytes = sum(pull.wire_bytes for pull in pulls)
    total.trainer_bytes = sum(pull.trainer_bytes for pull in pulls)
    total.pause_seconds = max(
        driver.pause_seconds if driver else 0, *(r.pause_seconds for r in refits)
    )
    return total


def progress(directory: Directory, request: WaitRequest) -> WaitResponse:
    run_id = directory.newest_run
    if request.publisher:
        member = directory.runs.members.get(request.publisher)
        run_id = member.run.id if member and member.run else ""
    at, ledger = (run_id, request.version), directory.ledger
    if at in ledger.refusals:
        return WaitResponse(failure=ledger.refusals[at])
    if run_id and ledger.latest and ledger.latest.key[0] > run_id:
        return WaitResponse(failure=to_failure(RefitError("A newer run has replaced this one.")))
    entry = next((e for e in ledger.entries.values() if _reaches(e, at)), None)
    if entry is None:
        run = directory.runs.by_id.get(run_id)
        for member in run.members.values() if run else ():
            if member.state.failure.reason:
                return WaitResponse(failure=member.state.failure)
        cause = next_commit(directory.runs) or f"the trainer to publish version {request.version}"
        return WaitResponse(waiting_for=cause)

    live = [replica for replica in directory.replicas.values() if replica.whole]
    staged = request.state == "staged"
    late = [
        replica
        for replica in live
        if not _reaches(replica.serving, at)
        and not (staged and replica.staged and _reaches(replica.target, at))
    ]
    response = WaitResponse(
        commit=entry.commit,
        serving=sorted(replica.name for replica in live if _reaches(replica.serving, at)),
        dropped=sorted(
            n for n, last in directory.departed.items() if last >= entry.commit.revision - 1
        ),
    )
    if request.state == "committed":
        response.reached = True
    elif late:
        _blame(response, late, at, directory)
    elif len(live) < request.min_replicas:
        response.waiting_for = f"{request.min_replicas} replicas, of which {len(live)} are there"
    elif directory.settling:
        response.waiting_for = "agents to rejoin the restarted rendezvous"
    else:
        response.reached = True
    return response


def _blame(response: WaitResponse, late: list[Replica], at: Key, directory: Directory) -> None:
    for replica in late:
        failure = replica.stage_failure()
        if failure and failure[1].reason in LASTING and _reaches(replica.target, at):
            response.failure.reason = failure[1].reason
            response.failure.message = f"Replica {replica.name}: {failure[1].message}"
    trigger = "the RefitJob's targetRevision to move"
    response.waiting_for = some(
        f"replica {r.name}, which waits for {next_step(r, directory.turns) or trigger}"
        for r in late
    )


def _reaches(entry: Entry | None, at: Key) -> bool:
    return entry is not None and entry.key[0] == at[0] and entry.key >= at

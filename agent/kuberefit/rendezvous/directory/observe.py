"""Reports the directory to observers: the fleet, and whether a wait is over."""

from collections.abc import Iterable
from functools import partial

from kuberefit.net.protocol import (
    DEFAULT_SET,
    Key,
    needs_remedy,
    pin_of,
    some,
    target_of,
)
from kuberefit.rendezvous import location
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.explain import BASE, next_commit, next_step, warning, why_held
from kuberefit.rendezvous.directory.order import Entry
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.runs import Member
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.rendezvous.location import Location
from kuberefit.v1 import fleet_pb2 as pb
from kuberefit.v1.rendezvous_pb2 import StoreFailure, WaitRequest, WaitResponse


def fleet(directory: Directory, names: Iterable[str] | None = None) -> pb.Fleet:
    """Describe the job. Of the weight sets beside the default, it has those in `names`, or all."""
    whole = _fleet(directory.sets[DEFAULT_SET])
    whole.pods.extend(sorted({each.pod for each in directory.sessions.values() if each.pod}))
    whole.spec_problem = directory.spec_problem
    for name in directory.sets if names is None else names:
        if name != DEFAULT_SET and (weights := directory.sets.get(name)) and weights.is_listed:
            whole.weight_sets[name].CopyFrom(_fleet(weights))
    whole.removed.update(directory.removals.of_targets(directory.policy))
    return whole


def add_history(whole: pb.Fleet, directory: Directory) -> None:
    for name, each in {DEFAULT_SET: whole, **whole.weight_sets}.items():
        each.history.extend(directory.sets[name].history.refits(directory.clock()))


def _fleet(weights: WeightSet) -> pb.Fleet:
    ledger, run = weights.ledger, weights.succession.newest()
    refused = [*run.versions()[-1:], *(r.version for r in run.refusals.values())] if run else []
    trainers = {member.session.location for member in run.members.values()} if run else set()
    pin = pin_of(weights.policy, weights.name)
    return pb.Fleet(
        latest=ledger.latest.commit if ledger.latest else None,
        retained=[entry.commit for entry in ledger.entries.values() if weights.available(entry)],
        run=run.label if run else "",
        trainers=[_trainer(run.members[rank]) for rank in sorted(run.members)] if run else [],
        replicas=[_replica(r, weights, trainers) for _, r in sorted(weights.replicas.items())],
        refusal=weights.refusal((run.id, max(refused))) if run and refused else None,
        warning=warning(weights),
        waiting_for=next_commit(weights),
        settling=weights.settling,
        stores=[_store(session, weights) for session in weights.stores.contents],
        expected=_hosts_yet_to_register(weights),
        pin_revision=pin,
        suspended=weights.held and not pin,
        changed_share=ledger.latest.changed_share if ledger.latest else None,
        renumbered={number: entry.commit for number, entry in ledger.renumbered.items()},
    )


def _store(session: Session, weights: WeightSet) -> pb.Store:
    general, ledger = session.general.store, weights.ledger
    contents = weights.stores.contents[session]
    stored = (entry for at, entry in ledger.entries.items() if at in contents.stored)
    failed, latest = _store_failure(session, weights), ledger.latest
    refusals = [general.refusal, *session.refused.values(), general.outage]
    return pb.Store(
        pod=session.pod,
        revisions=[entry.revision for entry in stored],
        behind=bool(weights.yet_to_store(session)),
        failure=failed.failure if failed else next((r for r in refusals if r.reason), None),
        failed_on_latest=bool(failed and latest and ledger.find(failed.commit) is latest),
        damage=general.damage,
        follows=general.follows,
        remote=session.store_state(weights.name).remote,
        transfer=general.transfer if general.transfer.activity else None,
    )


def _store_failure(session: Session, weights: WeightSet) -> StoreFailure | None:
    return next(iter(session.store_state(weights.name).failures), None)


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


def _replica(replica: Replica, weights: WeightSet, trainers: set[Location]) -> pb.Replica:
    serving, failure = replica.serving, replica.fetch_failure() or replica.install_failure()
    host = weights.host_of(replica.name)
    baseless = host is not None and not host.has_weights
    return pb.Replica(
        name=replica.name,
        weight_set=weights.name,
        pods=sorted({session.pod for session in replica.locals if session.pod}),
        ranks=len(replica.records),
        world_size=replica.world_size,
        state=pb.REPLICA_STATE_FAILED if failure else _state(replica),
        serving=serving.commit if serving else None,
        target=replica.target.commit if replica.target else None,
        ready=replica.ready and not baseless,
        pulled_bytes=sum(local.pulled_bytes for local in replica.locals.values()),
        total_bytes=sum(local.total_bytes for local in replica.locals.values()),
        last_refit=replica.last_refit(),
        failure=failure[1] if failure else None,
        failed_pod=failure[0].pod if failure else "",
        waiting_for=next_step(replica, weights.turns)
        or (BASE if baseless else _trigger(replica, weights)),
        links=[_link(session, replica, weights, trainers) for session in replica.locals],
        trigger_problem=_trigger_problem(replica),
        direct=replica.direct,
    )


def _trigger_problem(replica: Replica) -> str:
    return max(session.general.trigger_problem for session in replica.locals)


def _trigger(replica: Replica, weights: WeightSet) -> str:
    """Say what an idle replica waits for, if a RefitJob keeps it from the newest commit."""
    latest = weights.ledger.latest
    if latest is None or replica.released is latest or weights.held:
        return ""
    revision = latest.commit.revision
    if (target := target_of(weights.policy, weights.name)) > revision:
        return f"revision {target}, which nobody holds. Pin a retained one, or publish a new one"
    if target < revision:
        return f"the operator to make revision {revision} the RefitJob's target"
    if problem := _trigger_problem(replica):
        return f"its agent to read the RefitJob: {problem}"
    return f"revision {revision} to reach its agent through the RefitJob's status"


def _link(
    session: Session, replica: Replica, weights: WeightSet, trainers: set[Location]
) -> pb.Link:
    link = pb.Link(pod=session.pod, location=location.encode(session.location))
    if source := weights.relay.source(session, replica.name):
        link.parent, link.parent_pod = source[1], source[0].pod
    holders = [source[0].location] if source else trainers
    farthest = min(holders, key=partial(location.nearness, session.location), default=())
    link.crosses = location.crossed(farthest, session.location)
    pull = replica.locals[session].ranks[0].last_refit
    if seconds := pull.stages.get("pull") or pull.seconds:
        link.bytes_per_second = pull.wire_bytes / seconds
    return link


def _state(replica: Replica) -> pb.ReplicaState:
    if not replica.whole:
        return pb.REPLICA_STATE_FORMING
    if replica.busy:
        return pb.REPLICA_STATE_INSTALLING
    if replica.target is None or replica.target is replica.serving:
        return pb.REPLICA_STATE_SERVING if replica.serving else pb.REPLICA_STATE_WAITING
    return pb.REPLICA_STATE_STAGED if replica.staged else pb.REPLICA_STATE_PULLING


def run_meant(weights: WeightSet, request: WaitRequest) -> str:
    """Return the id of the run that a wait is about. Empty while that run is yet to form."""
    if request.run or not request.publisher:
        return weights.run_id(request.run)
    member = weights.runs.members.get(request.publisher)
    return member.run.id if member and member.run else ""


def progress(weights: WeightSet, request: WaitRequest, run_id: str) -> WaitResponse:
    at, ledger = (run_id, request.version), weights.ledger
    if refusal := weights.refusal(at):
        return WaitResponse(failure=refusal)
    member = weights.runs.members.get(request.publisher) if not request.run else None
    run = member.run if member else weights.runs.by_id.get(run_id)
    if dismissal := (run and run.dismissal) or weights.succession.dismissal(run_id):
        made = ledger.entries.get(at)
        commit, removed = made.commit if made else None, weights.succession.is_removed(run)
        return WaitResponse(failure=dismissal, commit=commit, removed=removed)
    later = (each for each in ledger.entries.values() if _reaches(each, at))
    entry = ledger.entries.get(at) or next(later, None)
    if request.run and not run_id:
        return WaitResponse(waiting_for=f"all the ranks of the run {request.run} to register")
    if entry is None:
        for each in run.members.values() if run else ():
            if each.state.failure.reason:
                return WaitResponse(failure=each.state.failure)
        cause = next_commit(weights, run) or f"the trainer to publish version {request.version}"
        return WaitResponse(waiting_for=cause)

    live = [replica for replica in weights.replicas.values() if replica.whole]
    staged = request.state == "staged"
    late = [
        replica
        for replica in live
        if not _reaches(replica.serving, at)
        and not (staged and replica.staged and _reaches(replica.target, at))
    ]
    remote = weights.stores.remote
    serving_remote = [each for each in remote if _has_reached(each.serving, at)]
    count = len(live) + sum(each.state != pb.REPLICA_STATE_FORMING for each in remote)
    serving_here = [each for each in live if _reaches(each.serving, at)]
    response = WaitResponse(
        commit=entry.commit,
        serving=sorted([each.name for each in serving_here] + [r.name for r in serving_remote]),
        dropped=sorted(
            n for n, last in weights.departed.items() if last >= entry.commit.revision - 1
        ),
        unstored=any(entry in weights.yet_to_store(store) for store in weights.stores.contents),
        held=weights.held and not _reaches(weights.target, at),
        changed_share=entry.changed_share,
        publish_seconds=entry.publish_seconds,
    )
    if request.state == "committed":
        response.reached = True
    elif late:
        _explain_late(response, late, at, weights)
    elif absent := _agents_to_return(weights, at) or _hosts_to_come(weights, staged):
        response.waiting_for = some(absent)
    elif late_remote := [each for each in remote if _is_late(each, at, staged)]:
        _explain_late_remote(response, late_remote, at)
    elif _is_new_to_followers(weights, entry):
        response.waiting_for = "the store to take it to the jobs that follow this one"
    elif count < request.min_replicas:
        response.waiting_for = f"{request.min_replicas} replicas, of which {count} are there"
        troubles = (_store(each, weights).failure.message for each in weights.stores.contents)
        if trouble := next(filter(None, troubles), ""):
            response.waiting_for += f", and for the store: {trouble.rstrip('.')}"
    elif _is_yet_to_store(weights, entry):
        response.waiting_for = "the store, since only the trainer's live tensors have the version"
    elif weights.settling:
        response.waiting_for = "agents to rejoin the restarted rendezvous"
    else:
        response.reached = True
    for replica in live if response.reached and request.reports else ():
        if _reaches(replica.serving, at) and (refit := replica.last_refit()):
            response.reports[replica.name].CopyFrom(refit)
    for other in serving_remote if response.reached and request.reports else ():
        response.reports[other.name].CopyFrom(other.last_refit)
    for name in response.reports if request.traces else ():
        now, (was_staged, served) = weights.job.clock(), weights.history.moments(name, entry)
        if served is not None:
            response.moments[name].served_seconds_ago = now - served
            if was_staged is not None:
                response.moments[name].staged_seconds_ago = now - was_staged
    return response


def _explain_late(response: WaitResponse, late: list[Replica], at: Key, weights: WeightSet) -> None:
    for replica in late:
        failure = replica.fetch_failure()
        if failure and needs_remedy(failure[1]) and _reaches(replica.target, at):
            response.failure.reason = failure[1].reason
            response.failure.message = f"Replica {replica.name}: {failure[1].message}"
    trigger = why_held(weights.held)
    response.waiting_for = some(
        f"replica {r.name}, which waits for {next_step(r, weights.turns) or trigger}" for r in late
    )


def _is_late(remote: pb.Replica, at: Key, staged: bool) -> bool:
    has_staged = remote.state in (pb.REPLICA_STATE_STAGED, pb.REPLICA_STATE_INSTALLING)
    has_it = staged and has_staged and _has_reached(remote.target, at)
    return not (has_it or _has_reached(remote.serving, at))


def _explain_late_remote(response: WaitResponse, late: list[pb.Replica], at: Key) -> None:
    for replica in late:
        if needs_remedy(replica.failure) and _has_reached(replica.target, at):
            response.failure.reason = replica.failure.reason
            response.failure.message = f"Replica {replica.name}: {replica.failure.message}"
    response.waiting_for = some(
        f"replica {each.name}, which waits for {each.waiting_for or 'the version to come'}"
        for each in late
    )


def _is_new_to_followers(weights: WeightSet, entry: Entry) -> bool:
    """Tell whether it is an adapter or a draft that remote replicas cannot have heard of yet."""
    followed = weights.job.sets[DEFAULT_SET].stores.contents
    return weights.is_companion and any(
        contents.remote
        and not _store_failure(store, weights)
        and entry in weights.yet_to_store(store)
        for store, contents in followed.items()
        if store in weights.stores.contents
    )


def _hosts_yet_to_register(weights: WeightSet) -> list[str]:
    whole = {name for name, replica in weights.replicas.items() if replica.whole}
    return [host.name for host in weights.hosts() if host.name not in whole]


def _agents_to_return(weights: WeightSet, at: Key) -> list[str]:
    """List the replicas that may be serving an older version, although their streams broke."""
    late = (name for name, serving in weights.absent.items() if not _reaches(serving, at))
    return [f"replica {name}, whose agent has lost its connection" for name in late]


def _is_yet_to_store(weights: WeightSet, entry: Entry) -> bool:
    """Tell whether a store that is able to would miss the version if the wait ended now."""
    able = (each for each in weights.stores.contents if not _store_failure(each, weights))
    lacking = any(entry in weights.yet_to_store(store) for store in able)
    return lacking and weights.is_only_lent(entry)


def _hosts_to_come(weights: WeightSet, staged: bool) -> list[str]:
    """List the engines that have yet to register for an adapter or a draft, or to get a base."""
    absent, unregistered = [], set(_hosts_yet_to_register(weights))
    for host in weights.hosts():
        if host.name in unregistered:
            absent.append(f"replica {host.name} to register for this weight set")
        elif not (staged or host.has_weights):
            absent.append(f"replica {host.name}, which waits for {BASE}")
    return absent


def _reaches(entry: Entry | None, at: Key) -> bool:
    return entry is not None and _has_reached(entry.commit, at)


def _has_reached(commit: pb.Commit, at: Key) -> bool:
    return bool(commit.run_id) and commit.run_id == at[0] and commit.version >= at[1]

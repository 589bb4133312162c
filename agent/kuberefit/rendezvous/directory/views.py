"""Describes a weight set to the agents: one part of a view at a time, and whom to read from."""

from kuberefit.net.credentials import Access
from kuberefit.net.protocol import DEFAULT_SET, own_tiles
from kuberefit.rendezvous.directory import explain
from kuberefit.rendezvous.directory.order import Entry
from kuberefit.rendezvous.directory.relay import StoreContents
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.runs import Run
from kuberefit.rendezvous.directory.session import Session
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.rendezvous.location import Location, crossed
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit

# A digest list up to this size, which is that of 16 ranks, goes with each reader's route.
MAX_ROUTED_BYTES = 272


def of_set(weights: WeightSet, session: Session) -> pb.View:
    """Give the set's commits, and for a store what it is to do."""
    entries = weights.ledger.entries
    announced = {entry for entry in weights.announced if entries.get(entry.key) is entry}
    known = {*announced, *filter(None, [weights.ledger.latest, weights.target])}
    view = pb.View(commits=_oldest_first(known))
    if session.access < Access.PUBLISH:
        held = {entries[at] for at in weights.held_by.get(session, ()) if at in entries}
        view.held.extend(_oldest_first(held - known))
    if session in weights.stores.contents and entries:
        view.store[weights.name].CopyFrom(_of_store(weights, session))
    if removed := weights.yet_to_drop(session):
        view.store[weights.name].removed = removed
    return view


def _oldest_first(entries: set[Entry]) -> list[Commit]:
    return [entry.commit for entry in sorted(entries, key=lambda entry: entry.revision)]


def of_publisher(weights: WeightSet, publisher: pb.PublisherState) -> pb.PublisherView:
    view = pb.PublisherView(
        hold_target=weights.held,
        slow_link=bool(weights.slow_readers),
        edges=sorted(weights.edges),
        refusing=publisher.HasField("refusal"),
    )
    member = weights.runs.members.get(publisher.instance)
    if member and member.run:
        view.MergeFrom(_of_run(weights, member.run, publisher.rank))
    return view


def _of_run(weights: WeightSet, run: Run, rank: int) -> pb.PublisherView:
    target, unproved = weights.target, weights.committer.unproved.get(run)
    leased = {version for run_id, version in weights.demand.leased if run_id == run.id}
    # The proof reads the ranks' digests, and tiles where their copies are cut differently.
    leased.update([unproved.commit.version] if unproved else [])
    awaited = {each.commit.version for each in weights.awaited() if each.key[0] == run.id}
    view = pb.PublisherView(
        run_id=run.id,
        leased=sorted(leased | awaited),
        awaited=sorted(awaited),
        target=target.commit.version if target and target.commit.run_id == run.id else None,
        warning=explain.lost_versions(run, weights.ledger) if rank == 0 else None,
        dismissal=run.dismissal,
        contested=run.contested,
    )
    if rank == 0 and unproved and unproved.digests:
        view.unproved.CopyFrom(unproved.commit)
        view.unproved_digests.CopyFrom(unproved.digests.sealed)
    return view


def of_replica(
    weights: WeightSet, session: Session, local: pb.LocalReplicaState
) -> pb.LocalReplicaView:
    replica, trial = weights.replicas[local.group], weights.committer.trial
    target, answers, drives = replica.target, replica.answers, local.HasField("driver")
    ranks = [rank.instance for rank in local.ranks]
    route, digests = weights.relay.route(session, local.group), target and target.digests
    if route and digests and len(digests.data) <= MAX_ROUTED_BYTES:
        route.documents.append(digests.sealed)
    is_host = weights.name == DEFAULT_SET and replica.plugin
    return pb.LocalReplicaView(
        group=local.group,
        weight_set=weights.name,
        ranks=ranks,
        target=target.commit if target and replica.whole else None,
        route=route,
        answers={name: answers[name] for name in ranks if name in answers},
        decision=replica.decision,
        pending=bool(replica.owed),
        owing=[name for name in ranks if name in replica.owed],
        due=replica.due,
        ready=replica.ready,
        waiting_for=explain.next_step(replica, weights.turns) or _why_idle(weights, replica, local),
        lag=replica.lag,
        aim=replica.aim,
        driven_elsewhere=not drives and replica.driver is not None,
        unheard=drives and replica.unheard,
        companions=weights.job.companions if is_host else None,
        trial=trial.draft.commit if trial and replica.whole else None,
        removed=replica.removed,
        nothing_to_pull=replica.serving is None and not weights.has_a_version,
    )


def _why_idle(weights: WeightSet, replica: Replica, local: pb.LocalReplicaState) -> str:
    asks = [rank.ask for rank in local.ranks if rank.ask.HasField("version")]
    if not asks:
        return ""
    if asks[0].run and not weights.run_id(asks[0].run):
        return f"all the ranks of the run {asks[0].run} to register"
    if replica.released is not weights.ledger.latest:
        return explain.why_held(weights.held)
    return explain.next_commit(weights) or "the trainer to publish that version"


def _of_store(weights: WeightSet, session: Session) -> pb.StoreView:
    view = pb.StoreView(target=weights.target.commit if weights.target else None)
    contents, latest = weights.stores.contents[session], weights.ledger.latest
    if session.general.store.follows and latest:
        view.newest.CopyFrom(latest.commit)
        view.edges.extend(sorted(weights.edges))
        view.replicas_first = weights.demand.is_being_read(latest)
        readers = weights.demand.readers
        view.in_use = any(each.installing and each.entry.key in contents.loaded for each in readers)
    if due := weights.yet_to_store(session):
        view.oldest.CopyFrom(due[0].commit)
        view.newest.CopyFrom(due[-1].commit)
        can_wait = not (weights.held or weights.is_only_lent(due[-1]) or contents.remote)
        view.replicas_first = can_wait and weights.demand.is_being_taken(due[-1])
        if awaited := next((each for each in weights.awaited() if each in due), None):
            view.awaited.CopyFrom(awaited.commit)
    if wanted := _wanted_from(weights, contents):
        view.wanted.CopyFrom(wanted.commit)
    return view


def _wanted_from(weights: WeightSet, contents: StoreContents) -> Entry | None:
    """Choose the one revision that a store is to load.

    No install is robbed of it. Otherwise the job's target goes first, so that a replica that is
    stuck on another holds up nobody.
    """
    target, best = weights.untriggered_target, None
    for entry, installing, failed in weights.demand.readers:
        if entry.key in contents.stored:
            loaded = entry.key in contents.loaded
            claim = loaded and installing, entry is target, loaded
            needed = loaded or failed or not weights.readable(entry)
            if needed and (best is None or claim > best[0]):
                best = claim, entry
    return best[1] if best else None


def holders(weights: WeightSet, commit: Commit, reader: Location) -> list[pb.Holding]:
    run = weights.runs.by_id.get(commit.run_id)
    trainers = []
    for rank, member in run.members.items() if run else ():
        state, label = member.state, member.session.label(f"trainer rank {rank}")
        sets = {False: (member.session.contact, state.instance)}
        if state.HasField("mover"):
            sets[True] = state.mover, own_tiles(state.instance)
        for in_rank, (contact, name) in sets.items():
            holding = pb.Holding(contact=contact, label=label, tile_set=name, trainer_rank=rank)
            holding.in_rank, holding.crosses = in_rank, crossed(member.session.location, reader)
            trainers.append(holding)
    at = commit.run_id, commit.version
    return trainers + weights.relay.holdings(at, reader) + weights.stores.holdings(at, reader)

"""Says in words what a stalled version is waiting for."""

from kuberefit.net.protocol import some
from kuberefit.rendezvous.directory.ledger import Ledger
from kuberefit.rendezvous.directory.replica import Replica
from kuberefit.rendezvous.directory.runs import Run
from kuberefit.rendezvous.directory.turns import Turns
from kuberefit.rendezvous.directory.weight_set import WeightSet
from kuberefit.v1.fleet_pb2 import TrainerWarning

BASE = "a version of the default set, since the engine has no weights of its own"


def next_commit(weights: WeightSet, run: Run | None = None) -> str:
    """Say what a run's next commit waits for, or return "". By default it is the newest run."""
    run, ledger, trial = run or weights.succession.newest(), weights.ledger, weights.committer.trial
    if run is None:
        return "a trainer to register"
    if len(run.members) < run.world_size:
        absent = (rank for rank in range(run.world_size) if rank not in run.members)
        return f"trainer rank {some(absent)} of {run.world_size} to register"
    if run.contested:
        return "the weight set's last trainer to go"
    if not run.held:
        return "the trainer to publish"
    if trial and trial.run is run:
        return trial.waiting_for
    if run in weights.committer.unproved:
        obstacle = run.members[0].state.proof.failure.message if 0 in run.members else ""
        check = "trainer rank 0's agent to check the shards of all ranks"
        return f"{check}: {obstacle}" if obstacle else check
    if lost := lost_versions(run, ledger):
        return f"the trainer's ranks to hold one version at the same time. {lost.message}"
    version = max(run.held)
    if run.holds(version):
        return ""
    late = (m.session.label(str(r)) for r, m in run.members.items() if not m.snapshot(version))
    return f"trainer rank {some(late)} to publish version {version}"


def warning(weights: WeightSet) -> TrainerWarning | None:
    """Say what is wrong with the newest run's versions, though refits may go on."""
    run, ledger = weights.succession.newest(), weights.ledger
    found = run and (lost_versions(run, ledger) or _not_finite(run, ledger))
    return found or weights.succession.warning


def lost_versions(run: Run, ledger: Ledger) -> TrainerWarning | None:
    """Warn of a version that the ranks never all held, until a later one is committed."""
    if run.lost is None or ledger.has_passed((run.id, run.lost - 1)):
        return None
    return TrainerWarning(
        reason="VersionsLost",
        message=f"Version {run.lost} is lost: some trainer ranks had skipped or overwritten it "
        "when the last one published it. Publish the same numbers on all ranks, and keep the "
        "ranks in step or raise retain=.",
    )


def _not_finite(run: Run, ledger: Ledger) -> TrainerWarning | None:
    if ledger.latest is None or ledger.latest_run != run.id:
        return None
    version = ledger.latest.commit.version
    for rank, member in run.members.items():
        if (snapshot := member.snapshot(version)) and snapshot.not_finite:
            where = member.session.label(f"trainer rank {rank}")
            message = f"Version {version} has NaN or Inf in {snapshot.not_finite}, from {where}."
            return TrainerWarning(reason="NotFinite", message=message, tensor=snapshot.not_finite)
    return None


def holders_of_removed(weights: WeightSet) -> str:
    """Say who has yet to let go of a set that has been removed, or return "" if nobody has."""
    replicas = (each for each in weights.replicas.values() if each.removed)
    waits = [f"replica {each.name}, which waits for {_why_not_removed(each)}" for each in replicas]
    waits += [f"replica {name}, whose agent has lost its connection" for name in weights.absent]
    waits += [
        member.session.label(f"the agent of trainer rank {member.state.rank}")
        for member in weights.runs.members.values()
        if member.state.detached and weights.succession.is_removed(member.run)
    ]
    for store in filter(weights.yet_to_drop, weights.stores.contents):
        outage = store.general.store.outage.message.rstrip(".")
        waits.append(f"the store: {outage}" if outage else "the store")
    if _store_is_unheard(weights):
        waits.append("the store, which has yet to start and to list what it holds")
    return some(waits)


def _store_is_unheard(weights: WeightSet) -> bool:
    """Tell whether the job has a store that writes, and nobody knows which sets are in it."""
    states = (session.general.store for session in weights.stores.contents)
    writers = [store for store in states if not store.follows]
    if not writers:
        return weights.policy.writes_a_store
    return all(store.opening or store.refusal.transient for store in writers)


def _why_not_removed(replica: Replica) -> str:
    if replica.driver is None:
        return "its engine's next update" if replica.plugin else "its ranks to leave"
    cause = replica.driver.failure.message.rstrip(".")
    return f"a remedy for: {cause}" if cause else "its engine to be awake, and to unload the set"


def why_held(held: bool) -> str:
    """Say what keeps a committed version from a replica that has nothing else to wait for."""
    cause = ", which suspend or pinRevision prevents" if held else ""
    return f"the RefitJob's targetRevision to move{cause}"


def next_step(replica: Replica, turns: Turns) -> str:
    if replica.removed:
        return _why_not_removed(replica)
    if not replica.whole:
        absent = (rank for rank in range(replica.world_size) if rank not in replica.records)
        return f"rank {some(absent)} of {replica.world_size} to register"
    if replica.awaited:
        return f"the store to read revision {replica.awaited.commit.revision} from its disk"
    if failure := replica.fetch_failure() or replica.install_failure():
        return f"a remedy for {failure[0].label(failure[1].reason)}: {failure[1].message}"
    if replica.owed:
        late = (rank.rank for rank in replica.ranks if rank.instance in replica.owed)
        return f"rank {some(late)} to call update()"
    if replica.busy:
        return "the install to finish"
    target = replica.target
    if target is None or target is replica.serving:
        return ""
    if not replica.staged:
        return f"the pull of version {target.commit.version}"
    if replica.awaits_base:
        return BASE
    if replica in turns.waiting:
        return "its turn to pause"
    if replica.plugin and replica.driver is None:
        return "the engine to install, which the job's spec or its flags leave to a caller"
    return "the engine to install"

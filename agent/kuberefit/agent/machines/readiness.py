"""Decides whether a pod should take traffic, and says why not."""

from collections.abc import Collection, Iterator

from kuberefit.agent.machines.effects import AgentInputs
from kuberefit.agent.machines.pod import PodMachine
from kuberefit.agent.machines.replica import LocalReplica
from kuberefit.net.protocol import DEFAULT_SET, key, replica_tiles
from kuberefit.v1.fleet_pb2 import Commit


def why_not_ready(pod: PodMachine, role: str, asleep: Collection[str] = ()) -> str:
    """Say why the pod is not ready, if so. `asleep` has the groups whose engines do not serve."""
    inputs = pod.inputs
    replicas = [each for each in pod.replicas.values() if not _has_finished(each, pod, role)]
    may_idle = role == "trainer" or pod.settings.ready_when_idle
    if inputs.policy.no_readiness_gate or (may_idle and not replicas):
        return ""
    if not inputs.has_view:
        return "the rendezvous has not answered yet"
    if not replicas and not (pod.trainers and role == "auto"):
        early = inputs.policy.serve_initial_weights and not _published(DEFAULT_SET, inputs)
        return "" if early else "no engine has registered"
    problems = []
    for replica in replicas:
        if _needs_a_version(replica, pod) and (problem := _of_replica(replica, inputs)):
            named = f" (weight set {replica.weight_set})" if replica.weight_set else ""
            problems.append(problem + named)
        problems += _missing_companions(replica, pod)
    problems += [f"the engine of {group} is asleep or does not answer" for group in asleep]
    return next(iter(problems), "")


def _has_finished(replica: LocalReplica, pod: PodMachine, role: str) -> bool:
    """Tell whether it was closed on purpose, and was not what the pod is there for."""
    if replica.ranks or not replica.said_goodbye:
        return False
    others = (each for each in pod.replicas.values() if each.ranks)
    return role == "trainer" or any(
        replica.weight_set != DEFAULT_SET or each.weight_set == DEFAULT_SET for each in others
    )


def _published(weight_set: str, inputs: AgentInputs) -> bool:
    return bool(inputs.commits.get(weight_set) or inputs.triggers.get(weight_set))


def _needs_a_version(replica: LocalReplica, pod: PodMachine) -> bool:
    if replica.companion and (replica.removed or replica.leaving):
        return bool(replica.driver and replica.driver.stopped)
    if replica.companion:
        # An adapter that comes later, or that the engine refuses, takes no pod out of service.
        failed = any(rank.state.failure.reason for rank in replica.ranks)
        in_service = replica.has_held and not any(rank.state.withdrawn for rank in replica.ranks)
        return in_service or failed or bool(replica.driver and replica.driver.stopped)
    if pod.settings.ready_before_weights and replica.view.nothing_to_pull and not replica.has_held:
        return False
    if _published(replica.weight_set, pod.inputs) or _has_dummy_weights(replica):
        return True
    # In a job that trains only adapters, the base is the checkpoint that the engine started on.
    companions = (r for r in pod.replicas.values() if r.companion and r.group == replica.group)
    on_its_checkpoint = all(rank.state.initial_weights for rank in replica.ranks)
    adapted = on_its_checkpoint and any(companion.has_held for companion in companions)
    return not (adapted or pod.inputs.policy.serve_initial_weights)


def _has_dummy_weights(replica: LocalReplica) -> bool:
    return any(rank.state.plugin and not rank.state.initial_weights for rank in replica.ranks)


def _missing_companions(replica: LocalReplica, pod: PodMachine) -> Iterator[str]:
    """Name the job's adapters and draft that a new engine lacks, unless it has refused them."""
    hosts = not replica.companion and any(rank.state.plugin for rank in replica.ranks)
    if hosts and replica.first_companions is None:
        yield f"{replica.group} has yet to hear of the job's weight sets"
    for name in replica.first_companions or ():
        companion = pod.replicas.get(replica_tiles(name, replica.group))
        if companion and companion.view.nothing_to_pull and pod.settings.ready_before_weights:
            continue
        if not (companion and (companion.has_held or companion.stager.has_refused)):
            yield f"{replica.group} holds no version of the weight set {name}"


def _of_replica(replica: LocalReplica, inputs: AgentInputs) -> str:
    group = replica.group
    if not replica.ranks:
        return f"the engine of {group} has gone"
    early = inputs.policy.serve_initial_weights and not _published(replica.weight_set, inputs)
    if early and not replica.companion and _has_dummy_weights(replica):
        return (
            f"{group} has dummy weights, which serveInitialWeights cannot serve. Start the engine "
            "from its checkpoint, without --load-format dummy"
        )
    for state in (rank.state for rank in replica.ranks):
        if not key(state.holds):
            return state.failure.message or f"rank {state.rank} of {group} holds no version"
        if state.asleep:
            return f"the engine of {group} is asleep"
        if inputs.offline and (problem := _why_stale(replica, state.holds, inputs)):
            return f"{group} {problem}"
    if replica.driver and replica.driver.failure and replica.driver.stopped:
        return replica.driver.failure.message
    if not replica.judged_ready:
        return f"{group} waits for {replica.view.waiting_for or 'the rendezvous'}"
    return ""


def _why_stale(replica: LocalReplica, holds: Commit, inputs: AgentInputs) -> str:
    """Judge a replica by its RefitJob, while the rendezvous cannot be reached."""
    target, policy = inputs.triggers.get(replica.weight_set) or holds.revision, inputs.policy
    lag = target - holds.revision
    if policy.HasField("max_version_lag") and lag > 0:
        return f"is {lag} revisions behind" if lag > policy.max_version_lag else ""
    if lag and replica.cut_off:
        return f"is cut off from the rendezvous, and the job has moved on to revision {target}"
    return ""

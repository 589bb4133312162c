"""Whether a pod should take traffic. This is the only place in the agent that decides it."""

from collections.abc import Collection

from kuberefit.agent.machines.news import News
from kuberefit.agent.machines.pod import PodMachine
from kuberefit.agent.machines.replica import LocalReplica
from kuberefit.wire.protocol import DEFAULT_SET, key, replica_store


def why_not_ready(pod: PodMachine, role: str, asleep: Collection[str] = ()) -> str:
    """Empty if it is ready. `asleep` has the groups whose engines sleep or do not answer."""
    news = pod.news
    if role == "trainer" or news.policy.no_readiness_gate:
        return ""
    if not news.has_view:
        return "the rendezvous has not answered yet"
    if not pod.replicas and not (pod.trainers and role == "auto"):
        early = news.policy.serve_initial_weights and not _published(DEFAULT_SET, news)
        return "" if early else "no engine has registered"
    problems = []
    for replica in pod.replicas.values():
        if _needs_a_version(replica, pod) and (problem := _of_replica(replica, news)):
            named = f" (weight set {replica.weight_set})" if replica.weight_set else ""
            problems.append(problem + named)
        problems += _missing_companions(replica, pod)
    problems += [f"the engine of {group} is asleep or does not answer" for group in asleep]
    return next(iter(problems), "")


def _published(weight_set: str, news: News) -> bool:
    committed = any(commit.weight_set == weight_set for commit in news.view.commits)
    return committed or bool(news.triggers.get(weight_set))


def _needs_a_version(replica: LocalReplica, pod: PodMachine) -> bool:
    if replica.companion:
        # An adapter that comes later, or that the engine refuses, takes no pod out of service.
        failed = any(rank.state.failure.reason for rank in replica.ranks)
        return replica.has_held or failed or bool(replica.driver and replica.driver.stopped)
    if _published(replica.weight_set, pod.news):
        return True
    # In a job that trains only adapters, the base is the checkpoint that the engine started on.
    companions = (r for r in pod.replicas.values() if r.companion and r.group == replica.group)
    on_its_checkpoint = all(rank.state.initial_weights for rank in replica.ranks)
    adapted = on_its_checkpoint and any(companion.has_held for companion in companions)
    return not (adapted or pod.news.policy.serve_initial_weights)


def _missing_companions(replica: LocalReplica, pod: PodMachine) -> list[str]:
    """A new engine waits for those that the job already has, unless it cannot get or take them."""
    missing = []
    for name in replica.first_companions or ():
        companion = pod.replicas.get(replica_store(name, replica.group))
        if not (companion and (companion.has_held or companion.stager.failure.reason)):
            missing.append(f"{replica.group} holds no version of the weight set {name}")
    return missing


def _of_replica(replica: LocalReplica, news: News) -> str:
    policy, group = news.policy, replica.group
    if not replica.ranks:
        return f"the engine of {group} has gone"
    for state in (rank.state for rank in replica.ranks):
        if not key(state.holds):
            return state.failure.message or f"rank {state.rank} of {group} holds no version"
        # The rendezvous judges this too, but it may be away.
        lag = news.triggers.get(replica.weight_set, 0) - state.holds.revision
        if news.offline and policy.HasField("max_version_lag") and lag > policy.max_version_lag:
            return f"{group} is {lag} revisions behind"
    if replica.driver and replica.driver.failure and replica.driver.stopped:
        return replica.driver.failure.message
    if not replica.judged_ready:
        return f"{group} waits for {replica.view.waiting_for or 'the rendezvous'}"
    return ""

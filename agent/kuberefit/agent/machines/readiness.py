"""Whether a pod should take traffic. This is the only place in the agent that decides it."""

from collections.abc import Collection

from kuberefit.agent.machines.news import News
from kuberefit.agent.machines.pod import PodMachine
from kuberefit.agent.machines.replica import LocalReplica
from kuberefit.wire.protocol import key


def why_not_ready(pod: PodMachine, role: str, asleep: Collection[str] = ()) -> str:
    """Empty if it is ready. `asleep` has the groups whose engines sleep or do not answer."""
    news = pod.news
    if role == "trainer" or news.policy.no_readiness_gate:
        return ""
    if not news.has_view:
        return "the rendezvous has not answered yet"
    problems = []
    published = any(news.triggers.values()) or news.view.commits
    if published or not news.policy.serve_initial_weights:
        problems = [_of_replica(replica, news) for replica in pod.replicas.values()]
        if not problems and not (pod.trainers and role == "auto"):
            return "no engine has registered"
    problems += [f"the engine of {group} is asleep or does not answer" for group in asleep]
    return next(filter(None, problems), "")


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

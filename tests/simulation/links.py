"""A job with no faults whose pulls take the time that their links need."""

from collections import Counter

from kuberefit.rendezvous import location
from kuberefit.v1.fleet_pb2 import Policy
from tests.simulation.steady import Job

ZONES = 3
# What a relay adds: it can pass on what it had this long ago.
HOP_SECONDS = 0.005
# What a pod's link needs for a patch and for a whole version: 1.4 and 140 GB, at 50 GB/s.
PULL_SECONDS = {"a patch": 0.028, "a whole version": 2.8}
SECONDS = {"pipe": 0.001, "network": 0.002, "job": 0.002, "pause": 0.1, "install": 0.05}


class LinkedJob(Job):
    """Each pod is a host, in one of three zones. Those that read from it share its link equally."""

    def __init__(self, replicas):
        # By agent, the share that it has of the version, and for readers what to call at the end.
        self._shares, self._readers, self._pull_seconds = {}, {}, HOP_SECONDS
        super().__init__(replicas=replicas)
        policy = Policy(engine="vllm")
        for number, name in enumerate(["trainer-0", *(each.name for each in self.replicas)]):
            domains = ("zone", str(number % ZONES)), ("host", name)
            policy.locations[name].CopyFrom(location.encode(domains))
        self.server.directory.set_policy(policy)
        self.refit(1)

    def seconds(self, what):
        return SECONDS[what]

    def pull(self, pod, landed):
        if not self._readers:
            self.clock.after(HOP_SECONDS, self._flow)
        self._readers[pod] = landed

    def timed_refit(self, version, pull_seconds):
        self._shares, self._pull_seconds, began = {}, pull_seconds, self.clock.now
        self.ranks[0].publish(version)
        while not all(each.serves and each.serves[1] == version for each in self.replicas):
            self.clock.run(HOP_SECONDS)
        return self.clock.now - began

    def _flow(self):
        routes = {pod: pod.machine.inputs.view.replicas[0].route for pod in self._readers}
        parents = {pod: route.parent.contact.agent for pod, route in routes.items()}
        # The trainer's agent is "" here.
        had, readers = self._shares | {"": 1}, Counter(parents.values())
        for pod, parent in parents.items():
            share = had.get(pod.id, 0) + HOP_SECONDS / self._pull_seconds / readers[parent]
            self._shares[pod.id] = max(had.get(pod.id, 0), min(share, had.get(parent, 0)))
        if len(done := [pod for pod in parents if self._shares[pod.id] >= 1]) < len(parents):
            self.clock.after(HOP_SECONDS, self._flow)
        for pod in done:
            self.clock.after(0, self._readers.pop(pod))


def times(replicas):
    job = LinkedJob(replicas)
    return [job.timed_refit(n, seconds) for n, seconds in enumerate(PULL_SECONDS.values(), 2)]

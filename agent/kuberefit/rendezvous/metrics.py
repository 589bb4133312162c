"""The rendezvous's Prometheus metrics, read from the fleet at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kuberefit.net.protocol import slowest_first, state_name, time_taken
from kuberefit.v1.fleet_pb2 import Fleet, ReplicaState

# So many replicas get a series of their own.
SLOWEST = 5
# A gauge's values in one weight set, by the values of its own labels.
Samples = Callable[[Fleet], Mapping[tuple[str, ...], float]]


def _by_state(fleet: Fleet) -> dict[tuple[str, ...], float]:
    counts = Counter[int](replica.state for replica in fleet.replicas)
    return {(state_name(state),): counts[state] for state in ReplicaState.values()[1:]}


def _slowest(fleet: Fleet) -> dict[tuple[str, ...], float]:
    taken = {each.name: time_taken(each.last_refit) for each in slowest_first(fleet)[:SLOWEST]}
    return {(name, stage): seconds for name, (seconds, stage) in taken.items()}


_GAUGES: dict[str, tuple[str, list[str], Samples]] = {
    "committed_revision": ("The newest revision.", [], lambda f: {(): f.latest.revision}),
    "committed_version": ("The newest version.", [], lambda f: {(): f.latest.version}),
    "stored_revision": (
        "The newest revision that a store has on its disk, or 0.",
        [],
        lambda f: {(): max((n for store in f.stores for n in store.revisions), default=0)},
    ),
    "commit_refused": (
        "1 if the last version was refused.",
        [],
        lambda f: {(): bool(f.refusal.reason)},
    ),
    "trainer_ranks": ("Registered ranks of the newest run.", [], lambda f: {(): len(f.trainers)}),
    "ready_replicas": (
        "Replicas fit for traffic.",
        [],
        lambda f: {(): sum(replica.ready for replica in f.replicas)},
    ),
    "trainer_warning": (
        "1 while something is wrong with the trainer's versions, though refits may go on.",
        ["reason", "tensor"],
        lambda f: {(f.warning.reason, f.warning.tensor): bool(f.warning.reason)},
    ),
    "changed_share": (
        "The share of the elements that the newest version has changed.",
        [],
        lambda f: {(): f.changed_share} if f.HasField("changed_share") else {},
    ),
    "slow_replica_seconds": (
        "The last refit of each of the slowest replicas, with the stage that took most of it.",
        ["replica", "stage"],
        _slowest,
    ),
    "replicas": ("Replicas by state.", ["state"], _by_state),
}


class FleetCollector(Collector):
    """Reports the fleet. Other weight sets have gauges of their own, so that no sum mixes sets."""

    def __init__(self, read: Callable[[], Fleet]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        fleet = self._read()
        for name, (meaning, labels, samples) in _GAUGES.items():
            default = GaugeMetricFamily(f"kuberefit_{name}", meaning, labels=labels)
            for values, number in samples(fleet).items():
                default.add_metric(values, number)
            others = GaugeMetricFamily(
                f"kuberefit_weight_set_{name}", meaning, labels=["weight_set", *labels]
            )
            for weight_set, each in fleet.weight_sets.items():
                for values, number in samples(each).items():
                    others.add_metric([weight_set, *values], number)
            yield from (default, others)

"""The rendezvous's Prometheus metrics, read from the fleet at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kuberefit.v1.fleet_pb2 import Fleet, ReplicaState
from kuberefit.wire.words import state_name


class FleetCollector(Collector):
    """Gives Prometheus the state of the default weight set."""

    def __init__(self, read: Callable[[], Fleet]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        fleet = self._read()
        for name, meaning, value in [
            ("committed_revision", "The newest revision.", fleet.latest.revision),
            ("committed_version", "The newest version.", fleet.latest.version),
            ("commit_refused", "1 if the last version was refused.", bool(fleet.refusal.reason)),
            ("trainer_ranks", "Registered ranks of the newest run.", len(fleet.trainers)),
            ("ready_replicas", "Replicas fit for traffic.", sum(r.ready for r in fleet.replicas)),
        ]:
            yield GaugeMetricFamily(f"kuberefit_{name}", meaning, value)
        warning = GaugeMetricFamily(
            "kuberefit_trainer_warning",
            "1 while something is wrong with the trainer's versions, though refits may go on.",
            labels=["reason", "tensor"],
        )
        warning.add_metric([fleet.warning.reason, fleet.warning.tensor], bool(fleet.warning.reason))
        yield warning
        counts = Counter[int](replica.state for replica in fleet.replicas)
        replicas = GaugeMetricFamily("kuberefit_replicas", "Replicas by state.", labels=["state"])
        for state in ReplicaState.values()[1:]:
            replicas.add_metric([state_name(state)], counts[state])
        yield replicas

"""An agent's Prometheus metrics. Each agent has its own registry: a process can hold several."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kuberefit.net.protocol import DEFAULT_SET
from kuberefit.net.sources import PullStats

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(frozen=True)
class Measure:
    """Record a value in one of the agent's metrics."""

    metric: Literal["stage_seconds", "pause_seconds", "failures", "version_lag"]
    label: str
    value: float = 1
    weight_set: str = DEFAULT_SET


@dataclass(frozen=True)
class DropGauge:
    """Stop reporting the lag of a replica that has been let go."""

    weight_set: str
    group: str


class Metrics:
    """Holds the counters, to which any thread may add."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.stage_seconds = Histogram(
            "kuberefit_stage_seconds",
            "Time of each stage: digest (the publish pass), capture, plan, pull, install.",
            ["stage"],
            buckets=BUCKETS,
            registry=registry,
        )
        self.pause_seconds = Histogram(
            "kuberefit_pause_seconds",
            "How long the engine stood still for an install.",
            buckets=BUCKETS,
            registry=registry,
        )
        self.pulled_bytes = Counter(
            "kuberefit_pulled_bytes",
            "Bytes read, by the kind of holder (trainer, replica or store) and the transport.",
            ["holder", "transport"],
            registry=registry,
        )
        self.crossed_bytes = Counter(
            "kuberefit_crossed_bytes",
            "Bytes read from outside, by the topology key of the widest domain that they entered.",
            ["level"],
            registry=registry,
        )
        self.failures = Counter(
            "kuberefit_failures", "Failures by reason.", ["reason"], registry=registry
        )
        self.version_lag = Gauge(
            "kuberefit_version_lag",
            "Revisions between what a replica serves and its target.",
            ["replica"],
            registry=registry,
        )
        self.weight_set_version_lag = Gauge(
            "kuberefit_weight_set_version_lag",
            "As kuberefit_version_lag, for each weight set but the default.",
            ["weight_set", "replica"],
            registry=registry,
        )
        self.connected = Gauge(
            "kuberefit_agent_connected", "1 while it reaches the rendezvous.", registry=registry
        )

    def count_pull(self, stats: PullStats) -> None:
        for labels, nbytes in stats.pulled.items():
            self.pulled_bytes.labels(*labels).inc(nbytes)
        for level, nbytes in stats.crossed.items():
            self.crossed_bytes.labels(level).inc(nbytes)
        if stats.corrupt:
            self.failures.labels("CorruptTransfer").inc(stats.corrupt)

    def drop(self, gauge: DropGauge) -> None:
        with suppress(KeyError):
            if gauge.weight_set:
                self.weight_set_version_lag.remove(gauge.weight_set, gauge.group)
            else:
                self.version_lag.remove(gauge.group)

    def record(self, measure: Measure) -> None:
        match measure.metric:
            case "stage_seconds":
                self.stage_seconds.labels(measure.label).observe(measure.value)
            case "pause_seconds":
                self.pause_seconds.observe(measure.value)
            case "failures":
                self.failures.labels(measure.label).inc()
            case "version_lag" if measure.weight_set:
                lag = self.weight_set_version_lag.labels(measure.weight_set, measure.label)
                lag.set(measure.value)
            case "version_lag":
                self.version_lag.labels(measure.label).set(measure.value)

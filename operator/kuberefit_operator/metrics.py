"""The operator's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kuberefit_operator.job import RefitJob

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

STATUS_WRITES = Counter(
    "kuberefit_operator_status_writes", "Writes of a RefitJob's status.", registry=REGISTRY
)
ERRORS = Counter(
    "kuberefit_operator_errors",
    "Steps of the operator that failed, and will be tried again.",
    ["step"],
    registry=REGISTRY,
)
# A series that first appears with its first error shows no increase for that one.
for step in (
    "report",
    "provision",
    "post_events",
    "locate",
    "patch_pods",
    "watch",
    "lease",
    "certificate",
):
    ERRORS.labels(step)
LEADER = Gauge("kuberefit_operator_leader", "1 in the replica that reconciles.", registry=REGISTRY)
NAMESPACE_REFUSED = Gauge(
    "kuberefit_operator_namespace_refused",
    "1 while the API server refuses to show the namespace's RefitJobs or pods.",
    ["namespace"],
    registry=REGISTRY,
)
CERTIFICATE_EXPIRY = Gauge(
    "kuberefit_operator_certificate_expiry_seconds",
    "The Unix time at which the webhook's certificate expires.",
    registry=REGISTRY,
)
ADMISSIONS = Counter(
    "kuberefit_operator_admissions", "Pods that the webhook saw.", ["result"], registry=REGISTRY
)
TRIGGER_SECONDS = Histogram(
    "kuberefit_operator_trigger_seconds",
    "From choosing a new target to having stored it in status.targetRevision.",
    registry=REGISTRY,
)

# Prometheus keeps the label `job` for itself.
_LABELS = ["namespace", "refitjob"]
_SET_LABELS = [*_LABELS, "weight_set"]
_GAUGES = {
    "target_revision": "The revision that replicas should serve.",
    "current_revision": "The revision that every replica has reached.",
    "trainer_ranks": "Trainer ranks that are attached.",
    "replicas": "Replicas that have registered.",
    "ready_replicas": "Replicas that hold a version that they should serve.",
}


class JobCollector(Collector):
    """Reads each job's status when scraped, so a deleted job leaves no series behind."""

    def __init__(self, jobs: Callable[[], Iterable[RefitJob]]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs = list(self._jobs())
        sets = [
            ([job.namespace, job.name, name], status)
            for job in jobs
            for name, status in job.status.by_set.items()
            if name
        ]
        for field, text in _GAUGES.items():
            gauge = GaugeMetricFamily(f"kuberefit_job_{field}", text, labels=_LABELS)
            for job in jobs:
                gauge.add_metric([job.namespace, job.name], getattr(job.status, field) or 0)
            others = GaugeMetricFamily(
                f"kuberefit_job_weight_set_{field}", text, labels=_SET_LABELS
            )
            for labels, status in sets:
                others.add_metric(labels, getattr(status, field) or 0)
            yield from (gauge, others)
        conditions = GaugeMetricFamily(
            "kuberefit_job_condition",
            "1 while the condition is True, else 0.",
            labels=[*_LABELS, "type", "reason"],
        )
        for job in jobs:
            for each in job.status.conditions:
                labels = [job.namespace, job.name, each.type, each.reason]
                conditions.add_metric(labels, each.status == "True")
        of_sets = GaugeMetricFamily(
            "kuberefit_job_weight_set_condition",
            "1 while the condition is True, else 0.",
            labels=[*_SET_LABELS, "type", "reason"],
        )
        for labels, status in sets:
            for each in status.conditions:
                of_sets.add_metric([*labels, each.type, each.reason], each.status == "True")
        yield from (conditions, of_sets)

"""The Events that a change of status gives rise to."""

from collections.abc import Iterator
from datetime import datetime

from kuberefit.net.kube import API_VERSION, Json
from kuberefit_operator.job import RefitJob
from kuberefit_operator.reasons import Reason
from kuberefit_operator.status import JobStatus, timestamp

REFITTED = "Refitted"
# An ordinary refit has one Event, at its end.
_QUIET = {reason.name for reason in Reason if not reason.value.fault}
_WARNINGS = {reason.name for reason in Reason if reason.value.warning}
_QUIET -= {Reason.Suspended.name, Reason.Pinned.name, Reason.TrainerFinished.name, *_WARNINGS}


def events(job: RefitJob, new: JobStatus, now: datetime) -> list[Json]:
    """For the step from the job's own status to `new`."""
    found = [
        (kind, reason, f"Weight set {name}: {message}" if name else message)
        for name, status in new.by_set.items()
        for kind, reason, message in _news(job.status.by_set.get(name, JobStatus()), status)
    ]
    about = {"namespace": job.namespace, "name": job.name, "uid": job.uid}
    return [
        {
            "metadata": {"generateName": f"{job.name}-"},
            "involvedObject": {"apiVersion": API_VERSION, "kind": "RefitJob", **about},
            "source": {"component": "kuberefit"},
            "type": kind,
            "reason": reason,
            "message": message,
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        }
        for kind, reason, message in found
    ]


def _news(old: JobStatus, new: JobStatus) -> Iterator[tuple[str, str, str]]:
    """Of one weight set. Ready only repeats what another condition, or another set, has said."""
    if (refit := new.last_refit) and refit != old.last_refit:
        message = (
            f"Every replica has reached version {refit.version} (revision {refit.revision}), "
            f"in {refit.seconds} s with a pause of {refit.pause_seconds} s."
        )
        yield "Normal", REFITTED, message
    known = _QUIET | {each.reason for each in old.conditions}
    for each in new.conditions:
        if each.reason not in known and each.type != "Ready" and each.status != "Unknown":
            known.add(each.reason)
            kind = "Normal" if each.status == "True" and each.reason not in _WARNINGS else "Warning"
            yield kind, each.reason, each.message

"""The Events that a change of status gives rise to."""

from datetime import datetime

from kuberefit.kube import API_VERSION, Json
from kuberefit_operator.job import RefitJob
from kuberefit_operator.reasons import Reason
from kuberefit_operator.status import Status, timestamp

# An ordinary refit makes one Event, at its end.
_QUIET = {reason.name for reason in Reason if not reason.value.fault}
_WARNINGS = {reason.name for reason in Reason if reason.value.warning}
_QUIET -= {Reason.Suspended.name, Reason.Pinned.name, *_WARNINGS}


def events(job: RefitJob, new: Status, now: datetime) -> list[Json]:
    """For the step from the job's own status to `new`."""
    found: list[tuple[str, str, str]] = []
    if (refit := new.last_refit) and refit != job.status.last_refit:
        message = (
            f"Every replica has reached version {refit.version} (revision {refit.revision}), "
            f"in {refit.seconds} s with a pause of {refit.pause_seconds} s."
        )
        found.append(("Normal", "Refitted", message))
    known = _QUIET | {each.reason for each in job.status.conditions}
    for each in new.conditions:
        if each.reason not in known:
            known.add(each.reason)
            kind = "Normal" if each.status == "True" and each.reason not in _WARNINGS else "Warning"
            found.append((kind, each.reason, each.message))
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

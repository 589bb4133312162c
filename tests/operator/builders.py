"""Inputs for the operator's pure functions."""

import copy
from dataclasses import replace
from datetime import UTC, datetime

import yaml

from kuberefit.v1 import fleet_pb2 as pb
from kuberefit_operator.job import JobStatus, RefitJob
from kuberefit_operator.pod import Pod
from tests.support.programs import ROOT

CRD = yaml.safe_load((ROOT / "crds/refitjobs.yaml").read_text())
SCHEMA = CRD["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
NOW = datetime(2030, 1, 1, tzinfo=UTC)


def defaulted(value, schema):
    for name, field in schema.get("properties", {}).items():
        if "default" in field:
            value.setdefault(name, copy.deepcopy(field["default"]))
        if isinstance(value.get(name), dict):
            defaulted(value[name], field)
    return value


def job(status=None, **spec):
    metadata = {
        "namespace": "rl",
        "name": "grpo",
        "uid": "u",
        "generation": 1,
        "resourceVersion": "1",
    }
    parsed = RefitJob.parse(defaulted({"metadata": metadata, "spec": spec}, SCHEMA))
    return replace(parsed, status=status or JobStatus())


def pod(name, labels=(), **fields):
    return Pod(name, dict(labels), **{"running_since": NOW} | fields)


def commit(revision):
    """Its version is not its revision, so that a mix-up shows."""
    return revision and pb.Commit(revision=revision, run_id="r", run="run", version=revision * 10)


def replica(name, serving=None, target=None, **fields):
    refit = serving and pb.Refit(
        commit=commit(serving), transport="nixl", wire_bytes=1000, seconds=2, pause_seconds=0.25
    )
    return pb.Replica(
        **{"name": name, "pods": [name], "ready": bool(serving), "last_refit": refit} | fields,
        serving=commit(serving),
        target=commit(target or serving),
    )


def fleet(retained, *replicas, **fields):
    commits = [commit(revision) for revision in retained]
    pods = [name for each in replicas for name in each.pods]
    latest = commits[-1] if commits else None
    return pb.Fleet(latest=latest, retained=commits, replicas=replicas, pods=pods, **fields)

"""A RefitJob's status, and its form in JSON."""

import re
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any

from kuberefit.net.kube import Json
from kuberefit.net.protocol import DEFAULT_SET


@dataclass(frozen=True)
class Condition:
    type: str
    status: str
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int | None = None


@dataclass(frozen=True)
class LastRefit:
    revision: int = 0
    version: int = 0
    transport: str = ""
    seconds: float = 0
    pause_seconds: float = 0
    wire_bytes: int = 0
    bytes_per_second: int = 0
    install_path: str = ""
    install_reason: str = ""
    completion_time: datetime | None = None


@dataclass(frozen=True)
class JobStatus:
    """Of the job and its default weight set. Each of `weight_sets` is one too, with a `name`."""

    observed_generation: int | None = None
    conditions: tuple[Condition, ...] = ()
    release: str | None = None
    run: str | None = None
    target_revision: int | None = None
    target_version: int | None = None
    current_revision: int | None = None
    current_version: int | None = None
    trainer_ranks: int = 0
    replicas: int = 0
    ready_replicas: int = 0
    updated_replicas: int = 0
    last_refit: LastRefit | None = None
    name: str | None = None
    weight_sets: tuple["JobStatus", ...] | None = None

    @classmethod
    def parse(cls, body: Json) -> "JobStatus":
        values = _values(cls, body)
        conditions = body.get("conditions", ())
        values["conditions"] = tuple(Condition(**_values(Condition, c)) for c in conditions)
        if "lastRefit" in body:
            values["last_refit"] = LastRefit(**_values(LastRefit, body["lastRefit"]))
        values["weight_sets"] = tuple(map(cls.parse, body.get("weightSets", ()))) or None
        return cls(**values)

    @property
    def by_set(self) -> dict[str, "JobStatus"]:
        return {each.name or DEFAULT_SET: each for each in (self, *(self.weight_sets or ()))}

    @property
    def targets(self) -> dict[str, int]:
        return {name: each.target_revision or 0 for name, each in self.by_set.items()}

    def to_json(self) -> Json:
        body: Json = _to_json(self)
        return body

    def condition(self, type: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == type), None)


def timestamp(time: datetime) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ")


def _camel(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _values(kind: type, body: Json) -> Json:
    found = {f.name: body[_camel(f.name)] for f in fields(kind) if _camel(f.name) in body}
    return {k: datetime.fromisoformat(v) if k.endswith("_time") else v for k, v in found.items()}


def _to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {_camel(k): _to_json(v) for k, v in vars(value).items() if v is not None}
    if isinstance(value, tuple):
        return [_to_json(each) for each in value]
    return timestamp(value) if isinstance(value, datetime) else value

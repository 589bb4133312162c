"""A RefitJob's spec and status. The API server has filled in the CRD's defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from typing import Any

from kuberefit.net.kube import Json
from kuberefit.net.protocol import DEFAULT_SET
from kuberefit.rendezvous.steering import Steering
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit_operator import names

# What the API server gives a pod that names no terminationGracePeriodSeconds.
DEFAULT_GRACE_SECONDS = 30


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
    """Describes the job and its default weight set. Each of `weight_sets` is one too, by `name`."""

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


@dataclass(frozen=True)
class Requirement:
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))

    def __str__(self) -> str:
        if self.values:
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        return self.key if self.operator == "Exists" else f"!{self.key}"


@dataclass(frozen=True)
class Selector:
    """Matches pods by their labels. One that the spec leaves out is false, and matches nothing."""

    requirements: tuple[Requirement, ...]

    @classmethod
    def parse(cls, body: Json) -> "Selector":
        labels = [Requirement(k, "In", (v,)) for k, v in body.get("matchLabels", {}).items()]
        expressions = [
            Requirement(each["key"], each["operator"], tuple(each.get("values", ())))
            for each in body.get("matchExpressions", ())
        ]
        return cls((*labels, *expressions))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return bool(self) and all(each.matches(labels) for each in self.requirements)

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))


@dataclass(frozen=True)
class AgentNetwork:
    """Holds what the spec says of one role's sidecars, and None where it says nothing."""

    devices: Mapping[str, int] | None = None
    interface: str | None = None

    @classmethod
    def parse(cls, body: Json) -> "AgentNetwork":
        return cls(body.get("devices"), body.get("interface"))

    def filled_from(self, other: "AgentNetwork") -> "AgentNetwork":
        devices = other.devices if self.devices is None else self.devices
        return AgentNetwork(devices, self.interface or other.interface)


@dataclass(frozen=True)
class StoreSpec:
    claim_name: str
    url: str
    follow: bool
    secret_name: str
    service_account_name: str
    revisions: int
    resources: Json | None

    @classmethod
    def parse(cls, body: Json) -> "StoreSpec":
        return cls(
            claim_name=body.get("claimName", ""),
            url=body.get("url", ""),
            follow=body.get("follow", False),
            secret_name=body.get("secretName", ""),
            service_account_name=body.get("serviceAccountName", ""),
            revisions=body["revisions"],
            resources=body.get("resources"),
        )

    @property
    def place(self) -> str:
        return self.url or f"the claim {self.claim_name}"

    @property
    def writes_its_claim(self) -> bool:
        """Whether the job's own versions lie on the claim, which no other job may then write."""
        return not (self.url or self.follow)


@dataclass(frozen=True)
class RefitJob:
    namespace: str
    name: str
    uid: str
    generation: int
    resource_version: int
    deleting: bool
    trainers: Selector
    engines: Selector
    trainer_network: AgentNetwork
    engine_network: AgentNetwork
    replica_label: str | None
    steering: Steering
    agent_image: str | None
    agent_resources: Json | None
    shared_memory: str | int
    rendezvous_resources: Json | None
    store: StoreSpec | None
    topology_keys: tuple[str, ...]
    label_pods: bool
    inject_library: bool
    release: str | None
    # The value of the annotation that asks for new credentials.
    rotation: str
    status: JobStatus

    @classmethod
    def parse(cls, body: Json) -> "RefitJob":
        metadata, spec = body["metadata"], body["spec"]
        trainer, inference, agent = spec.get("trainer", {}), spec["inference"], spec["agent"]
        topology = spec.get("topology", {})
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            resource_version=int(metadata["resourceVersion"]),
            deleting="deletionTimestamp" in metadata,
            trainers=Selector.parse(trainer.get("selector", {})),
            engines=Selector.parse(inference.get("selector", {})),
            trainer_network=AgentNetwork.parse(trainer.get("agent", {})),
            engine_network=AgentNetwork.parse(inference.get("agent", {})),
            replica_label=inference.get("replicaLabel"),
            steering=Steering.parse(spec, metadata["name"]),
            agent_image=agent.get("image"),
            agent_resources=agent.get("resources"),
            shared_memory=agent["sharedMemory"],
            rendezvous_resources=spec.get("rendezvous", {}).get("resources"),
            store=StoreSpec.parse(spec["store"]) if "store" in spec else None,
            topology_keys=tuple(topology.get("keys", (names.ZONE_LABEL, names.HOST_LABEL))),
            label_pods=inference["labelPods"],
            # A CRD that is installed apart from the chart may be older than the operator.
            inject_library=inference.get("injectLibrary", True),
            release=spec.get("release"),
            rotation=metadata.get("annotations", {}).get(names.ROTATE, ""),
            status=JobStatus.parse(body.get("status", {})),
        )

    @property
    def policy(self) -> Policy:
        return self.steering.policy

    @property
    def grace_seconds(self) -> int:
        """How long a pod that is being stopped may take to hand over or to store a version."""
        return max(int(self.policy.timeout_seconds), DEFAULT_GRACE_SECONDS)

    def role(self, labels: Mapping[str, str]) -> str:
        """Return the agent's --role in a pod with these labels."""
        trains, serves = self.trainers.matches(labels), self.engines.matches(labels)
        if serves:
            return "auto" if trains else "inference"
        # A pod that the inference selector leaves out, such as an orchestrator, waits for nothing.
        return "trainer" if trains or self.engines else "auto"

    def may_publish(self, labels: Mapping[str, str]) -> bool:
        """Whether a pod with these labels gets the token to publish, and not only that to read."""
        trains, _ = self._sides(labels)
        return trains

    def may_serve(self, labels: Mapping[str, str]) -> bool:
        """Whether a pod with these labels counts as an engine's."""
        _, serves = self._sides(labels)
        return serves

    def network(self, labels: Mapping[str, str]) -> AgentNetwork:
        """Return the devices and the interface for the sidecar of a pod with these labels."""
        trains, serves = self._sides(labels)
        network = self.engine_network if serves else AgentNetwork()
        return network.filled_from(self.trainer_network) if trains else network

    def _sides(self, labels: Mapping[str, str]) -> tuple[bool, bool]:
        """Say whether a pod counts as the trainer's, and whether as an engine's."""
        trains, serves = self.trainers.matches(labels), self.engines.matches(labels)
        if trains or serves:
            return trains, serves
        # A side with no selector has the pods that no selector matches.
        return not self.trainers, not self.engines

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

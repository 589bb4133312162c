"""What a spec asks of the rendezvous and the agents: a policy, and each weight set's target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kuberefit.net.protocol import DEFAULT_SET, copy, is_held, pin_of
from kuberefit.v1.fleet_pb2 import Commit, Fleet, Policy


@dataclass(frozen=True)
class Steering:
    """Chooses the targets and the policy, for the operator and for a spec's file alike."""

    # Without the targets, which follow from the fleet.
    policy: Policy

    @classmethod
    def parse(cls, spec: Mapping[str, Any], name: str = "") -> "Steering":
        """Read a spec that has the CRD's defaults. `name` is the RefitJob's, if it has one."""
        inference = spec["inference"]
        policy = Policy(
            job=name,
            hold_target=spec["suspend"] or "pinRevision" in spec,
            suspend=spec["suspend"],
            pin_revision=spec.get("pinRevision"),
            max_unavailable=str(inference["maxUnavailable"]),
            max_version_lag=inference.get("maxVersionLag"),
            engine=inference["engine"],
            mode=inference["mode"],
            manual_install=inference["install"] == "Manual",
            in_flight=inference["inFlight"],
            keep_cache=not inference["resetCache"],
            no_readiness_gate=not inference["readinessGate"],
            serve_initial_weights=inference["serveInitialWeights"],
            transport=spec["transport"],
            # The CRD of release 0.2.0 lacks it, and a pipeline may apply the new one later.
            no_encrypt=not spec.get("encrypt", True),
            timeout_seconds=spec["timeoutSeconds"],
            writes_a_store="store" in spec and not spec["store"].get("follow"),
        )
        return cls(policy)

    def new_target(self, weight_set: str, old: int, fleet: Fleet) -> Commit | None:
        """Return the set's next target, or None if it stays at `old`. `fleet` is the set's."""
        held = [c for r in fleet.replicas for c in (r.serving, r.target) if c.revision]
        pin = pin_of(self.policy, weight_set)
        if old != pin and old in fleet.renumbered:
            return fleet.renumbered[old]
        if pinned := next((c for c in (*fleet.retained, *held) if c.revision == pin), None):
            return pinned
        if not is_held(self.policy, weight_set) and fleet.latest.revision > old:
            return fleet.latest
        # If the old target has been lost, the replicas still show what it was.
        return None if old else max(held, key=lambda commit: commit.revision, default=None)

    def policy_for(self, targets: Mapping[str, int]) -> Policy:
        policy = copy(self.policy)
        policy.target_revision = targets.get(DEFAULT_SET, 0)
        policy.target_revisions.update({name: at for name, at in targets.items() if name and at})
        return policy


def by_set(fleet: Fleet) -> dict[str, Fleet]:
    return {DEFAULT_SET: fleet, **dict(sorted(fleet.weight_sets.items()))}

"""What a real API server makes of the CRD."""

import pytest

from kuberefit.errors import RefitError
from kuberefit.net.kube import API_VERSION, ApiError, job_path
from kuberefit.rendezvous import spec as schema
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit_operator.job import RefitJob


def body_of(spec, name="grpo"):
    return {"apiVersion": API_VERSION, "kind": "RefitJob", "metadata": {"name": name}, "spec": spec}


def admitted(platform, spec, name="grpo"):
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    answer = platform.api.send("POST", job_path("default"), body_of(spec, name), **query)
    answer["metadata"]["resourceVersion"] = "1"
    return answer


def admit(platform, spec, name="grpo"):
    return RefitJob.parse(admitted(platform, spec, name))


def selecting(selector):
    return {"inference": {"selector": selector}}


def with_devices(devices):
    return {"trainer": {"agent": {"devices": devices}}}


def with_interface(name):
    return {"inference": {"agent": {"interface": name}}}


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"inference": {"maxUnavailable": 0}}, "from 1 to"),
        ({"inference": {"maxUnavailable": "0%"}}, "from 1% to 100%"),
        ({"inference": {"maxUnavailable": "half"}}, "from 1% to 100%"),
        ({"inference": {"engine": "tgi"}}, "supported values"),
        ({"inference": {"maxVersionLag": -1}}, "maxVersionLag"),
        ({"inference": {"replicaLabel": "a'] b"}}, "replicaLabel"),
        (selecting({}), "empty selector"),
        (selecting({"matchLabels": {"a,b": "c"}}), "label name"),
        (selecting({"matchLabels": {"a": "b),c"}}), "matchLabels"),
        (selecting({"matchExpressions": [{"key": "a", "operator": "In"}]}), "need values"),
        ({"pinRevision": 0}, "pinRevision"),
        ({"timeoutSeconds": 0}, "timeoutSeconds"),
        ({"agent": {"sharedMemory": "64GB"}}, "such as 64Gi or 64G, with no B"),
        ({"agent": {"sharedMemory": "64000K"}}, "such as 64Gi"),
        ({"agent": {"resources": {"requests": {"cpu": -1}}}}, "greater than or equal to 0"),
        ({"topology": {"keys": ["a zone"]}}, "topology.keys"),
        ({"topology": {"keys": list("abcdefghi")}}, "at most 8"),
        ({"release": "latest"}, "release"),
        ({"agent": {"sharedMemory": 64}}, "at least 1Mi"),
        ({"agent": {"resources": {"limits": {"memory": "lots"}}}}, "memory"),
        ({"inference": {"mode": "direct"}}, "supported values"),
        (with_devices({"memory": 1}), "extended resource name"),
        (with_devices({"kubernetes.io/hca": 1}), "extended resource name"),
        (with_devices({"requests.rdma/hca": 1}), "extended resource name"),
        (with_devices({"rdma..a/hca": 1}), "extended resource name"),
        (with_devices({"rdma/hca/a": 1}), "extended resource name"),
        (with_devices({"rdma/" + "a" * 64: 1}), "extended resource name"),
        (with_devices({"rdma/hca": 0}), "greater than or equal to 1"),
        (with_devices({"rdma/hca": "500m"}), "integer"),
        (with_interface("$(POD_IP)"), "interface"),
        (with_interface("net1,TLS=tcp"), "interface"),
        (with_interface("net1\n"), "interface"),
        (with_interface(""), "interface"),
        (with_interface("a" * 16), "interface"),
        ({"suspended": True}, "unknown field"),
        ({"suspend": "true"}, "boolean"),
        ({"encrypt": "no"}, "boolean"),
        ({"timeoutSeconds": True}, "integer"),
        ({"timeoutSeconds": 1.5}, "integer"),
        ({"pinRevision": 1 << 63}, "pinRevision"),
        ({"inference": []}, "object"),
        ({"inference": {"maxUnavailable": 0.5}}, "maxUnavailable"),
        ({"agent": {"sharedMemory": "1M"}}, "at least 1Mi"),
    ],
)
def test_a_bad_spec_is_refused_when_it_is_applied_and_in_a_file(platform, spec, complaint):
    with pytest.raises(ApiError, match=complaint):
        admit(platform, spec)
    with pytest.raises(RefitError, match=f"^spec.*{next(iter(spec))}"):
        schema.admit(body_of(spec))


@pytest.mark.parametrize(
    "spec",
    [
        {},
        None,
        {"inference": None, "suspend": None, "pinRevision": None},
        {"timeoutSeconds": 300.0, "inference": {"maxUnavailable": "1%", "maxVersionLag": 0}},
        {"agent": {"sharedMemory": "1Mi", "resources": {"limits": {"cpu": "500m", "memory": 1}}}},
        {"agent": {"sharedMemory": "1.1M"}},
        {"agent": {"resources": {"requests": {"cpu": 0.5}, "limits": {"cpu": 1, "rdma/hca": 1}}}},
        {"rendezvous": {"resources": {"requests": {"memory": "1G"}, "limits": {"memory": "1Gi"}}}},
        {"inference": {"maxUnavailable": "1"}, "topology": {"keys": []}, "release": "0.1.0"},
        {"agent": {"sharedMemory": "2e6"}},
        selecting({"matchLabels": {"a.b/c": ""}}),
        selecting({"matchExpressions": [{"key": "a", "operator": "Exists"}]}),
        with_devices({"rdma/hca_shared_devices_a": 1, "vpc.amazonaws.com/efa": 4}),
        with_interface("net1"),
    ],
)
def test_a_good_spec_in_a_file_is_what_the_api_server_makes_of_it(platform, spec):
    assert schema.admit(body_of(spec)) == admitted(platform, spec)["spec"]


@pytest.mark.parametrize("part", ["agent", "rendezvous"])
@pytest.mark.parametrize(
    ("resources", "complaint"),
    [
        ({"limits": {"mem": "1Gi"}}, "may have amounts of cpu"),
        ({"limits": {"cpu": True}}, "may have amounts of cpu"),
        ({"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}}, "has a request above"),
        ({"requests": {"cpu": 0.5}, "limits": {"cpu": "250m"}}, "has a request above"),
    ],
)
def test_resources_that_no_pod_could_have_are_refused(platform, part, resources, complaint):
    with pytest.raises(ApiError, match=f"spec.{part}.resources {complaint}"):
        admit(platform, {part: {"resources": resources}})


def test_each_of_the_crds_rules_is_checked_in_a_file_too():
    def messages(node):
        if isinstance(node, dict):
            yield from (rule["message"] for rule in node.get("x-kubernetes-validations", ()))
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, dict | list):
                yield from messages(child)

    assert set(messages(schema.crd())) == schema.RULES.keys()


@pytest.mark.parametrize("name", ["a.b", "a" * 58])
def test_a_name_that_cannot_name_a_service_is_refused(platform, name):
    with pytest.raises(ApiError, match="57 characters and no dot"):
        admit(platform, {}, name)


def test_the_defaults_are_the_documented_ones(platform):
    assert admit(platform, {}).policy == Policy(
        max_unavailable="100%",
        engine="custom",
        mode="Staged",
        in_flight="Keep",
        transport="auto",
        timeout_seconds=300,
        job="grpo",
    )


def test_every_policy_field_comes_from_the_spec(platform):
    inference = {
        "engine": "sglang",
        "mode": "Direct",
        "install": "Manual",
        "inFlight": "Abort",
        "resetCache": False,
        "readinessGate": False,
        "serveInitialWeights": True,
        "maxVersionLag": 0,
        "maxUnavailable": 3,
    }
    spec = {"inference": inference, "pinRevision": 41, "transport": "nixl", "timeoutSeconds": 7}
    spec |= {"suspend": True, "encrypt": False, "store": {"claimName": "weights"}}
    policy = admit(platform, spec).steering.policy_for({"": 41, "math": 3})
    assert policy == Policy(
        target_revision=41,
        pin_revision=41,
        target_revisions={"math": 3},
        suspend=True,
        hold_target=True,
        max_unavailable="3",
        max_version_lag=0,
        engine="sglang",
        mode="Direct",
        manual_install=True,
        in_flight="Abort",
        keep_cache=True,
        no_readiness_gate=True,
        serve_initial_weights=True,
        transport="nixl",
        timeout_seconds=7,
        no_encrypt=True,
        writes_a_store=True,
        job="grpo",
    )
    unset = set(Policy.DESCRIPTOR.fields_by_name) - {f.name for f, _ in policy.ListFields()}
    assert unset == {"locations", "removed", "terminating"}  # None is a part of the spec.


def test_a_job_that_an_older_crd_has_stored_means_what_it_did(platform):
    body = admitted(platform, {})
    expected = RefitJob.parse(body)
    del body["spec"]["encrypt"]
    assert RefitJob.parse(body) == expected

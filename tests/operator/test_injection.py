"""The patch that the webhook makes, and what a real API server does with it."""

import copy

import jsonpatch
import pytest

from kuberefit.net.kube import ApiError, path
from kuberefit_operator.release import Release
from kuberefit_operator.webhook import inject, warnings
from tests.operator import charts
from tests.operator.builders import job
from tests.operator.platform import pod_manifest

LABELS = {"kuberefit.dev/job": "grpo"}
BARE = {
    "metadata": {"generateName": "engine-", "labels": LABELS},
    "spec": {"containers": [{"name": "main"}]},
}
CROWDED = {
    "metadata": {"name": "p", "labels": LABELS, "annotations": {"a/b~c": "d"}},
    "fromTheFuture": {"x": [1, None]},
    "spec": {
        "futureField": True,
        "securityContext": {"runAsUser": 0, "fsGroup": 7},
        "imagePullSecrets": [{"name": "mine"}],
        "initContainers": [{"name": "mesh", "restartPolicy": "Always", "future": 1}],
        "containers": [
            {
                "name": "a",
                "ports": [{"containerPort": 7631}],
                "securityContext": {"privileged": True},
            },
            {"name": "b", "volumeMounts": [{"name": "data", "mountPath": "/data"}]},
        ],
        "volumes": [{"name": "data", "futureSource": {}}],
    },
}


RELEASE = Release("0.3.0", "operator:1", "agent:1")


def injected(pod, refit_job=None, request="1", release=RELEASE, **values):
    patch = inject(pod, refit_job or job(), release, charts.settings(**values), request)
    return jsonpatch.apply_patch(pod, patch)


def sidecar(pod, *arguments, **values):
    return injected(pod, *arguments, **values)["spec"]["initContainers"][-1]


def is_kept(before, after):
    if isinstance(before, dict):
        return all(key in after and is_kept(value, after[key]) for key, value in before.items())
    if isinstance(before, list):
        return len(after) >= len(before) and all(map(is_kept, before, after))
    return before == after


@pytest.mark.parametrize("pod", [BARE, CROWDED])
def test_the_patch_only_adds_and_is_empty_the_second_time(pod):
    values = {"image": {"pullSecrets": ["mine", "ours"]}}
    assert is_kept(pod, injected(pod, **values))
    for grpo in (job(), job(inference={"injectLibrary": False})):
        result = injected(pod, grpo, **values)
        assert inject(result, grpo, RELEASE, charts.settings(**values), "2") == []
    spec = result["spec"]
    assert [each["name"] for each in spec["imagePullSecrets"]] == ["mine", "ours"]
    assert spec.get("securityContext") == pod["spec"].get("securityContext")
    for before, after in zip(pod["spec"]["containers"], spec["containers"], strict=True):
        ours = {"name": "kuberefit", "mountPath": "/run/kuberefit"}
        assert after == before | {"volumeMounts": [*before.get("volumeMounts", []), ours]}


@pytest.mark.parametrize(
    ("app", "own", "seconds"), [("trainer", 30, 900), ("trainer", 5, 5), ("engine", 30, 30)]
)
def test_a_trainer_with_the_default_grace_period_gets_the_time_of_a_refit(app, own, seconds):
    pod = copy.deepcopy(BARE)
    pod["metadata"]["labels"]["app"], pod["spec"]["terminationGracePeriodSeconds"] = app, own
    grpo = job(timeoutSeconds=900, trainer={"selector": {"matchLabels": {"app": "trainer"}}})
    assert injected(pod, grpo)["spec"]["terminationGracePeriodSeconds"] == seconds


@pytest.mark.parametrize(("restarts", "seconds"), [("Always", 30), ("OnFailure", 900)])
def test_with_no_selectors_a_pod_that_never_ends_by_itself_keeps_that_period(restarts, seconds):
    pod = copy.deepcopy(BARE)
    pod["spec"] |= {"restartPolicy": restarts, "terminationGracePeriodSeconds": 30}
    spec = injected(pod, job(timeoutSeconds=900))["spec"]
    assert spec["terminationGracePeriodSeconds"] == seconds


def test_the_sidecar_is_not_root_in_a_pod_that_is():
    assert sidecar(CROWDED)["securityContext"]["runAsUser"] == 65532
    assert "runAsUser" not in sidecar(BARE)["securityContext"]


def test_the_sidecar_takes_a_port_that_is_free():
    assert "--http-port=7632" in sidecar(CROWDED)["args"]
    on_host = copy.deepcopy(BARE)
    on_host["spec"]["hostNetwork"] = True
    assert sidecar(on_host, None, "one")["ports"] != sidecar(on_host, None, "two")["ports"]
    assert "ClusterFirstWithHostNet" in warnings(on_host)[0]
    assert warnings(BARE) == []


def test_the_spec_sets_the_image_the_resources_and_the_volume_and_the_chart_adds_rdma():
    agent = {"image": "mine:1", "resources": {"limits": {"memory": "9Gi"}}, "sharedMemory": "8Gi"}
    rdma = {
        "devices": {"rdma/hca": 1},
        "ipcLock": True,
        "env": [{"name": "UCX_TLS", "value": "rc"}],
    }
    spec = injected(BARE, job(agent=agent), agent=rdma)["spec"]
    container = spec["initContainers"][-1]
    assert container["image"] == "mine:1"
    assert container["resources"] == {"limits": {"memory": "9Gi", "rdma/hca": 1}}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert container["env"][-1] == {"name": "UCX_TLS", "value": "rc"}
    assert spec["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}


def test_a_limit_below_the_charts_default_request_lowers_that_request():
    resources = sidecar(BARE, agent={"resources": {"limits": {"memory": "256Mi"}}})["resources"]
    assert resources["requests"] == {"cpu": "100m", "memory": "256Mi"}


def test_a_variable_written_with_no_quotes_reaches_the_sidecar_as_text():
    values = [3, 10_000_000, 0.5, True, "007"]
    env = [{"name": f"V{n}", "value": value} for n, value in enumerate(values)]
    given = sidecar(BARE, agent={"env": env})["env"][-len(env) :]
    assert [each["value"] for each in given] == ["3", "10000000", "0.5", "true", "007"]


def network_of(container):
    interfaces = [arg.partition("=")[2] for arg in container["args"] if "--interface=" in arg]
    return container["resources"].get("limits", {}), *interfaces


TRAINERS = {"selector": {"matchLabels": {"trains": "yes"}}}
ENGINES = {"selector": {"matchLabels": {"serves": "yes"}}}
FOR_TRAINERS = {"agent": {"devices": {"rdma/t": 1}, "interface": "net1"}}
FOR_ENGINES = {"agent": {"devices": {"rdma/e": 2}}}


@pytest.mark.parametrize(
    ("trainers", "engines", "labels", "expected"),
    [
        (TRAINERS, ENGINES, ["trains"], ({"rdma/t": 1}, "net1")),
        (TRAINERS, ENGINES, ["serves"], ({"rdma/e": 2},)),
        (TRAINERS, ENGINES, ["trains", "serves"], ({"rdma/e": 2}, "net1")),
        (TRAINERS, ENGINES, [], ({"rdma/chart": 1},)),
        (TRAINERS, {}, [], ({"rdma/e": 2},)),
        ({}, ENGINES, [], ({"rdma/t": 1}, "net1")),
        ({}, {}, [], ({"rdma/e": 2}, "net1")),
        (TRAINERS, ENGINES | {"agent": {}}, ["serves"], ({"rdma/chart": 1},)),
        (TRAINERS, ENGINES | {"agent": {"devices": {}}}, ["serves"], ({},)),
        ({}, {"agent": {"devices": {}}}, [], ({}, "net1")),
    ],
)
def test_a_sidecar_gets_the_devices_and_the_interface_of_its_pods_roles(
    trainers, engines, labels, expected
):
    refit_job = job(trainer=FOR_TRAINERS | trainers, inference=FOR_ENGINES | engines)
    pod = BARE | {"metadata": {"labels": LABELS | dict.fromkeys(labels, "yes")}}
    assert network_of(sidecar(pod, refit_job, agent={"devices": {"rdma/chart": 1}})) == expected


@pytest.mark.parametrize(
    ("trainers", "engines", "labels", "release", "key"),
    [
        (TRAINERS, ENGINES, ["trains"], "0.3.0", "address"),
        (TRAINERS, ENGINES, ["serves"], "0.3.0", "read-address"),
        (TRAINERS, ENGINES, ["trains", "serves"], "0.3.0", "address"),
        (TRAINERS, ENGINES, [], "0.3.0", "read-address"),
        (TRAINERS, {}, [], "0.3.0", "read-address"),
        ({}, ENGINES, [], "0.3.0", "address"),
        ({}, {}, [], "0.3.0", "address"),
        (TRAINERS, ENGINES, ["serves"], "0.2.0", "address"),
    ],
)
def test_a_pod_gets_only_the_address_that_its_role_needs(trainers, engines, labels, release, key):
    pod = BARE | {"metadata": {"labels": LABELS | dict.fromkeys(labels, "yes")}}
    refit_job = job(trainer=dict(trainers), inference=dict(engines))
    spec = injected(pod, refit_job, release=Release(release, "", ""))["spec"]
    secrets = [volume["secret"] for volume in spec["volumes"] if "secret" in volume]
    (secret,) = [each for each in secrets if each["secretName"] == "refit-grpo"]
    assert secret["items"] == [{"key": key, "path": "address"}]
    assert "secretKeyRef" not in str(spec)


def with_containers(*containers, **annotations):
    metadata = {"labels": LABELS | {"serves": "yes"}, "annotations": annotations}
    return {"metadata": metadata, "spec": {"containers": list(containers)}}


def equipped(pod, *arguments, **values):
    """The names of the containers that get the library."""
    containers = injected(pod, *arguments, **values)["spec"]["containers"]
    return "".join(each["name"] for each in containers if "kuberefit-library" in str(each))


@pytest.mark.parametrize(
    ("second", "default", "expected"),
    [
        ({}, None, "a"),
        ({}, "b", "b"),
        ({"image": "lmsysorg/sglang:v1"}, "a", "b"),
        ({"args": ["exec vllm serve m"]}, None, "b"),
        ({"resources": {"limits": {"nvidia.com/gpu": 4}}}, None, "b"),
        ({"resources": {"claims": [{"name": "cards"}]}}, None, "b"),
    ],
)
def test_the_library_goes_to_the_container_that_runs_the_engine(second, default, expected):
    annotation = {"kubectl.kubernetes.io/default-container": default}
    assert (
        equipped(with_containers({"name": "a"}, {"name": "b"} | second, **annotation)) == expected
    )


def test_no_library_goes_to_a_trainer_to_a_job_of_0_2_0_or_to_one_that_declines():
    pod = with_containers({"name": "a"})
    assert equipped(pod, job(inference=dict(ENGINES))) == "a"
    assert equipped(pod, job(trainer={"selector": ENGINES["selector"]})) == ""
    assert equipped(pod, job(inference={"injectLibrary": False})) == ""
    assert equipped(pod, release=Release("0.2.0", "", "")) == ""


def test_a_pods_own_python_path_is_extended_in_its_place():
    env = [{"name": "A", "value": "/a"}, {"name": "PYTHONPATH", "value": "$(A)"}, {"name": "B"}]
    spec = injected(with_containers({"name": "a", "env": env}))["spec"]
    ours = {"name": "PYTHONPATH", "value": "/run/kuberefit-library/first:$(A)"}
    assert spec["containers"][0]["env"] == [env[0], ours, env[2]]
    assert len(spec["initContainers"]) == 2


def test_any_other_python_path_is_recorded_as_the_engine_would_have_seen_it():
    variable = {"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}
    shared = {
        "image": "engine:1",
        "envFrom": [{"configMapRef": {"name": "all"}}],
        "securityContext": {"runAsUser": 7},
    }
    pod = with_containers({"name": "a", "env": [variable], **shared})
    limits = {"cpu": 1, "memory": "1Gi"}
    agent = {"image": "mine:1", "resources": {"limits": limits | {"rdma/hca": 1}}}
    spec = injected(pod, job(agent=agent), agent={"ipcLock": True})["spec"]
    copier, recorder, _ = spec["initContainers"]
    assert (copier["image"], copier["securityContext"]["runAsNonRoot"]) == ("mine:1", True)
    assert shared.items() <= recorder.items() and recorder["env"][0] == variable
    assert copier["resources"] == recorder["resources"] == {"limits": limits}
    assert "valueFrom" not in str(spec["containers"])


@pytest.fixture(scope="module")
def grpo(platform):
    created = platform.create_job(platform.namespace("injection"), "grpo")
    yield created
    created.delete()


def admit(platform, manifest):
    return platform.api.send("POST", path("v1", "pods", "injection"), manifest, dryRun="All")


def test_an_injected_pod_meets_the_restricted_profile_and_keeps_its_service_account(platform, grpo):
    enforce = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    where = "/api/v1/namespaces/injection"
    platform.api.send("PATCH", where, enforce, "merge-patch+json")
    manifest = pod_manifest("p", LABELS)
    manifest["spec"]["containers"][0]["securityContext"] = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    spec = admit(platform, manifest)["spec"]
    platform.api.send("PATCH", where, {"metadata": {"labels": None}}, "merge-patch+json")
    assert [(c["name"], c.get("restartPolicy")) for c in spec["initContainers"]] == [
        ("kuberefit-library", None),
        ("kuberefit-library-path-0", None),
        ("kuberefit-agent", "Always"),
    ]
    assert spec["serviceAccountName"] == "default"
    assert "kuberefit-token" not in str(spec["containers"])


@pytest.mark.parametrize("name", ["typo", "", "Not.A_Job"])
def test_a_pod_that_names_a_missing_job_is_refused_with_that_reason(platform, grpo, name):
    with pytest.raises(ApiError, match=f"RefitJob '{name}', which does not exist"):
        admit(platform, pod_manifest("p", {"kuberefit.dev/job": name}))


def test_the_api_server_admits_each_roles_devices_and_keeps_an_empty_set_of_them(platform, grpo):
    devices = {"vpc.amazonaws.com/efa": 2, "rdma/hca_shared_devices_a": 1}
    spec = {
        "trainer": TRAINERS | {"agent": {"devices": devices, "interface": "bond0.100"}},
        "inference": ENGINES | {"agent": {"devices": {}}},
    }
    created = platform.create_job("injection", "networks", spec)

    def network(*roles):
        labels = {"kuberefit.dev/job": "networks"} | dict.fromkeys(roles, "yes")
        return network_of(admit(platform, pod_manifest("p", labels))["spec"]["initContainers"][-1])

    try:
        assert network("trains") == ({name: str(n) for name, n in devices.items()}, "bond0.100")
        assert network("trains", "serves") == ({}, "bond0.100")
    finally:
        created.delete()

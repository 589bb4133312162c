import shutil
import tomllib

import pytest
import yaml

from tests.operator import charts
from tests.operator.builders import CRD
from tests.operator.platform import CHART, RELEASE
from tests.support.control_plane import CommandFailed
from tests.support.programs import ROOT


def test_the_chart_installs_the_crd_from_its_one_source():
    assert charts.of_kind("CustomResourceDefinition") == [CRD]


def test_the_chart_and_the_examples_name_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    (image,) = yaml.safe_load((ROOT / "examples/kustomization.yaml").read_text())["images"]
    assert image["newTag"] == version == charts.settings().release


def test_listed_namespaces_get_roles_and_no_cluster_wide_right_but_to_its_own_webhook():
    values = {"namespaces": ["a", "123"], "installCRD": False}
    roles = charts.of_kind("Role", **values)
    assert [role["metadata"]["namespace"] for role in roles] == ["a", "123", "ops"]
    (role,) = charts.of_kind("ClusterRole", **values)
    assert [rule["resourceNames"] for rule in role["rules"]] == [["kuberefit-operator.ops"]]
    assert charts.of_kind("ClusterRole", **values, certificate={"certManager": True}) == []


def test_the_webhook_can_be_left_out():
    assert charts.of_kind("MutatingWebhookConfiguration", webhook=False) == []


def test_placement_reaches_the_operator_and_each_rendezvous():
    values = {"nodeSelector": {"pool": "cpu"}, "priorityClassName": "high"}
    values["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    (deployment,) = charts.of_kind("Deployment", **values)
    assert values.items() <= deployment["spec"]["template"]["spec"].items()
    assert charts.settings(**values).rendezvous_placement == values


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"namespace": ["a"]}, "namespace"),
        ({"agent": {"ipcLock": "yes"}}, "ipcLock"),
        ({"agent": {"resources": {"limits": {"memory": "4GB"}}}}, "memory"),
        ({"rendezvous": {"resources": {"limits": {"mem": "4Gi"}}}}, "mem"),
        ({"image": {"digests": {"agent": "abc"}}}, "digests"),
        ({"certificate": {"secretName": "mine"}}, "caBundle"),
    ],
)
def test_a_mistyped_value_is_refused_by_name(values, named):
    with pytest.raises(CommandFailed, match=named):
        charts.render(**values)


@pytest.mark.parametrize(
    ("values", "warns"),
    [
        ('{"devices": {"rdma/hca": 1}}', True),
        ('{"devices": {"rdma/hca": 1}, "ipcLock": true}', False),
        ('{"ipcLock": false}', False),
    ],
)
def test_the_notes_warn_of_devices_that_may_not_lock_memory(platform, values, warns):
    upgrade = ["upgrade", *RELEASE, f"--set-json=agent={values}"]
    notes = platform.clients.helm(*upgrade, "--dry-run=server").partition("NOTES:")[2]
    assert ("Set agent.ipcLock=true" in notes) == warns


@pytest.mark.parametrize("options", [[], ["--set=certificate.certManager=true"]])
def test_every_rendering_has_the_same_bytes(options):
    assert charts.template(*options) == charts.template(*options)


def test_by_default_two_replicas_are_spread_and_have_a_disruption_budget():
    (deployment,), (budget,) = map(charts.of_kind, ["Deployment", "PodDisruptionBudget"])
    spread = deployment["spec"]["template"]["spec"]["topologySpreadConstraints"]
    assert (deployment["spec"]["replicas"], budget["spec"]["maxUnavailable"]) == (2, 1)
    selectors = [budget["spec"]["selector"], *(each["labelSelector"] for each in spread)]
    assert selectors == [deployment["spec"]["selector"]] * 3


def test_digests_labels_and_annotations_reach_their_objects():
    digests = {"operator": "sha256:" + "a" * 64, "agent": "sha256:" + "b" * 64}
    marks = {"team": "rl", "app.kubernetes.io/name": "theirs"}
    values = dict.fromkeys(
        ["podLabels", "podAnnotations", "commonLabels", "commonAnnotations"], marks
    )
    values["image"] = {"digests": digests}
    (deployment,), settings = charts.of_kind("Deployment", **values), charts.settings(**values)
    for metadata in (deployment["metadata"], deployment["spec"]["template"]["metadata"]):
        assert metadata["labels"]["team"] == metadata["annotations"]["team"] == "rl"
        assert metadata["labels"]["app.kubernetes.io/name"] == "kuberefit"
    assert settings.pod_labels == settings.pod_annotations == marks
    assert settings.rendezvous_image.endswith("@" + digests["operator"])
    assert settings.agent_image.endswith("@" + digests["agent"])


@pytest.mark.parametrize("issuer", [{}, {"name": "ours", "kind": "ClusterIssuer"}])
def test_cert_managers_certificate_is_the_one_that_is_mounted_and_injected(issuer):
    values = {"certificate": {"certManager": True, "issuerRef": issuer}}
    *_, certificate = charts.of_kind("Certificate", **values)
    (webhook,) = charts.of_kind("MutatingWebhookConfiguration", **values)
    (deployment,) = charts.of_kind("Deployment", **values)
    source = webhook["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
    assert source == "{namespace}/{name}".format(**certificate["metadata"])
    volume = deployment["spec"]["template"]["spec"]["volumes"][-1]
    assert volume["secret"]["secretName"] == certificate["spec"]["secretName"]
    service = webhook["webhooks"][0]["clientConfig"]["service"]
    assert certificate["spec"]["dnsNames"] == ["{name}.{namespace}.svc".format(**service)]
    issuers = [each["metadata"]["name"] for each in charts.of_kind("Issuer", **values)]
    assert certificate["spec"]["issuerRef"]["name"] in (issuers or ["ours"])
    assert not charts.settings(**values).webhook_configuration


@pytest.mark.parametrize("release", ["0_1_0", "0_2_0"])
def test_an_earlier_charts_values_give_the_same_objects_with_no_new_defaults(tmp_path, release):
    """`helm upgrade --reuse-values` takes the old chart's defaults in place of the new one's."""
    old = ROOT / f"tests/compatibility/values_{release}.yaml"
    shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(old, tmp_path / "chart/values.yaml")
    assert charts.template(chart=tmp_path / "chart") == charts.template(f"--values={old}")


def test_the_api_server_takes_a_release_with_a_dot_in_its_name(platform, tmp_path):
    file = tmp_path / "all.yaml"
    file.write_text(charts.template("--namespace=default", "--set=installCRD=false", name="a.prod"))
    assert "service/a-prod-operator" in platform.clients.kubectl(
        "create", "-f", file, "--dry-run=server"
    )

import tomllib

import pytest
import yaml

from tests.operator import charts
from tests.operator.builders import CRD
from tests.operator.platform import CHART, OPERATOR, SYSTEM
from tests.support.control_plane import CommandFailed
from tests.support.programs import ROOT


def test_the_chart_installs_the_crd_from_its_one_source():
    assert charts.of_kind("CustomResourceDefinition") == [CRD]


def test_the_chart_and_the_examples_name_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    (image,) = yaml.safe_load((ROOT / "examples/kustomization.yaml").read_text())["images"]
    assert f"{image['newName']}:{image['newTag']}" == charts.settings().agent_image


def test_listed_namespaces_get_roles_and_nothing_cluster_wide():
    values = {"namespaces": ["a", "123"], "installCRD": False}
    assert [r["metadata"]["namespace"] for r in charts.of_kind("Role", **values)] == ["a", "123"]
    cluster_wide = {x["kind"] for x in charts.render(**values) if "namespace" not in x["metadata"]}
    assert cluster_wide == {"MutatingWebhookConfiguration"}


def test_the_webhook_can_be_left_out():
    assert charts.of_kind("MutatingWebhookConfiguration", webhook=False) == []


def test_placement_reaches_the_operator_and_each_rendezvous():
    values = {"nodeSelector": {"pool": "cpu"}, "priorityClassName": "high"}
    (deployment,) = charts.of_kind("Deployment", **values)
    assert values.items() <= deployment["spec"]["template"]["spec"].items()
    assert charts.settings(**values).rendezvous_placement == values


@pytest.mark.parametrize(
    ("values", "named"),
    [({"namespace": ["a"]}, "namespace"), ({"agent": {"ipcLock": "yes"}}, "ipcLock")],
)
def test_a_mistyped_value_is_refused_by_name(values, named):
    with pytest.raises(CommandFailed, match=named):
        charts.render(**values)


def test_an_upgrade_keeps_the_webhooks_certificate(platform):
    live = platform.clients.get("secret", OPERATOR, "-n", SYSTEM)["data"]
    upgrade = ["upgrade", "kuberefit", CHART, "-n", SYSTEM, "--set=logFormat=json"]
    planned = platform.clients.helm(*upgrade, "--dry-run=server")
    assert f"tls.key: {live['tls.key']}" in planned
    assert f"caBundle: {live['ca.crt']}" in planned


@pytest.mark.parametrize(
    ("values", "warns"),
    [
        ('{"devices": {"rdma/hca": 1}}', True),
        ('{"devices": {"rdma/hca": 1}, "ipcLock": true}', False),
        ('{"ipcLock": false}', False),
    ],
)
def test_the_notes_warn_of_devices_that_may_not_lock_memory(platform, values, warns):
    upgrade = ["upgrade", "kuberefit", CHART, "-n", SYSTEM, f"--set-json=agent={values}"]
    notes = platform.clients.helm(*upgrade, "--dry-run=server").partition("NOTES:")[2]
    assert ("Set agent.ipcLock=true" in notes) == warns

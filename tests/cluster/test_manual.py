"""The manual's commands for Kubernetes, as written and in a new user's order.

The node has the images already, under the registry `localhost`, so `docker` does nothing here.
"""

import json
import time

import pytest

from tests.cluster.example import remove_the_chart
from tests.docs.pages import block
from tests.operator.toy import cold_logits
from tests.support.control_plane import eventually
from tests.support.programs import ROOT

SERVICES = "/api/v1/namespaces/default/services"
PATCH = """kubectl patch refitjob/grpo --type=merge -p '{"spec": {"""


@pytest.fixture(scope="module")
def follow(cluster):
    def follow(script):
        script = script.replace("REGISTRY=registry.example.com/rl\n", "")
        return cluster.shell(f"REGISTRY=localhost; docker() {{ :; }}\n{script}", ROOT)

    yield follow
    cluster.kubectl("delete", "-k", ROOT / "examples", "--ignore-not-found")
    remove_the_chart(cluster, "kuberefit-system")


def trainers_logits(cluster):
    checkpoint = cluster.run("kubectl", "get", "--raw", f"{SERVICES}/trainer:8000/proxy/checkpoint")
    return cold_logits(checkpoint, world_size=1)


def served_logits(cluster):
    return json.loads(cluster.kubectl("get", "--raw", f"{SERVICES}/engine:8000/proxy/"))["logits"]


def train(cluster):
    cluster.kubectl("create", "--raw", f"{SERVICES}/trainer:8000/proxy/step", "-f", "/dev/null")
    return trainers_logits(cluster)


def await_status(cluster, path, value):
    condition = f"--for=jsonpath={{.status.{path}}}={value}"
    cluster.kubectl("wait", "refitjob/grpo", condition, "--timeout=240s")


def test_the_readmes_commands_give_a_job_that_waits_for_its_trainer(cluster, follow):
    follow(block("REGISTRY=registry.example.com/rl\nfor "))
    await_status(cluster, 'conditions[?(@.type=="Connected")].status', True)
    cluster.kubectl("delete", "refitjob/grpo", "--cascade=foreground")
    cluster.helm("uninstall", "kuberefit", "-n", "kuberefit-system", "--wait")


def test_the_example_serves_its_trainers_weights_and_prints_what_the_page_shows(cluster, follow):
    follow(block("helm install"))
    *_, answer, _heading, _row = follow(block("kubectl apply -k")).splitlines()
    assert json.loads(answer)["logits"] == trainers_logits(cluster)
    # The last word is the job's age.
    shown = block("NAME ", language="").split()[:-1]
    eventually(lambda: cluster.kubectl("get", "refitjobs").split()[:-1] == shown, "the page's row")


def test_the_job_is_suspended_pinned_and_let_go(cluster, follow):
    suspend, pin, let_go = block(f'{PATCH}"suspend"').splitlines()
    follow(suspend)
    await_status(cluster, 'conditions[?(@.type=="Ready")].reason', "Suspended")
    logits = {1: trainers_logits(cluster), 2: train(cluster)}
    time.sleep(3)  # Longer than a refit.
    assert served_logits(cluster) == logits[1]
    for command, version in ((let_go, 2), (pin, 1), (let_go, 2)):
        follow(command)
        await_status(cluster, "currentVersion", version)
        assert served_logits(cluster) == logits[version]


def test_refits_go_on_after_a_rotation_and_an_upgrade(cluster, follow):
    before = cluster.get("secret/refit-grpo")["data"]
    follow(block("kubectl annotate"))
    eventually(lambda: cluster.get("secret/refit-grpo")["data"] != before, "new credentials")
    follow(block("helm upgrade"))
    follow(block(f'{PATCH}"release"'))
    third = train(cluster)
    await_status(cluster, "currentVersion", 3)
    assert served_logits(cluster) == third
    watch_briefly = 'kuberefit() { timeout 10 kuberefit "$@" || [ $? = 124 ]; }'
    assert "RefitJob default/grpo" in follow(f"{watch_briefly}\n{block('kubectl get refitjobs')}")

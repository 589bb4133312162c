"""One job's life on two real nodes. The tests are its steps, and run in order."""

import base64
import hashlib
import json
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.cluster import images, node, packages, zones
from tests.cluster.example import NAMESPACE, SYSTEM, Example, remove_the_chart
from tests.docs.pages import block
from tests.operator.platform import CHART
from tests.support import stock
from tests.support.buckets import Seaweed
from tests.support.control_plane import CommandFailed, eventually
from tests.support.programs import ROOT

EXAMPLES = ROOT / "examples"
CHILDREN = "secrets,serviceaccounts,roles,rolebindings,networkpolicies,services,deployments,pods"
OURS = "--selector=app.kubernetes.io/managed-by=kuberefit"
RELEASE = ["kuberefit", CHART, "-n", SYSTEM, "--wait"]


@pytest.fixture(scope="module")
def example(cluster):
    for namespace in (SYSTEM, NAMESPACE):
        cluster.kubectl("create", "namespace", namespace)
        enforce = "pod-security.kubernetes.io/enforce=restricted"
        cluster.kubectl("label", "namespace", namespace, enforce)
    if cluster.prefix:  # The operator, the rendezvous and the trainer begin on the first.
        cluster.kubectl("cordon", node.SECOND.name)
    yield Example(cluster)
    cluster.kubectl("delete", "namespace", NAMESPACE, "--wait=false")
    remove_the_chart(cluster, SYSTEM)


def rendezvous(example):
    pods = example.get("pods", "--selector=kuberefit.dev/rendezvous")["items"]
    return [(pod["metadata"]["uid"], pod["spec"]["containers"][0]["args"]) for pod in pods]


def test_a_job_of_the_last_release_goes_on_under_the_new_chart(cluster, example):
    old_chart = images.OLD_SOURCE / "charts/kuberefit"
    cluster.helm("install", "kuberefit", old_chart, "-n", SYSTEM, "--wait")
    example.kubectl("apply", "-k", images.OLD_SOURCE / "examples")
    example.kubectl("rollout", "status", "deployment/trainer")
    example.wait("replicas", 2)
    example.wait("currentVersion", example.train())
    example.check_served(1, replicas=2)
    lives, engines, before = example.lives(), example.engines(), rendezvous(example)

    cluster.helm("upgrade", *RELEASE, f"--values={old_chart / 'values.yaml'}")
    # Only the new operator writes that key, so it has taken the job over.
    eventually(lambda: "read-address" in example.get("secret/refit-grpo")["data"], "its Secret")
    example.wait("release", images.OLD_VERSION)
    example.kubectl("apply", "-f", images.OLD_SOURCE / "examples/refitjob.yaml")
    for _ in range(2):
        example.wait("currentVersion", example.train())
    example.check_served(3, replicas=2)
    assert (example.lives(), example.engines(), rendezvous(example)) == (lives, engines, before)
    example.kubectl("scale", "deployment/engine", "--replicas=3")
    example.check_served(3, replicas=3)
    assert example.sidecars() == {f"localhost/kuberefit-agent:{images.OLD_VERSION}"}


def test_the_job_moves_to_this_release_and_new_engines_take_no_traffic_at_first(example):
    example.set(release=images.VERSION)
    example.wait("release", images.VERSION)
    example.kubectl("delete", "deployments", "trainer", "engine", "--cascade=foreground")
    example.kubectl("apply", "-k", EXAMPLES)
    example.logits.clear()
    example.wait("trainerRanks", 2)
    example.wait("replicas", 2)
    example.kubectl("rollout", "status", "deployment/trainer")
    containers_ready = "--for=jsonpath={.status.containerStatuses[0].ready}=true"
    example.kubectl("wait", "pods", "--selector=app=engine", containers_ready, "--timeout=120s")
    assert [each["status"] for each in example.engines().values()] == ["False", "False"]
    (behind,) = example.get("endpointslices", "-l", "kubernetes.io/service-name=engine")["items"]
    assert [each["conditions"]["ready"] for each in behind["endpoints"]] == [False, False]
    assert example.sidecars() == {f"localhost/kuberefit-agent:{images.VERSION}"}


def test_the_agents_image_is_small_and_its_doctor_looks_at_the_shared_volume(example):
    inside = ["exec", min(example.engines()), "-c", "kuberefit-agent", "--"]
    report = example.kubectl(*inside, "kuberefit", "doctor")
    assert re.search(r"ok +NIXL", report) and re.search(
        r"ok +Shared memory +/run/kuberefit", report
    )
    assert "torch" not in example.kubectl(*inside, "pip", "list")
    megabytes = example.kubectl(*inside, "sh", "-c", "du -sx -BMB / 2>/dev/null; true")
    assert int(megabytes.partition("MB")[0]) < 760


def test_three_versions_are_served_exactly_and_readiness_does_not_flap(example):
    ready = []
    for version, transport in enumerate(["auto", "nixl", "sendrecv"], 1):
        example.set(transport=transport)
        assert example.train() == version
        example.wait("currentVersion", version)
        example.check_served(version, replicas=2)
        assert transport in ("auto", example.status["lastRefit"]["transport"])
        ready.append(example.engines())
    assert ready[0] == ready[1] == ready[2]
    example.set(transport="auto")


def test_one_copy_crosses_to_the_second_zone_and_no_other_pod_reaches_the_job(cluster, example):
    zones.require(cluster)
    example.kubectl("apply", "-f", EXAMPLES / "network-policy.yaml")
    with zones.only_on(cluster, node.SECOND):
        example.kubectl("scale", "deployment/engine", "--replicas=4")
        example.check_served(3, replicas=4)
        zones.check_an_outsider_reaches_nothing(example)
    with zones.counting(cluster, example) as crossed:
        example.wait("currentVersion", example.train())
    example.check_served(4, replicas=4)
    one_copy = example.status["lastRefit"]["wireBytes"] / 4
    assert one_copy <= crossed() < 1.5 * one_copy


def test_the_fleet_goes_on_while_a_node_is_cut_off_and_is_whole_once_that_is_back(cluster, example):
    if not cluster.prefix:  # The later steps count on these versions.
        for _ in range(2):
            example.wait("currentVersion", example.train())
    zones.require(cluster)
    lives = example.lives()
    node.set_link(cluster, "down")
    try:
        version, near = example.train(), zones.pods_on(example, node.FIRST, "app=engine")
        eventually(lambda: {zones.version_at(cluster, ip) for ip in near} == {version}, "a refit")
        example.wait("replicas", 2)
    finally:
        node.set_link(cluster, "up")
    example.wait("updatedReplicas", 4)
    example.check_served(5, replicas=4)
    assert example.lives() == lives
    example.kubectl("delete", "-f", EXAMPLES / "network-policy.yaml")
    example.kubectl("scale", "deployment/engine", "--replicas=2")
    example.wait("replicas", 2)


def test_an_engines_pod_holds_only_the_token_to_read_and_cannot_publish(example):
    inside = ["exec", min(example.engines()), "-c"]
    show = "env; cat /var/run/secrets/kuberefit-address/*"
    mounted = example.kubectl(*inside, "kuberefit-agent", "--", "sh", "-c", show)
    assert re.findall(r"kuberefit://(\w+)", mounted) == ["read"]
    publish = "import kuberefit, torch; kuberefit.Publisher(torch.nn.Linear(1, 1))"
    with pytest.raises(CommandFailed, match="may only read weights"):
        example.kubectl(*inside, "engine", "--", "python", "-c", publish)


def test_new_replicas_join_at_the_current_version_also_with_a_hand_written_sidecar(example):
    example.kubectl("scale", "deployment/engine", "--replicas=3")
    example.kubectl("apply", "-f", EXAMPLES / "hand-written-sidecar.yaml")

    def check_while_they_start():
        assert all(answer["logits"] == example.logits[5] for answer in example.answers())
        return sum(each["status"] == "True" for each in example.engines().values()) == 4

    eventually(check_while_they_start, "four engines", 240)
    example.check_served(5, replicas=4)
    assert len(example.get("pod/engine-by-hand")["spec"]["initContainers"]) == 1
    example.kubectl("delete", "pod/engine-by-hand")
    example.wait("replicas", 3)


def test_a_pod_whose_image_has_no_kuberefit_gets_the_label_and_takes_refits(example):
    with packages.claim(example, "packages", Path(sys.prefix), stock.NOT_IN_TORCH):
        example.kubectl("apply", "-f", Path(__file__).with_name("stock.yaml"))
        example.check_served(5, replicas=4)
        for revision, version in ((example.status["currentRevision"] - 1, 4), (None, 5)):
            example.set(pinRevision=revision)
            example.wait("currentVersion", version)
            example.check_served(version, replicas=4)
        inside = ["exec", "engine-stock", "-c", "engine", "--"]
        where = "import kuberefit.kernels._passes as c, xxhash; print(c.__file__, xxhash.__file__)"
        found = example.kubectl(*inside, "python3", "-c", where).split()
        assert [each.split("/")[2] for each in found] == ["kuberefit-library"] * 2
        builds = example.kubectl(*inside, "ls", Path(found[1]).parent)
        assert re.findall(r"cpython-3(\d+)-", builds) == ["11", "12", "13", "14"]
        # It is labelled as a LeaderWorkerSet's, and its process 1 is not the agent.
        restart = block("kubectl exec POD").replace("POD", f"engine-stock -n {NAMESPACE}")
        example.cluster.shell(restart, ROOT)
        logs = ["logs", "engine-stock", "-c", "kuberefit-agent"]
        eventually(lambda: example.kubectl(*logs).count("Listening on") == 2, "a new agent")
        example.check_served(5, replicas=4)
        assert not any(example.lives()[example.get("pod/engine-stock")["metadata"]["uid"]])
        example.kubectl("delete", "pod/engine-stock")
    example.wait("replicas", 3)


def test_a_rollback_and_the_way_back_leave_the_pods_ready(example):
    before, previous = example.engines(), example.status["currentRevision"] - 1
    example.set(pinRevision=previous)
    example.wait("currentVersion", 4)
    example.check_served(4, replicas=3)
    example.set(pinRevision=None)
    example.wait("currentVersion", 5)
    example.check_served(5, replicas=3)
    assert example.engines() == before


def test_status_reaches_the_rendezvous_through_the_api_server(cluster, example):
    status = [Path(sys.executable).with_name("kubectl-refit"), "status", "-n", NAMESPACE]
    text = cluster.run(*status, "grpo").decode()
    assert text.startswith(f"RefitJob {NAMESPACE}/grpo: UpToDate.")
    assert all(pod in text for pod in example.engines())
    assert example.reason("Located") == "PodsLocated"
    assert all(pod in text.partition("PULLS")[2] for pod in example.engines())
    why = f"/api/v1/namespaces/{NAMESPACE}/pods/{min(example.engines())}:7631/proxy/readyz?why"
    assert cluster.kubectl("get", "--raw", why) == "ok\n"
    assert len(json.loads(cluster.run(*status, "grpo", "-o", "json"))["replicas"]) == 3
    with pytest.raises(CommandFailed, match=r'^RefitError: .*"typo" not found\n$'):
        cluster.run(*status, "typo")


def test_a_restarted_engine_gets_its_version_back_from_its_sidecar(example):
    name = min(example.engines())
    before = example.engines()[name]
    with suppress(CommandFailed):  # The container may end before the command does.
        example.kubectl("exec", name, "-c", "engine", "--", "sh", "-c", "kill -INT 1")
    eventually(lambda: example.engines()[name] != before, "the pod to leave its Service")
    example.check_served(5, replicas=3)
    status = example.get(f"pod/{name}")["status"]
    restarts = [
        each["restartCount"]
        for each in (*status["initContainerStatuses"], *status["containerStatuses"])
    ]
    assert restarts == [0, 0, 0, 1]


def test_an_upgrade_keeps_the_certificate_and_the_job(cluster, example):
    def certificate():
        return cluster.get("secret/kuberefit-operator-webhook", "-n", SYSTEM)["data"]

    before, engines = certificate(), example.engines()
    # This replaces the operator and the rendezvous, and narrows the operator to a Role.
    narrow = ["--set=logFormat=json", f"--set=namespaces={{{NAMESPACE}}}"]
    cluster.helm("upgrade", *RELEASE, *narrow)
    eventually(lambda: "--log-format=json" in str(rendezvous(example)), "a new rendezvous")
    assert certificate() == before
    example.wait("currentVersion", example.train())
    example.check_served(6, replicas=3)
    assert example.engines() == engines


def test_an_idle_minute_makes_no_writes_and_no_secret_has_leaked(cluster, example):
    def versions():
        found = [example.get("refitjob/grpo"), *example.get(CHILDREN, OURS)["items"]]
        found += example.get("events", "--field-selector=source=kuberefit")["items"]
        return [each["metadata"]["resourceVersion"] for each in found]

    example.wait("updatedReplicas", 3)
    time.sleep(5)
    before, end = versions(), time.monotonic() + 60

    logs = ["logs", "--all-containers", "--tail=-1"]
    visible = example.kubectl("get", "refitjobs,events,pods,deployments", "-o", "json")
    visible += example.kubectl(*logs, "--selector=kuberefit.dev/job")
    visible += cluster.kubectl(*logs, "-n", SYSTEM, "deployment/kuberefit-operator")
    assert "Refitted" in visible
    for secret in ("secret/refit-grpo", "secret/refit-grpo.token"):
        assert base64.b64decode(example.get(secret)["data"]["token"]).decode() not in visible

    time.sleep(max(0, end - time.monotonic()))
    assert versions() == before


def test_an_evicted_leader_is_replaced_by_its_standby_which_is_kept(cluster, example, tmp_path):
    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        file = tmp_path / "eviction.json"
        file.write_text(json.dumps(eviction))
        where = f"/api/v1/namespaces/{SYSTEM}/pods/{pod}/eviction"
        cluster.kubectl("create", "--raw", where, "-f", file)

    leader = cluster.get("lease/kuberefit-operator", "-n", SYSTEM)["spec"]["holderIdentity"]
    pods = {pod["metadata"]["name"] for pod in cluster.get("pods", "-n", SYSTEM)["items"]}
    (standby,) = pods - {leader}
    evict(leader)
    with pytest.raises(CommandFailed, match="disruption budget"):
        evict(standby)
    example.wait("currentVersion", example.train())
    example.check_served(7, replicas=3)


def test_deleting_the_job_leaves_nothing_and_the_engines_keep_serving(example):
    engines = example.engines()
    example.kubectl("delete", "refitjob/grpo", "--timeout=30s")
    eventually(lambda: not example.get(CHILDREN, OURS)["items"], "the children to go")
    time.sleep(10)  # Longer than an agent's lease.
    example.check_served(7, replicas=3)
    assert example.engines() == engines


def test_running_pods_rejoin_the_job_and_follow_a_rotation_with_no_restart(example):
    def address():
        return example.get("secret/refit-grpo")["data"]["address"]

    lives, engines = example.lives(), example.engines()
    example.kubectl("apply", "-f", EXAMPLES / "refitjob.yaml")
    example.wait("currentVersion", example.train())
    old, before = address(), rendezvous(example)
    example.kubectl("annotate", "refitjob/grpo", "kuberefit.dev/rotate=1")
    eventually(lambda: example.kubectl("logs", "deployment/refit-grpo").count("Listening") == 2)
    example.set(inference={"labelPods": True})
    example.wait("currentVersion", example.train())
    # A pod whose new credentials come late stays Ready on the version before.
    eventually(lambda: len(example.get("pods", "-l", "kuberefit.dev/version=9")["items"]) == 3)
    example.check_served(9, replicas=3)
    assert address() != old
    assert (example.lives(), example.engines(), rendezvous(example)) == (lives, engines, before)


def test_a_trainer_that_is_a_job_hands_over_its_last_version_after_it_has_exited(example):
    def limit_sidecars(memory):
        patch = {"spec": {"agent": {"resources": {"limits": {"memory": memory}}}}}
        example.kubectl("patch", "refitjob/batch", "--type=merge", "-p", json.dumps(patch))

    example.kubectl("apply", "-f", Path(__file__).with_name("batch.yaml"))
    ended = "--for=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}=0"
    eventually(lambda: example.get("pods", "--selector=job-name=batch")["items"], "the Job's pod")
    example.kubectl("wait", "pods", "--selector=job-name=batch", ended, "--timeout=240s")
    # Only now does an engine exist, and at first with too little memory for its sidecar to start.
    limit_sidecars("24Mi")
    example.kubectl("scale", "deployment/late", "--replicas=1")
    condition = '--for=jsonpath={.status.conditions[?(@.type=="%s")].reason}=%s'
    wait = ["wait", "refitjob/batch", "--timeout=240s"]
    example.kubectl(*wait, condition % ("Ready", "SidecarOutOfMemory"))
    limit_sidecars("512Mi")
    example.kubectl("delete", "pods", "--selector=app=late")
    example.kubectl("wait", "job/batch", "--for=condition=Complete", "--timeout=240s")
    example.kubectl(*wait, condition % ("Ready", "UpToDate"))
    example.kubectl(*wait, condition % ("Published", "TrainerFinished"))
    assert example.get("refitjob/batch")["status"]["currentVersion"] == 3
    too_much = "from kuberefit.tiles import host; host.require_room(500 << 20)"
    with pytest.raises(CommandFailed, match="memory limit of 512 MiB"):
        example.kubectl(
            "exec", "deployment/late", "-c", "kuberefit-agent", "--", "python", "-c", too_much
        )
    example.kubectl("delete", "-f", Path(__file__).with_name("batch.yaml"))


def checksum(version):
    """What the engine of stored.yaml prints when it has that version of its trainer."""
    flats = [np.arange(count, dtype=np.float32) % 13 - 6 for count in (65 * 64, 64 * 256, 256 * 65)]
    for flat in flats:
        flat[::199] = version
    return hashlib.sha256(np.concatenate(flats).tobytes()).hexdigest()


def test_a_finished_trainers_versions_outlive_every_pod_and_the_job(example, tmp_path):
    def await_served(version, weights_of=None):
        def last_line():
            with suppress(CommandFailed):
                return example.kubectl("logs", "deployment/kept", "-c", "engine", "--tail=1")

        expected = f"serves {version} {checksum(weights_of or version)}\n"
        eventually(lambda: last_line() == expected, expected, 240)

    def scale(replicas):
        example.kubectl("scale", "deployment/kept", f"--replicas={replicas}")
        eventually(lambda: len(example.get("pods", "-l", "app=kept")["items"]) == replicas)

    def pin(revision):
        patch = json.dumps({"spec": {"pinRevision": revision}})
        example.kubectl("patch", "refitjob/kept", "--type=merge", "-p", patch)

    manifests, volume = (Path(__file__).with_name(f"{name}.yaml") for name in ("stored", "volume"))
    example.kubectl("apply", "-f", volume, "-f", manifests)
    example.kubectl("wait", "job/kept", "--for=condition=Complete", "--timeout=240s")
    scale(0)
    scale(1)
    await_served(12)
    pin(4)
    await_served(4)

    modes = ["exec", "deployment/refitstore-kept", "--", "sh", "-c", "stat -c %a $0/sets/*/*"]
    assert set(example.kubectl(*modes, "/var/lib/kuberefit").split()) == {"640"}
    export = block("kubectl exec deployment").replace(
        "refitstore-grpo", f"refitstore-kept -n {NAMESPACE}"
    )
    example.cluster.shell(export, tmp_path)
    copied = load_file(tmp_path / "best/model.safetensors")
    in_order = b"".join(copied[f"{name}.weight"].tobytes() for name in ("embed", "up", "down"))
    assert hashlib.sha256(in_order).hexdigest() == checksum(12)
    scale(0)
    example.kubectl("delete", "job/kept", "refitjob/kept", "--cascade=foreground")
    eventually(lambda: not example.get("pods", "-l", "kuberefit.dev/job=kept")["items"])
    example.kubectl("apply", "-f", manifests, "--selector=again")
    pin(7)
    scale(1)
    await_served(7)

    pin(None)
    push = (EXAMPLES / "push.yaml").read_text().replace("job: grpo", "job: kept")
    (file := tmp_path / "push.yaml").write_text(push)
    example.kubectl("apply", "-f", file)
    example.kubectl("wait", "job/push", "--for=condition=Complete", "--timeout=240s")
    await_served(13, weights_of=12)
    assert "revision 13" in example.kubectl("logs", "job/push", "-c", "push")
    example.kubectl("delete", "--ignore-not-found", "-f", file, "-f", manifests, "-f", volume)


def test_a_second_job_takes_each_step_through_a_bucket_as_a_patch(cluster, example, tmp_path):
    if not cluster.prefix:
        pytest.skip("The tests' bucket is reached only from their own node.")
    text = Path(__file__).with_name("stored.yaml").read_text()
    text = text.replace(
        "publisher.publish(version)", "publisher.publish(version), publisher.wait(version)"
    )
    text = text.replace("if receiver.update()", "if report := receiver.update()")
    text = text.replace('"serves",', "report.install_path,")
    home, trainer, _ = yaml.safe_load_all(text.replace("kept", "home"))
    abroad, _, engine = yaml.safe_load_all(text.replace("kept", "abroad"))
    with Seaweed(node.FIRST.ip, cluster.prefix) as server:
        server.start()
        home["spec"]["store"] = store = {"url": server.url(), "secretName": "bucket"}
        abroad["spec"]["store"] = store | {"follow": True}
        keys = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bucket"}}
        keys["stringData"] = server.environment()
        (file := tmp_path / "jobs.yaml").write_text(
            yaml.safe_dump_all([keys, home, abroad, trainer, engine])
        )
        example.kubectl("apply", "-f", file)
        example.kubectl("wait", "job/home", "--for=condition=Complete", "--timeout=240s")
        lines = example.kubectl("logs", "deployment/abroad", "-c", "engine").splitlines()
        assert lines[-9:] == [f"patch {version} {checksum(version)}" for version in range(4, 13)]
        example.kubectl("delete", "--wait=false", "-f", file)


def test_uninstalling_the_chart_leaves_only_the_crd_and_its_jobs(cluster, example):
    cluster.helm("uninstall", "kuberefit", "-n", SYSTEM, "--wait")
    kinds = "clusterroles,clusterrolebindings,mutatingwebhookconfigurations,roles,rolebindings"
    kinds += ",validatingadmissionpolicies,leases,secrets"
    names = ["get", kinds, "--all-namespaces", "--output=name"]

    def left():
        return {
            name.split("/")[1] for name in cluster.kubectl(*names).split() if "kuberefit" in name
        }

    eventually(lambda: left() == {"kuberefit-view", "kuberefit-edit", "resources.kuberefit.dev"})
    assert example.status["currentVersion"] == 9
    example.check_served(9, replicas=3)

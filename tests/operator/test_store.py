"""spec.store: the Deployment that it makes, and the condition Stored."""

from functools import partial

import pytest

from kuberefit.net.kube import Api, ApiError, job_path, path
from kuberefit.v1 import fleet_pb2 as pb
from kuberefit_operator.core import Observations, events, next_status
from tests.operator.builders import NOW, fleet, job, pod, replica
from tests.support.buckets import Seaweed
from tests.support.control_plane import eventually, write_kubeconfig

STORE = {"claimName": "weights", "revisions": 10}
OURS = {"kuberefit.dev/store": "true"}


def test_the_store_runs_on_the_claim_for_as_long_as_the_spec_asks_and_no_other_jobs_does(platform):
    namespace = platform.namespace("stored")
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    platform.api.send("PATCH", f"/api/v1/namespaces/{namespace}", restricted, "merge-patch+json")
    live = platform.create_job(namespace, "grpo")
    for spec, cause in [
        ({}, "a store needs a claimName or a url"),
        ({"url": "s3://key:secret@bucket/a"}, "spec.store.url"),
        ({"url": "s3://bucket/$(AWS_SECRET_ACCESS_KEY)"}, "spec.store.url"),
        (STORE | {"revisions": 0}, "greater than or equal to 1"),
        (STORE | {"resources": {"limits": {"memroy": 1}}}, "spec.store.resources may have"),
    ]:
        with pytest.raises(ApiError, match=cause):
            live.set(store=spec)

    live.set(store={"claimName": "weights"})
    assert "claim weights" in live.await_reason("Stored", "Storing")["message"]
    (body,) = platform.clients.get("pods", "-n", namespace, "-l", "kuberefit.dev/store")["items"]
    assert "initContainers" not in body["spec"]
    assert "--revisions=10" in body["spec"]["containers"][0]["args"]
    assert body["spec"]["volumes"][1]["persistentVolumeClaim"] == {"claimName": "weights"}
    assert body["spec"]["terminationGracePeriodSeconds"] == 300
    live.await_reason("Ready", "WaitingForTrainer")

    rival = platform.create_job(namespace, "another")
    rival.set(store=STORE)
    assert "the RefitJob grpo keeps" in rival.await_reason("Stored", "StoreUnavailable")["message"]
    assert not platform.api.find(path("apps/v1", "deployments", namespace, "refitstore-another"))
    rival.delete()

    live.set(store=None)
    eventually(lambda: not platform.kubelet.running(namespace, "refitstore"), "the store to stop")
    assert "Stored" not in [each["type"] for each in live.body["status"]["conditions"]]
    live.set(store=STORE)
    live.await_reason("Stored", "Storing")
    live.delete()
    where = path("apps/v1", "deployments", namespace, "refitstore-grpo")
    eventually(lambda: not platform.api.find(where), "the store to go with its job")


def test_one_job_writes_a_bucket_and_another_follows_it_with_keys_that_only_the_stores_get(
    platform,
):
    namespace, api = platform.namespace("bucket"), platform.api
    with Seaweed() as server:
        store, jobs = {"url": server.start().url(), "secretName": "keys"}, {}
        secret = {"metadata": {"name": "keys"}, "stringData": server.environment()}
        api.send("POST", path("v1", "secrets", namespace), secret)
        for name, reason in (("home", "Storing"), ("abroad", "Following")):
            spec = {"store": store | {"follow": name == "abroad"}}
            jobs[name] = platform.create_job(namespace, name, spec)
            assert store["url"] in jobs[name].await_reason("Stored", reason)["message"]
        pods = platform.clients.get("pods", "-n", namespace)["items"]
        given = [each for each in pods if "envFrom" in each["spec"]["containers"][0]]
        assert len(given) == 2 and all(
            OURS.items() <= p["metadata"]["labels"].items() for p in given
        )
        for each in jobs.values():
            each.delete()


def test_only_who_may_create_deployments_lends_a_store_a_secret_or_an_account(
    platform, plane, tmp_path
):
    namespace, api = platform.namespace("lending"), platform.api
    kubectl = partial(platform.clients.kubectl, "-n", namespace)
    kubectl("create", "serviceaccount", "editor")
    kubectl("create", "role", "editor", "--verb=get,patch", "--resource=refitjobs")
    kubectl(
        "create", "rolebinding", "editor", "--role=editor", f"--serviceaccount={namespace}:editor"
    )
    token = kubectl("create", "token", "editor").strip()
    editor = Api.from_kubeconfig(
        str(write_kubeconfig(tmp_path / "k", plane.server, token, plane.authority))
    )
    # A release that cannot run it, so that nothing is started.
    store = {"url": "s3://a/b", "secretName": "keys"}
    live = platform.create_job(namespace, "grpo", {"release": "0.2.0", "store": store})
    assert "neither spec.store.url" in live.await_reason("Stored", "StoreUnavailable")["message"]

    def edit(**spec):
        editor.send("PATCH", job_path(namespace, "grpo"), {"spec": spec}, "merge-patch+json")

    edit(suspend=True, store={"revisions": 3})
    for field in ({"secretName": "x"}, {"serviceAccountName": "x"}, {"url": "s3://mine/b"}):
        with pytest.raises(ApiError, match="only a user who may create Deployments"):
            edit(store=field)
    edit(store={"secretName": None})
    assert "secretName" not in api.get(job_path(namespace, "grpo"))["spec"]["store"]
    live.delete()


FULL = pb.Store(failure=pb.Failure(reason="RefitError", message="No space left on device."))


@pytest.mark.parametrize(
    ("stores", "state", "reason", "cause"),
    [
        ([FULL], {}, "StoreFailing", "No space left"),
        ([pb.Store(failure=FULL.failure, follows=True)], {}, "FollowingFailed", "No space left"),
        ([pb.Store(damage="7.whole is damaged.")], {}, "StoreDamaged", "7.whole"),
        ([], {"unschedulable": "No such claim."}, "StoreUnavailable", "No such claim."),
        ([], {"trouble": "Error", "killed_at_limit": "1Gi"}, "StoreUnavailable", "OOMKilled"),
    ],
)
def test_a_stores_trouble_is_a_warning_and_the_job_stays_ready(stores, state, reason, cause):
    seen, pods = fleet([1], replica("a", 1), stores=stores), [pod("s", OURS, **state)]
    status = next_status(job(None, store=STORE), pods, seen, NOW, Observations())
    stored = status.condition("Stored")
    assert (stored.status, stored.reason) == ("False", reason) and cause in stored.message
    assert status.condition("Ready").status == "True"
    warnings = [
        each["reason"] for each in events(job(None), status, NOW) if each["type"] != "Normal"
    ]
    assert warnings == [reason]


@pytest.mark.parametrize(("spec", "target"), [({"suspend": True}, 4), ({"pinRevision": 1}, 1)])
def test_a_target_that_a_late_store_has_renumbered_follows_unless_it_is_a_pin(spec, target):
    before = next_status(job(None), [], fleet([1], replica("a", 1)), NOW, Observations())
    seen = fleet([1, 2, 3, 4], replica("a", 4))
    seen.renumbered[1].CopyFrom(seen.latest)
    assert next_status(job(before, **spec), [], seen, NOW, Observations()).target_revision == target

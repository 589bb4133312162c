import json
import re
import subprocess
import sys
import time

import pytest
import torch

import kuberefit
from kuberefit.cli.status_text import render
from kuberefit.v1 import fleet_pb2 as pb
from tests.refit.rig import WAIT, DrivenEngine, Engine, Job, eventually, weights

STATUS = [sys.executable, "-m", "kuberefit", "status"]


def status(*arguments, **env):
    return subprocess.run([*STATUS, *arguments], capture_output=True, text=True, env=env or None)


def rows(fleet):
    return [re.split(r"\s{2,}", line) for line in render(fleet)]


def test_a_stalled_version_shows_what_each_rank_and_replica_waits_for():
    old, new = (pb.Commit(revision=n, run="grpo", version=10 * n) for n in (4, 5))
    refit = pb.Refit(
        commit=old,
        seconds=2,
        transport="nixl",
        wire_bytes=6 * 10**9,
        pause_seconds=0.25,
        stages={"pull": 2},
    )
    refit.MergeFrom(pb.Refit(patched_bytes=9, rewritten_bytes=1, rewrite_reason="it slept"))
    fleet = pb.Fleet(
        latest=new,
        retained=[old, new],
        waiting_for="trainer rank 1 to publish version 60",
        trainers=[
            pb.Trainer(pod="t-0", rank=0, world_size=2, version=0, attached=True),
            pb.Trainer(
                rank=1, world_size=2, failure={"reason": "OutOfSharedMemory", "message": "9\nGiB"}
            ),
        ],
        replicas=[
            pb.Replica(
                name="[red]e-0",
                ranks=2,
                world_size=2,
                ready=True,
                state=pb.REPLICA_STATE_PULLING,
                serving=old,
                target=new,
                pulled_bytes=15 * 10**8,
                total_bytes=6 * 10**9,
                last_refit=refit,
                waiting_for="the pull of version 50",
            ),
            pb.Replica(name="e-1", ranks=1, world_size=2, state=pb.REPLICA_STATE_FORMING),
        ],
    )
    assert rows(fleet)[:3] == [
        ["Run grpo is at version 50, revision 5."],
        ["Retained revisions: 4 (version 40), 5 (version 50)."],
        ["The next commit waits for trainer rank 1 to publish version 60."],
    ]
    assert ["0/2", "t-0", "0", "attached"] in rows(fleet)
    assert ["1/2", "-", "-", "OutOfSharedMemory: 9 GiB"] in rows(fleet)
    pulling, forming = ("|".join(row) for row in rows(fleet)[-7:-5])
    assert pulling == (
        "[red]e-0|2/2|yes|40|pulling 50|25% of 6.0 GB|nixl|3.0 GB/s|250 ms|mixed|"
        "the pull of version 50"
    )
    assert forming == "e-1|1/2|no|-|forming|-|-|-|-|-|-"
    assert "|".join(rows(fleet)[-3]) == "[red]e-0|40|0 ms|0 ms|2000 ms|0 ms|0 ms|2000 ms"
    assert rows(fleet)[-1] == ["Tiles were written whole in [red]e-0, because it slept."]


def test_it_draws_who_pulls_from_whom():
    def replica(name, parent="", zone="a", **link):
        location = {"domains": [{"key": "topology.kubernetes.io/zone", "value": zone}]}
        link |= {"pod": name, "parent": parent, "parent_pod": parent, "location": location}
        return pb.Replica(name=name, links=[link])

    far = {"zone": "b", "crosses": "topology.kubernetes.io/zone", "bytes_per_second": 2e9}
    replicas = [replica("e0"), replica("e1", "e0", **far), replica("e2", "e0")]
    replicas += [replica("e3", "e1", "b"), replica("e4", "dead")]
    assert list(render(pb.Fleet(latest={"revision": 1}, replicas=replicas)))[-7:] == [
        "PULLS                       LOCATION  CROSSES  RATE",
        "trainers                    -         -        -",
        "├ e0                        a         -        -",
        "│ ├ e1                      b         zone     2.0 GB/s",
        "│ │ └ e3                    b         -        -",
        "│ └ e2                      a         -        -",
        "└ e4 (from dead, now gone)  a         -        -",
    ]


def test_it_follows_a_rendezvous_with_no_cluster():
    with kuberefit.Rendezvous() as rendezvous:
        address = str(rendezvous.address)
        assert "No version is committed." in status(KUBEREFIT_RENDEZVOUS=address).stdout
        command = [*STATUS, "--rendezvous", address, "--watch", "-o", "json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            try:
                states = map(json.loads, watch.stdout)
                assert next(states)["version"] is None
                with kuberefit.Publisher({"w": torch.ones(2)}, rendezvous=address) as publisher:
                    publisher.publish(7)
                    state = next(each for each in states if each["version"])
            finally:
                watch.kill()
    assert (state["version"], state["trainers"][0]["version"]) == (7, 7)

    gone = status("--rendezvous", address)
    assert (gone.returncode, gone.stderr.count("\n")) == (1, 1)
    assert gone.stderr.startswith("Unreachable: ")


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.mark.parametrize("stage", ["capture", "engine"])
def test_it_names_the_replica_that_has_been_slowed_and_the_stage(job, stage):
    def wait_a_while():
        time.sleep(1 + 2 * max(each.seconds for each in reports))

    publisher, quick = job.publisher(weights(1)), [job.receiver(Engine(), group=n) for n in "ab"]
    publisher.publish(1)
    reports = [each.update(1, WAIT) for each in quick]
    if stage == "engine":
        DrivenEngine(job).loaded = wait_a_while
    else:
        load = (model := Engine()).load_weights
        model.load_weights = lambda pairs: wait_a_while() or load(pairs)
        job.receiver(model, group="slow").update(1, WAIT)
    (name,) = set(job.client.wait(1, WAIT, min_replicas=3).serving) - {"a", "b"}
    sentence = rf"The slowest was {name}: \d+ ms, most of it in {stage}\."
    assert re.search(sentence, status("--rendezvous", job.address).stdout)


def test_it_shows_a_pin_and_the_last_refits_of_one_set_or_of_all(job, tmp_path):
    def history(*flags):
        return json.loads(status(*where, "--history", "-o", "json", *flags).stdout)

    (file := tmp_path / "job.address").write_text(job.address)
    where, trained = ("--rendezvous-file", file), {"weight": torch.ones(500, 400)}
    publisher, other = job.publisher(trained), job.publisher(weights(1), name="math")
    receivers = [job.receiver(torch.nn.Linear(400, 500, False), group=name) for name in "ab"]
    for version in (10, 20):
        trained["weight"].view(-1)[::100] += 1
        publisher.publish(version)
        reports = [each.update(version, WAIT) for each in receivers]
    other.publish(1)
    job.receiver(Engine(), name="math").update(1, WAIT)
    job.set_policy(hold_target=True, pin_revision=1, target_revision=1)
    eventually(lambda: receivers[0].update() and receivers[0].version == 10)
    eventually(lambda: job.replica("a").version == 10)

    rows = history()
    expected = [("default", 10, 2), ("default", 20, 2), ("math", 1, 1), ("default", 10, 1)]
    assert [(row["weight_set"], row["version"], row["replicas"]) for row in rows] == expected
    assert (rows[1]["changed_share"], rows[1]["install_path"]) == (0.01, "patch")
    assert rows[1]["wire_bytes"] == sum(each.wire_bytes for each in reports)
    assert rows[1]["pause_seconds"] == max(each.pause_seconds for each in reports)
    assert [row["version"] for row in history("--name=math")] == [1]
    assert re.search(r"\ndefault +2 +20 +\S+ +1% +2 .* patch ", status(*where, "--history").stdout)
    text = status(*where, "--name=default").stdout
    assert "It is pinned to revision 1" in text and "math" not in text
    assert job.client.status().pin_revision == 1 and not job.client.status().suspended
    assert "no weight set maths. It has default, math." in status(*where, "--name=maths").stderr
    job.set_policy(hold_target=True, suspend=True, target_revision=1)
    assert "It is suspended" in status(*where, "--name=math").stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "either a RefitJob's name or --rendezvous"),
        (["grpo", "--rendezvous", "kuberefit://t@127.0.0.1:1"], "either"),
        (["--rendezvous", "localhost:1"], "not a rendezvous address"),
        (["grpo"], "Install kubectl"),
    ],
)
def test_a_mistake_is_named_with_no_traceback(arguments, complaint, tmp_path):
    done = status(*arguments, PATH=str(tmp_path))
    assert done.returncode
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr

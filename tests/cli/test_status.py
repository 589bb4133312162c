import json
import re
import subprocess
import sys

import pytest
import torch

import kuberefit
from kuberefit.cli.status import render
from kuberefit.v1 import fleet_pb2 as pb

STATUS = [sys.executable, "-m", "kuberefit", "status"]


def status(*arguments, **env):
    return subprocess.run([*STATUS, *arguments], capture_output=True, text=True, env=env or None)


def rows(fleet):
    return [re.split(r"\s{2,}", line) for line in render(fleet)]


def test_a_stalled_version_shows_what_each_rank_and_replica_waits_for():
    old, new = (pb.Commit(revision=n, run="grpo", version=10 * n) for n in (4, 5))
    refit = pb.Refit(
        commit=old, transport="nixl", wire_bytes=6 * 10**9, pause_seconds=0.25, stages={"pull": 2}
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
    pulling, forming = ("|".join(row) for row in rows(fleet)[-4:-2])
    assert pulling == (
        "[red]e-0|2/2|yes|40|pulling 50|25% of 6.0 GB|nixl|3.0 GB/s|250 ms|mixed|"
        "the pull of version 50"
    )
    assert forming == "e-1|1/2|no|-|forming|-|-|-|-|-|-"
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

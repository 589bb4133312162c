"""examples/refitjob.yaml, with two FSDP2 ranks and a TP-2 engine as processes."""

import json
import sys
import time

import pytest

from tests.operator.platform import Job, http, probe
from tests.operator.toy import cold_logits
from tests.support.control_plane import eventually, free_ports
from tests.support.programs import ROOT


def start_ranks(pod, script):
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1)), "WORLD_SIZE": "2"}
    for rank in "01":
        command = [sys.executable, ROOT / "examples/workloads" / script]
        pod.start(command, RANK=rank, HOST=pod.ip, KUBEREFIT_RENDEZVOUS=pod.socket, **store)


@pytest.fixture
def job(platform):
    platform.clients.kubectl(
        "apply", "-n", platform.namespace("main"), "-f", ROOT / "examples/refitjob.yaml"
    )
    job = Job(platform, "main", "grpo")
    yield job
    job.delete()


def test_versions_reach_the_engine_through_the_refitjob_and_only_through_it(platform, job):
    trainer, engine = job.add_pods(trainer={"app": "trainer"}, engine={"app": "engine"})
    start_ranks(trainer, "trainer.py")
    start_ranks(engine, "engine.py")

    def train():
        eventually(lambda: http(f"http://{trainer.ip}:8000/step", b""), "the trainer")
        return cold_logits(http(f"http://{trainer.ip}:8000/checkpoint"), world_size=2)

    def served():
        answer = json.loads(http(f"http://{engine.ip}:8000/"))
        return answer["version"], answer["logits"]

    def wait(version):
        condition = f"--for=jsonpath={{.status.currentVersion}}={version}"
        platform.clients.kubectl("wait", "-n", "main", "refitjob/grpo", condition, "--timeout=120s")

    assert not probe(engine, "/readyz")
    assert probe(engine, "/readyz?why") not in (None, b"ok\n")
    seen = []
    for version in (1, 2, 3):
        seen.append(train())
        wait(version)
        assert served() == (version, seen[-1])
    assert seen[0] != seen[1] != seen[2]
    assert probe(engine, "/readyz")
    heading, row = platform.clients.kubectl("get", "refitjobs", "-n", "main").splitlines()
    assert heading.split()[:7] == [
        "NAME",
        "READY",
        "STATE",
        "TARGET",
        "CURRENT",
        "REVISION",
        "REPLICAS",
    ]
    assert row.split()[:7] == ["grpo", "True", "UpToDate", "3", "3", "3", "1"]

    with platform.operator_stopped():
        fourth = train()
        with job.rendezvous() as connection:
            eventually(lambda: connection.fleet().latest.version == 4, "the commit")
        time.sleep(1)
        assert served() == (3, seen[-1])
        with job.rendezvous() as connection:
            (replica,) = connection.fleet().replicas
        assert replica.waiting_for == "the operator to make revision 4 the RefitJob's target"
        assert probe(engine, "/readyz")
    wait(4)
    assert served() == (4, fourth)

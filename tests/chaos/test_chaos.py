import signal

import pytest

from kuberefit import Client
from tests.chaos.abroad import BucketStorm
from tests.chaos.checker import Checker, expected
from tests.chaos.fleet import SIDECARS
from tests.chaos.members import Sample
from tests.chaos.storm import Storm
from tests.refit.rig import WAIT, eventually


@pytest.fixture
def storm(request, tmp_path):
    with Storm(tmp_path / "logs", 1, *request.param) as storm:
        storm.begin()
        yield storm
        assert not storm.violations, f"The history is in {tmp_path}"


def test_the_checker_notices_a_mixture_and_wrong_bytes():
    checker = Checker(print)
    right = [[Sample("1", v, expected("1", v, rank, 2)) for rank in range(2)] for v in (4, 5)]
    checker.check("r", right[0])
    checker.check("r", [right[0][0], Sample("1", None, 0)])
    checker.check("r", [right[0][0], right[1][1]])
    checker.check("r", [right[0][0], right[1][1]._replace(version=4)])
    checker.check("r", [right[0][0], right[0][1]._replace(digest=0, damaged=True)])
    assert checker.counts == {"samples": 5, "mixtures": 1, "wrong bytes": 1}


@pytest.mark.parametrize("storm", [("nixl", True), ("sendrecv", False)], indirect=True, ids=str)
def test_random_faults_leave_each_engine_whole_or_out_of_service(storm):
    storm.blow(8, long_share=0)
    assert storm.counts["faults"] == 8


def test_a_follower_outlasts_kills_of_both_stores_and_the_server_and_a_damaged_object(tmp_path):
    with BucketStorm(tmp_path / "logs", 1) as storm:
        storm.begin()
        storm.burst([(storm.kill, unit) for unit in ("writer", "follower", "server")])
        storm.burst([(storm.damage, "bucket")])
    assert storm.counts["stored revisions checked"] and not storm.violations, tmp_path


def test_it_finds_wrong_bytes_once_the_check_against_the_commit_is_taken_out(tmp_path):
    with Storm(tmp_path / "logs", 1, "sendrecv", True, trusting=True) as storm:
        storm.begin()
        storm.mislabel_tiles("sidecar-s", "sidecar-s")
        eventually(lambda: "wrong bytes" in storm.violations)


@pytest.mark.parametrize("storm", [("sendrecv", False)], indirect=True, ids=str)
def test_a_dead_and_a_stopped_replica_hold_nobody_and_sigterm_leaves_nothing(storm):
    fleet = storm.fleet
    fleet.kill("direct/0")
    fleet.signal("sidecar-d", signal.SIGSTOP)
    version = fleet.step.value + 2
    with Client(fleet.address.reveal()) as client:
        outcome = client.wait(version, WAIT, min_replicas=3)
    assert outcome.serving == ("fleet/driven", "fleet/shared", "fleet/wide")
    assert "fleet/single" in outcome.dropped
    fleet.signal("sidecar-d", signal.SIGCONT)
    fleet.start("direct")
    storm.training = False  # Or a trainer's sidecar would stay for each new version.
    storm.kill("store", "store")()
    storm.settle()
    storm.settle_store()

    for name in [*SIDECARS, "store", "rendezvous"]:
        assert fleet.terminate(name, WAIT) == 0
    assert not list(fleet.folder.glob("sidecar-*/*"))

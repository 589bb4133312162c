import pytest

import kuberefit
from tests.frameworks.ranks import TrainerRanks
from tests.real_engines.ranks import python

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with TrainerRanks(python("vllm"), "vllm_trainer", tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def leaves_and_returns_to_the_cold_load(ranks, server):
    ranks.send(2)
    for doubled, cold in zip(server.digests(), server.cold, strict=True):
        assert all(doubled[name] != cold[name] for name in cold)
    ranks.send(1)
    assert server.digests() == server.cold


@pytest.mark.parametrize("server", ["plain", "manual", "automatic"], indirect=True)
def test_the_factory_refits_a_server_exactly_and_gathers_nothing(ranks, checkpoint, server):
    ranks.start(checkpoint, server.url, rendezvous=server.rendezvous)
    leaves_and_returns_to_the_cold_load(ranks, server)
    ranks.send(1)
    assert (server.digests(), server.label()) == (server.cold, "3")
    assert ranks.gathered() == [0, 0]


@pytest.mark.parametrize("source", ["custom", "gathered", "stages"])
def test_any_source_is_exact_and_gathers_only_if_it_must(ranks, checkpoint, plain, source):
    ranks.start(checkpoint, plain.url, source, rendezvous=plain.rendezvous)
    leaves_and_returns_to_the_cold_load(ranks, plain)
    assert any(ranks.gathered()) != (source == "custom" and all(ranks.has_local()))


@pytest.mark.parametrize("server", ["plain", "automatic"], indirect=True)
def test_a_restarted_trainer_replaces_the_dead_runs_later_version(ranks, checkpoint, server):
    ranks.start(checkpoint, server.url, rendezvous=server.rendezvous)
    ranks.send(2)
    ranks.send(4)
    ranks.start(checkpoint, server.url, rendezvous=server.rendezvous)
    ranks.send(1)
    assert server.digests() == server.cold


def test_a_trainer_leaves_the_servers_routes_to_a_sidecar_that_installs(
    ranks, checkpoint, automatic
):
    ranks.start(checkpoint, f"{automatic.url}/closed", rendezvous=automatic.rendezvous)
    leaves_and_returns_to_the_cold_load(ranks, automatic)


def test_a_refusal_is_raised_on_every_rank_and_the_weights_stay(ranks, checkpoint, plain):
    before = plain.digests()
    ranks.start(checkpoint, plain.url, omit="model.norm.weight", rendezvous=plain.rendezvous)
    for error in ranks.error_of("send", 8):
        assert error.startswith("IncompleteRefit") and "model.norm.weight" in error
    assert plain.digests() == before


def test_a_failed_install_is_raised_on_every_rank_and_the_next_is_whole(ranks, checkpoint, plain):
    ranks.start(checkpoint, plain.url, rendezvous=plain.rendezvous)
    plain.call("/collective_rpc", method="break_next_install", args=["0"])
    for error in ranks.error_of("send", 8):
        assert error.startswith("InstallFailed") and "The test broke this install" in error
    ranks.send(1)
    assert plain.digests() == plain.cold


def test_a_server_that_is_not_in_the_job_is_not_taken_for_refitted(ranks, checkpoint, plain):
    with kuberefit.Rendezvous() as other:
        ranks.start(checkpoint, plain.url, rendezvous=other.address, timeout=1)
        assert all(error.startswith("RefitTimeout") for error in ranks.error_of("send", 2))
        ranks.stop()


@pytest.mark.parametrize(
    ("options", "says"),
    [({"run": "mine"}, "run is no option"), ({"snapshot": False}, "Leave it out")],
)
def test_an_option_that_cannot_work_is_refused(ranks, checkpoint, plain, options, says):
    errors = ranks.error_of("start", checkpoint, plain.url, rendezvous=plain.rendezvous, **options)
    assert all(says in error for error in errors)

"""What each of a job's three tokens allows, and what a rendezvous believes after a restart."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import pytest

from kuberefit import Client, Rendezvous, Unauthorized
from kuberefit.agent.loop import Agent
from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.agent.sidecar import Sidecar
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.identity import Identity
from kuberefit.rendezvous.server import RendezvousServer
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest
from tests.refit.rig import WAIT, Job, eventually

INVENTED = Commit(revision=9, run_id="fffffffffff-0", run="stray", version=9, manifest="0" * 32)
PINNED = Policy(hold_target=True, target_revision=1, engine="vllm")


@pytest.fixture
def job():
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder)) as job:
        yield job


def limited(job, access):
    return Address.parse(job.address).limited_to(access)


@contextmanager
def joined(address, state=None, **hello):
    """Gives the first view of an agent that sends this state and hello."""
    requests = SimpleQueue()
    requests.put(JoinRequest(hello=Hello(**{"agent": "a"} | hello), state=state or AgentState()))
    with RendezvousClient(address) as client:
        try:
            responses, _ = client.join(iter(requests.get, None))
            yield next(response.view for response in responses if response.HasField("view"))
        finally:
            requests.put(None)


def holding(commit):
    rank = {"instance": "r", "world_size": 1, "holds": commit}
    return AgentState(replicas=[{"group": "g", "commit": commit, "ranks": [rank]}])


@pytest.mark.parametrize("access", [Access.READ, Access.PUBLISH])
def test_a_weaker_address_watches_but_neither_steers_nor_shows_a_stronger_token(job, access):
    address = limited(job, access)
    assert address.limited_to(Access.STEER) == address
    assert limited(job, Access(access + 1)).token not in address.reveal()
    with RendezvousClient(address) as client:
        client.fleet()
        with pytest.raises(Unauthorized, match="cannot set the job's policy"):
            client.set_policy(PINNED)
    with pytest.raises(ValueError, match=f"only one to {access}"):
        Rendezvous(token=address.token)


def test_a_token_to_read_does_not_become_one_to_publish_by_its_name(job):
    renamed = limited(job, Access.READ).reveal().replace("//read.", "//publish.")
    with pytest.raises(Unauthorized, match="refused the token"):
        Client(renamed)


@pytest.mark.parametrize(
    "state", [{"publishers": [{"instance": "p", "world_size": 1}]}, {"store": {}}]
)
def test_the_rendezvous_takes_a_trainer_or_a_store_only_with_the_token_to_publish(job, state):
    with joined(limited(job, Access.PUBLISH), AgentState(**state), agent="allowed"):
        pass
    with (
        pytest.raises(Unauthorized, match="cannot publish"),
        joined(limited(job, Access.READ), AgentState(**state)),
    ):
        pass


def test_a_reader_cannot_end_a_trainers_session_by_taking_its_id(job):
    with (
        joined(limited(job, Access.PUBLISH)),
        pytest.raises(Unauthorized, match="stronger token"),
        joined(limited(job, Access.READ)),
    ):
        pass


@pytest.mark.parametrize("claim", [{"commits": [INVENTED]}, {"state": holding(INVENTED)}])
@pytest.mark.parametrize(("access", "believed"), [(Access.READ, False), (Access.PUBLISH, True)])
def test_a_commit_that_no_rendezvous_made_is_believed_only_of_a_publisher(
    job, claim, access, believed
):
    with joined(limited(job, access), **claim):
        assert (job.client.status().version == 9) is believed


def test_a_reader_cannot_renumber_a_commit(job):
    job.trainer().publish(1)
    job.client.wait(1, WAIT, state="committed")
    with joined(limited(job, Access.READ), agent="looking") as view:
        (commit,) = view.commits
    commit.revision = 7
    claims = {"commits": [commit], "policy": view.policy, "signature": view.signature}
    claims["signatures"] = dict(view.signatures)
    with joined(limited(job, Access.READ), holding(commit), **claims):
        assert job.client.status().revision == 1


def test_new_revisions_skip_one_that_an_engine_of_an_earlier_job_holds(job):
    with joined(limited(job, Access.READ), holding(INVENTED)):
        job.trainer().publish(1)
        assert job.client.wait(1, WAIT, state="committed").revision == 10


@pytest.mark.parametrize("access", [Access.READ, Access.PUBLISH])
def test_a_restarted_rendezvous_takes_back_only_a_policy_that_it_has_signed(job, access):
    identity = Identity.generate()

    def start():
        server = RendezvousServer("127.0.0.1", 0, identity, managed=True)
        job.callback(server.close)
        return server

    first = start()
    first.change(lambda directory: directory.set_policy(PINNED))
    with joined(first.address.limited_to(access)) as told:
        pass
    address = start().address.limited_to(access)
    with joined(address, policy=Policy(suspend=True), signature=told.signature) as view:
        assert not view.HasField("policy")
    with joined(address, policy=told.policy, signature=told.signature, agent="b") as view:
        assert view.policy == PINNED


def inference_pod(job, address):
    agent = Agent(AgentSettings(address.limited_to(Access.READ), "pod"), folder=job.folder)
    job.callback(agent.close)
    job.callback(Sidecar(agent, job.folder / "s").close)
    return agent, f"unix://{job.folder}/s"


def test_after_a_restart_replicas_that_only_read_still_feed_a_new_one(job):
    read = limited(job, Access.READ).reveal()
    trainer = job.trainer(retain=1)
    _, behind = job.engine(rendezvous=read, group="behind")
    _, ahead = job.engine(rendezvous=read, group="ahead")
    for version, receiver in ((1, behind), (2, ahead)):
        trainer.publish(version)
        receiver.update(version, WAIT)
    eventually(lambda: job.replica("ahead").version == 2)
    trainer.close()
    job.restart_rendezvous()
    model, late = job.engine(rendezvous=read, group="late")
    assert late.update(2, WAIT).revision == 2 and model.holds(trainer.full)
    eventually(lambda: [job.replica(name).version for name in ("behind", "ahead")] == [1, 2])


def test_after_a_rotation_a_replica_that_only_reads_still_feeds_a_new_one(job):
    old = RendezvousServer("127.0.0.1", 0, Identity.generate())
    job.callback(old.close)
    agent, socket = inference_pod(job, old.address)
    trainer = job.trainer(rendezvous=old.address.reveal())
    trainer.publish(1)
    job.engine(rendezvous=socket)[1].update(1, WAIT)
    trainer.close()
    old.close()
    new = RendezvousServer("127.0.0.1", old.address.port, Identity.generate(), earlier=old)
    job.callback(new.close)
    agent.set_address(read := new.address.limited_to(Access.READ))
    model, late = job.engine(rendezvous=read.reveal())
    assert late.update(1, WAIT).revision == 1 and model.holds(trainer.full)


def test_an_engine_stays_ready_under_a_new_job_that_does_not_know_its_version(job):
    agent, socket = inference_pod(job, Address.parse(job.address))
    job.trainer().publish(1)
    job.engine(rendezvous=socket)[1].update(1, WAIT)
    other = job.enter_context(Rendezvous())
    agent.set_address(Address.parse(other.address).limited_to(Access.READ))
    job.rendezvous.close()
    with Client(other.address) as client:
        (replica,) = eventually(lambda: client.status().replicas)
        assert replica.ready and client.status().version is None


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "node.example"])
def test_a_token_that_other_machines_could_guess_is_refused(host):
    with pytest.raises(ValueError, match="under 16 characters") as raised:
        Rendezvous(host=host, token="hunter2")
    assert "hunter2" not in str(raised.value)

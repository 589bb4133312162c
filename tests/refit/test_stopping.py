"""Sidecars and a rendezvous as programs: when they are stopped, and when their files change."""

import shutil
import subprocess

import pytest

from kuberefit import Client
from kuberefit.errors import OutOfSharedMemory, UnsupportedReshard
from kuberefit.memory import limit
from kuberefit.rendezvous.identity import Identity
from tests.refit.rig import WAIT, eventually


def sidecar(job, program, name, *options):
    socket = job.folder / name / "s"
    agent = program("agent", "--socket", socket, "--pod", name, *options)
    eventually(socket.exists)
    return agent, {"rendezvous": f"unix://{socket}", "transport": "sendrecv"}


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_stopped_sidecar_serves_the_last_version_until_a_replica_has_it(job, program, mode):
    agent, options = sidecar(job, program, "t", "--rendezvous", job.address, "--linger")
    trainer = job.trainer(size=2, **options)
    trainer.publish(1)
    trainer.publish(2)
    trainer.close()
    agent.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(1)
    model, receiver = job.engine(transport="sendrecv", mode=mode)
    job.client.wait(2, WAIT, state="staged")
    if mode == "direct":
        with pytest.raises(subprocess.TimeoutExpired):
            agent.wait(1)
    receiver.update(2, WAIT)
    assert model.holds(trainer.full)
    assert agent.wait(WAIT) == 0


def test_a_replica_that_cannot_take_the_version_does_not_cost_the_others_it(job, program):
    agent, options = sidecar(job, program, "t", "--rendezvous", job.address, "--linger")
    trainer = job.trainer(**options)
    _, unfit = job.engine(transport="sendrecv", rows=24)
    trainer.publish(1)
    with pytest.raises(UnsupportedReshard):
        unfit.update(1, WAIT)
    trainer.close()
    agent.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(1)
    model, receiver = job.engine(transport="sendrecv")
    receiver.update(1, WAIT)
    assert model.holds(trainer.full) and agent.wait(WAIT) == 0


def test_a_second_signal_ends_a_sidecar_that_is_serving_on(job, program, capfd):
    agent, options = sidecar(job, program, "t", "--rendezvous", job.address, "--linger")
    job.trainer(**options).publish(1)
    job.client.wait(1, WAIT, state="committed")
    agent.terminate()
    eventually(lambda: "Serving the last version" in capfd.readouterr().err)
    agent.terminate()
    assert agent.wait(WAIT) == 0


def test_new_identity_files_reach_the_rendezvous_and_through_its_file_the_sidecars(job, program):
    file, folder = job.folder / "address", job.folder / "address.identity"
    program("rendezvous", "--address-file", file)
    eventually(file.exists)
    old = file.read_text()
    _, options = sidecar(
        job, program, "p", "--rendezvous-file", file, "--topology", "zone=a,rack=7"
    )
    trainer, (model, receiver) = job.trainer(**options), job.engine(**options)
    client = job.enter_context(Client(options["rendezvous"]))
    Identity.generate().save(job.folder / "new")
    # Half of a new identity is not taken.
    shutil.copy(job.folder / "new/tls.key", folder)
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert file.read_text() == old
    shutil.copytree(job.folder / "new", folder, dirs_exist_ok=True)
    eventually(lambda: (folder / "token").read_text() in file.read_text())
    trainer.publish(2)
    receiver.update(2, WAIT)
    assert trainer.wait(2).serving and model.holds(trainer.full)
    assert client.status().replicas[0].links[0].location == {"zone": "a", "rack": "7"}


@pytest.mark.parametrize(
    ("file", "private"), [("memory.max", "anon"), ("memory/memory.limit_in_bytes", "rss")]
)
def test_a_buffer_past_the_memory_limit_is_refused_with_the_size_needed(
    job, tmp_path, monkeypatch, file, private
):
    monkeypatch.setattr(limit, "CGROUP", tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    stat = f"{private} {90 << 20}\nfile {1 << 30}\nshmem {10 << 20}\n"
    (tmp_path / file).with_name("memory.stat").write_text(stat)
    (tmp_path / file).write_text(f"{100 << 20}\n")
    trainer, (model, receiver) = job.trainer(), job.engine(rendezvous=job.pod("e").address)
    trainer.publish(1)
    with pytest.raises(OutOfSharedMemory, match=r"limit of 100 MiB\. Raise .* more than 101Mi"):
        receiver.update(1, WAIT)
    (tmp_path / file).write_text("max\n")
    eventually(lambda: receiver.update() or receiver.version)
    assert model.holds(trainer.full)

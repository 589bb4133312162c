"""Sidecars and a rendezvous as programs: when they are stopped, and when their files change."""

import shutil
import subprocess
import threading
import time

import pytest

from kuberefit import Client
from kuberefit.agent.linger import serve_last_version
from kuberefit.agent.loop import Agent
from kuberefit.agent.snapshots import ServedSnapshots
from kuberefit.errors import OutOfSharedMemory, UnsupportedReshard
from kuberefit.rendezvous.identity import Identity
from kuberefit.tiles import host
from tests.refit.rig import WAIT, Gate, eventually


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


def hold_ranks_messages(monkeypatch, gate):
    """They wait between the socket and the agent's loop."""
    ask = Agent._ask

    def held(agent, question):
        if threading.current_thread().name == "kuberefit-rank":
            gate()
        return ask(agent, question)

    monkeypatch.setattr(Agent, "_ask", held)


def hold_registration(monkeypatch, gate):
    serve = ServedSnapshots.serve
    monkeypatch.setattr(ServedSnapshots, "serve", lambda *arguments: gate() or serve(*arguments))


@pytest.mark.parametrize("hold", [hold_ranks_messages, hold_registration])
def test_a_sidecar_that_is_stopped_while_it_takes_in_the_last_version_still_serves_it(
    job, monkeypatch, hold
):
    pod, gate = job.pod("t"), Gate(job)
    trainer = job.trainer(rendezvous=pod.address)
    trainer.publish(1)
    model, receiver = job.engine()
    job.client.wait(1, WAIT, state="staged")
    eventually(lambda: not any(each.leased for each in pod.agent.view().publishers.values()))
    hold(monkeypatch, gate)
    trainer.publish(2)
    trainer.close()
    assert gate.reached.wait(WAIT)
    if hold is hold_registration:
        eventually(lambda: not pod.agent._pipes)
    serve_last_version(pod.agent, lambda seconds: gate.opened.set() or time.sleep(seconds))
    assert gate.opened.is_set()
    pod.close()
    receiver.update(2, WAIT)
    assert model.holds(trainer.full)


def test_a_trainer_that_stays_does_not_keep_its_stopped_sidecar(job, program):
    agent, options = sidecar(job, program, "t", "--rendezvous", job.address, "--linger")
    job.trainer(**options)
    agent.terminate()
    assert agent.wait(WAIT) == 0


def test_closing_a_rank_whose_agent_has_yet_to_hear_it_logs_no_refusal(job, monkeypatch, caplog):
    others = set(threading.enumerate())
    trainer, gate = job.trainer(), Gate(job)
    (listener,) = (t for t in set(threading.enumerate()) - others if t.name == "kuberefit-rank")
    hold_ranks_messages(monkeypatch, gate)
    trainer.publish(1)
    assert gate.reached.wait(WAIT)
    trainer.close()
    gate.opened.set()
    listener.join(WAIT)
    assert not listener.is_alive() and "Refused" not in caplog.text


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
    monkeypatch.setattr(host, "CGROUP", tmp_path)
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

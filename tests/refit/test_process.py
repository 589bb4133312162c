"""The user's process stays the user's: its forks, its signals, its threads and its descriptors."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from kuberefit import Client
from kuberefit.net.address import Address
from kuberefit.net.protocol import LEASE_SECONDS
from kuberefit.net.timing import STALL_SECONDS, SilenceTimer
from kuberefit.net.traffic import MAX_BATCH_BYTES
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.identity import Identity
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, JoinRequest
from tests.refit.rig import WAIT, eventually, weights

FORKING = """
import os, sys, torch, kuberefit

def child(body):
    if pid := os.fork():
        return pid
    body()
    os._exit(0)

def wait(*pids):
    return {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids}

trainer, engine = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
environment = dict(os.environ)
with (
    kuberefit.Rendezvous() as rendezvous,
    kuberefit.Client(rendezvous.address) as client,
    kuberefit.Publisher(trainer, rendezvous=rendezvous.address) as publisher,
    kuberefit.Receiver(engine, rendezvous=rendezvous.address) as receiver,
):
    def uses_its_parents():
        for call in (lambda: publisher.publish(9), receiver.update, client.status):
            try:
                call()
                os._exit(1)
            except kuberefit.RefitError as error:
                assert "forked" in str(error)

    def makes_its_own():
        own = torch.nn.Linear(8, 8)
        with kuberefit.Receiver(own, rendezvous=rendezvous.address, transport="sendrecv") as late:
            late.update(1, 30)
        assert torch.equal(own.weight, trainer.weight)

    publisher.publish(1)
    receiver.update(1, 30)
    # This one unwinds the with statement, and runs the exit handlers.
    assert wait(child(sys.exit), child(uses_its_parents), child(makes_its_own)) == {0}
    # gRPC's own handlers, which abort one child in a hundred, would start threads in each.
    threads = lambda: os._exit(len(os.listdir("/proc/self/task")))
    assert wait(*(client.status() and child(threads) for _ in range(20))) == {1}
    trainer.weight.data.normal_()
    publisher.publish(2)
    receiver.update(2, 30)
    assert torch.equal(engine.weight, trainer.weight) and dict(os.environ) == environment
"""


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def test_forked_children_live_and_exit_and_leave_their_parents_job_alone():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=2 * WAIT)


def test_a_forked_child_inherits_no_lock_that_another_thread_holds():
    script = """
import os
from kuberefit.agent import attachment, idling

owners = attachment._pool, idling.sockets
assert all(each._lock.acquire() for each in owners)
if not (pid := os.fork()):
    os._exit(any(each._lock.locked() for each in owners))
assert os.waitpid(pid, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=WAIT)


def test_a_forked_child_never_finalises_its_parents_channel():
    """gRPC's finaliser hangs there only now and then, so this looks at whether it would run."""
    script = """
import gc, os, weakref, kuberefit

with kuberefit.Rendezvous() as rendezvous:
    client = kuberefit.Client(rendezvous.address)
    channel = weakref.ref(client._connection._channel)
    pid = os.fork()
    client.close()
    del client
    gc.collect()
    if not pid:
        os._exit(channel() is None)
    assert os.waitpid(pid, 0)[1] == 0 and channel() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=WAIT)


def test_ctrl_c_in_a_direct_update_arrives_as_itself_and_stops_the_writes(job, wire):
    rows, reads = 8 * MAX_BATCH_BYTES // 64, []
    trainer, (model, receiver) = job.trainer(rows=rows), job.engine(rows=rows, mode="direct")
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")

    def interrupt(*_):
        reads.append(None)
        if len(reads) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)

    wire.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        receiver.update(1, WAIT)
    made = len(reads)
    time.sleep(0.5)
    assert len(reads) == made and not model.holds(trainer.full) and receiver.version is None
    wire.before = lambda *_: None
    receiver.update(1, WAIT)
    assert model.holds(trainer.full)


def test_sigterm_ends_an_agent_whichever_of_its_threads_takes_it(job, program):
    socket = job.folder / "s"
    agent = program("agent", "--socket", socket, "--rendezvous", job.address)
    eventually(socket.exists)
    # A signal that is sent to a thread's id goes to that thread first.
    os.kill(max(map(int, os.listdir(f"/proc/{agent.pid}/task"))), signal.SIGTERM)
    assert agent.wait(WAIT) == 0 and not socket.exists()


def test_a_rendezvous_with_an_identity_writes_the_file_that_the_variable_names(
    job, program, monkeypatch
):
    (folder := job.folder / "identity").mkdir()
    Identity.generate().save(folder)
    monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", str(file := job.folder / "address"))
    program("rendezvous", "--identity", folder)
    eventually(file.exists)


def test_a_rendezvous_that_was_stopped_for_longer_than_a_lease_drops_nobody(job, program, capfd):
    file = job.folder / "address"
    rendezvous = program("rendezvous", "--address-file", file)
    eventually(file.exists)
    hello = JoinRequest(hello=Hello(agent="steady"), state=AgentState())
    with RendezvousClient(Address.parse(file.read_text())) as client:
        responses, _ = client.join(iter((requests := SimpleQueue()).get, None))
        job.callback(requests.put, None)
        requests.put(hello)
        next(responses)
        rendezvous.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS)
        rendezvous.send_signal(signal.SIGCONT)
        # The session goes on, though this agent's next heartbeat has yet to come.
        next(responses), next(responses)
    assert "fallen silent" not in capfd.readouterr().err


def test_a_stall_of_this_process_counts_for_little_of_its_patience(monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 1, 61, 62]).__next__)
    monkeypatch.setattr("kuberefit.net.timing.time", clock)
    patience = SilenceTimer()
    assert [patience.waited() for _ in range(3)] == [1, 1 + STALL_SECONDS, 2 + STALL_SECONDS]


@pytest.mark.parametrize("transport", ["nixl", "sendrecv"])
def test_threads_and_descriptors_go_when_peers_do(job, transport):
    options = {"transport": transport}
    steady = job.engine(rendezvous=job.pod("e").address, **options)[1]

    def come_and_go(seed):
        trainer, (model, passing) = job.trainer(2, seed=seed, **options), job.engine(**options)
        trainer.publish(1)
        for receiver in (steady, passing):
            receiver.update(1, WAIT)
        assert model.holds(weights(1, run=seed))
        with Client(job.address) as client:
            client.wait(1, WAIT, min_replicas=2)
        trainer.close(), passing.close()

    def grown():
        return max(now - then for now, then in zip(resources(), before, strict=True))

    for seed in range(2):
        come_and_go(seed)
    before = resources()
    for seed in range(2, 10):
        come_and_go(seed)
    eventually(lambda: grown() < 4, 15)

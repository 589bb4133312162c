"""A trainer that serves its own last version, and is stopped by a signal or by an error."""

import signal
import subprocess
import sys

import pytest

from kuberefit.net.staging import Staging
from kuberefit.store.writing import Upload
from kuberefit.trainer import sigterm
from tests.refit.rig import WAIT, eventually, weights
from tests.refit.test_clean_ends import WAITING, hold
from tests.store.rig import RunningStore

TERMINATED = """
import logging, os, signal, sys, kuberefit
from tests.refit.rig import WAIT, weights
logging.basicConfig(level="INFO")
held = weights(1)
publisher = kuberefit.Publisher(held, rendezvous=input(), transport="sendrecv")
publisher.publish(1)
if not (child := os.fork()):
    os._exit(signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
assert os.waitpid(child, 0)[1] == 0
publisher.wait(1, WAIT)
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

signal.signal(signal.SIGTERM, print)
publisher.publish(2)
publisher.wait(2, WAIT)
assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print

input()
held.update(weights(3))
publisher.publish(3)
signal.raise_signal(signal.SIGTERM)
publisher.publish(4)
"""


def test_sigterm_ends_a_trainer_once_its_last_version_has_been_taken(job, monkeypatch):
    model, receiver = job.engine(transport="sendrecv")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TERMINATED], **pipes) as trainer:
        print(job.address, file=trainer.stdin, flush=True)
        receiver.update(1, 4 * WAIT)
        receiver.update(2, WAIT)
        gate = hold(job, monkeypatch, Staging, "fetch")
        print(file=trainer.stdin, flush=True)
        assert any(WAITING in line for line in trainer.stderr)
        gate.opened.set()
        assert trainer.wait(WAIT) == -signal.SIGTERM
    receiver.update(3, WAIT)
    assert receiver.version == 3 and model.holds(weights(3))


def test_sigterm_is_put_off_past_a_wait_until_the_store_has_the_version(job, monkeypatch):
    RunningStore(job, job.folder / "store")
    gate, (_, receiver) = hold(job, monkeypatch, Upload, "run"), job.engine(transport="auto")
    trainer = job.trainer(transport="auto")
    # Other tests' trainers may have been left unfinished.
    monkeypatch.setattr(sigterm, "_waits", set())
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert gate.reached.wait(WAIT)
    trainer.wait(1)
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    gate.opened.set()
    eventually(lambda: job.client.status().stored_revisions)
    trainer.wait(1)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_last_version_that_is_lost_does_not_hide_the_error_that_ended_the_trainer(
    job, monkeypatch, caplog
):
    job.set_policy(timeout_seconds=0.5)
    job.engine()
    hold(job, monkeypatch, Staging, "fetch")
    with pytest.raises(MemoryError), job.publisher(weights(1)) as publisher:
        publisher.publish(1)
        raise MemoryError
    assert "version 1 of default may be lost" in caplog.text

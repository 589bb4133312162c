"""Plans change on both sides, while replicas on several versions read from each other."""

import random
import time
from contextlib import suppress

import pytest

from kuberefit import RefitError
from kuberefit.net.mover import Mover
from tests.refit.rig import WAIT, Engine, Steps

ROWS = 48


class Moving(Engine):
    """It takes the half that `halves` names first, as an engine does whose experts move."""

    def __init__(self):
        self.halves = [0, 1]
        super().__init__(size=2, rows=ROWS)

    def part(self, name, full):
        return full if name == "norm" else full.chunk(2, int(name == "by_columns"))[self.halves[0]]


# Replicas whose needs stay alike relay the most.
@pytest.mark.parametrize("chance_to_move", [0, 0.1])
def test_every_install_is_exact_however_shards_and_needs_move(job, monkeypatch, chance_to_move):
    choose, delays, query = random.Random(0), random.Random(0), Mover.query

    def late(*arguments):
        time.sleep(delays.choice([0, 0, 0.01, 0.05, 0.1]))
        return query(*arguments)

    monkeypatch.setattr(Mover, "query", late)
    trainer = job.trainer(choose.choice([2, 3, 4]), rows=ROWS, retain=4)
    steps, published, replicas = Steps(trainer), {}, []
    for number, mode in enumerate(["staged"] * 3 + ["direct"]):
        pod, model = job.pod(f"e{number}", trigger=0), Moving()
        replicas.append((pod, model, job.receiver(model, rendezvous=pod.address, mode=mode)))

    for _ in range(20):
        if choose.random() < 0.7:
            choose.shuffle(trainer.parts)
        version = steps.take(choose.choice([0, 0.005, 0.005, 1]))
        published[version] = {name: tensor.clone() for name, tensor in steps.full.items()}
        for _ in range(8):
            pod, model, _ = choose.choice(replicas)
            if choose.random() < 0.6:
                pod.set_trigger(max(1, version - choose.choice([0, 0, 1, 2])))
            if choose.random() < chance_to_move:
                model.halves.reverse()
            time.sleep(0.02)
            for _, model, receiver in replicas:
                with suppress(RefitError):  # The trainer may have overwritten that version.
                    if report := receiver.update():
                        assert model.holds(published[report.version])

    for pod, model, receiver in replicas:
        pod.set_trigger(version)
        receiver.update(version, WAIT)
        assert model.holds(published[version])

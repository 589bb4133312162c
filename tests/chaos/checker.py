"""Compares each step of each engine with the versions that were published."""

import threading
from collections import Counter
from contextlib import suppress
from functools import lru_cache

from tests.chaos.damage import digest
from tests.chaos.members import ROWS, published
from tests.refit.rig import Engine


@lru_cache(256)
def expected(run, version, rank, size):
    model = Engine(rank, size, ROWS)
    model.load_weights(published(run, version).items())
    return digest(model.parameters())


class Checker:
    def __init__(self, note):
        self._note = note
        self.counts = Counter()
        # By replica: the run and version of its last step, or None if it was out of service.
        self.serving = {}
        self.changed = threading.Condition()

    def follow(self, replica, pipe):
        def listen():
            with pipe, suppress(EOFError, OSError):
                while True:
                    self.check(replica, pipe.recv())

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        return listener

    def check(self, replica, samples):
        held = {(sample.run, sample.version) for sample in samples}
        in_service = all(sample.version is not None for sample in samples)
        with self.changed:
            self.counts["samples"] += 1
            if in_service and len(held) > 1:
                self._count("mixtures", replica, samples)
            for rank, (run, version, found, damaged, share) in enumerate(samples):
                judged = version is not None and not damaged
                if judged and found != expected(run, version, *share or (rank, len(samples))):
                    self._count("wrong bytes", replica, samples)
            now = min(held) if in_service else None
            if now != self.serving.get(replica):
                self._note(f"{replica} serves {now}")
            self.serving[replica] = now
            self.changed.notify_all()

    def _count(self, kind, replica, samples):
        self.counts[kind] += 1
        self._note(f"{kind.upper()}: {replica} {samples}")

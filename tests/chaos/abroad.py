"""Faults in two jobs that share only a bucket: in both stores, the server and the objects."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial

from kuberefit import Client
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.store import head, service, storage
from kuberefit.store.objects import BadStore
from kuberefit.v1.fleet_pb2 import Policy
from tests.chaos import members, stored
from tests.chaos.damage import Strikes
from tests.chaos.fleet import Processes
from tests.chaos.storm import HANG_SECONDS, VERSION_SECONDS, Watch
from tests.refit.rig import eventually
from tests.support.buckets import Seaweed
from tests.support.forks import FORKS, preload

# Each replica's job and mode.
REPLICAS = {"own": ("home", "staged"), "far": ("abroad", "staged"), "direct": ("abroad", "direct")}
STORED_REVISIONS = 12


def store(environment, *arguments):
    """A small model gets several stretches, and what would take many seconds takes few."""
    os.environ.update(environment)
    storage.STRETCH_BYTES = 1 << 20
    head.BEAT_SECONDS, head.LEASE_SECONDS, service.BUCKET_AUDIT_SECONDS = 0.5, 3.0, 1.0
    members.command("store", *arguments)


class TwoJobs(Processes):
    replicas, run = tuple(REPLICAS), "1"

    def __init__(self, logs, checker):
        super().__init__(logs)
        self._checker, self.step, self.addresses = checker, FORKS.RawValue("q", 1), {}
        self.server = self.enter_context(Seaweed())
        self.url = self.server.url()
        self.bucket = self.server.bucket(self.url)

    def start_all(self):
        self.server.start(wait=False)
        preload("tests.chaos.driven", "torch._dynamo", "kuberefit.receiver")
        for job in ("home", "abroad"):
            file = self.folder / job
            self._fork(job, members.command, "rendezvous", "--managed", f"--address-file={file}")
            eventually(file.exists)
            self.addresses[job] = file.read_text().strip()
            with RendezvousClient(Address.parse(self.addresses[job])) as client:
                client.set_policy(Policy(job=job))
        for replica, (job, mode) in REPLICAS.items():
            samples, sink = FORKS.Pipe(duplex=False)
            options = {"rendezvous": self.addresses[job], "mode": mode, "group": replica}
            self._fork(replica, members.engine, sink, None, 0, 1, Strikes(1), options)
            sink.close()
            self._checker.follow(replica, samples)
        never_bad, one_cut = FORKS.RawArray("q", [-1, 0]), FORKS.RawArray("q", 1)
        for rank in range(2):
            arguments = self.step, never_bad, one_cut, rank, 2, self.run
            options = {"rendezvous": self.addresses["home"]}
            self._fork(f"trainer/{rank}", members.trainer, *arguments, options)
        self.server.await_writes()
        self.start("writer")
        self.start("follower")

    def start(self, unit):
        job = {"writer": "home", "follower": "abroad"}[unit]
        role = "--follow" if unit == "follower" else f"--revisions={STORED_REVISIONS}"
        flags = role, f"--rendezvous={self.addresses[job]}"
        self._fork(unit, store, self.server.environment(), self.url, *flags)


class BucketStorm(Watch):
    def __init__(self, logs, seed):
        super().__init__(logs, seed)
        self.fleet = self.enter_context(TwoJobs(logs, self.checker))
        # Every revision that the writer has listed, and the newest that damage may have cost.
        self._committed, self._forfeit = set(), 0
        self._damaged = False

    def begin(self):
        self.fleet.start_all()
        self._home = self.enter_context(Client(self.fleet.addresses["home"]))
        threading.Thread(target=self._train, daemon=True).start()
        self.settle()

    def blow(self, faults):
        draw = self._random
        while self.counts["faults"] < faults and not self.violations:
            units = draw.sample(["writer", "follower", "server", "bucket"], draw.choice([1, 2, 3]))
            # An object can be damaged only while the server is there.
            units.sort(key=lambda unit: unit != "bucket")
            kinds = {"bucket": [self.damage], "server": [self.kill, self.silence]}
            self.burst(
                [(draw.choice(kinds.get(u, [self.kill, self.kill, self.stop])), u) for u in units]
            )

    def burst(self, faults):
        draw, remedies = self._random, []
        for kind, unit in faults:
            time.sleep(draw.uniform(0, VERSION_SECONDS))
            self._note_committed()
            self.note(f"{kind.__name__} {unit}")
            self.kinds[f"{kind.__name__} {unit}"] += 1
            self.counts["faults"] += 1
            remedies.append(kind(unit, unit))
        time.sleep(draw.choice([0.1, 1, 4]))
        self.settle(["own"])  # None of this may stop a refit at home.
        draw.shuffle(remedies)
        for remedy in remedies:
            remedy()
        self.note("the faults have ended")
        self.fleet.server.await_writes()
        self.recoveries.append(self.settle())
        self._inspect()

    def _step(self):
        self.fleet.step.value += 1

    def _note_committed(self):
        self._committed.update(self._home.status().stored_revisions)

    def _inspect(self):
        """The bucket must have the last revisions that were committed, and each must be right."""
        self.training, version = False, self.fleet.step.value
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            self._note_committed()
            commits, flaws = stored.inspect(self.fleet.bucket)
            if commits and commits[-1].version >= version:
                break
            if time.monotonic() > deadline:
                self.counts["hangs"] += 1
                self.note(f"HANG: the bucket lacks version {version}: {flaws}")
                return
            time.sleep(VERSION_SECONDS)
        self.training, revisions = True, {commit.revision for commit in commits}
        if self._damaged:
            self._forfeit, self._damaged = max(revisions) - 1, False
        flaws = [flaw for revision, flaw in flaws if revision not in range(self._forfeit + 1)]
        for revision in sorted(self._committed | revisions)[-STORED_REVISIONS:]:
            if revision > self._forfeit and revision not in revisions:
                flaws.append(f"revision {revision} is lost")
        self.counts["stored revisions checked"] += len(commits)
        for flaw in flaws:
            self.counts["store flaws"] += 1
            self.note(f"STORE FLAW: {flaw}")

    # Each fault returns what ends it.

    def kill(self, unit, victim):
        if unit == "server":
            self.fleet.server.kill()
            return partial(self.fleet.server.start, wait=False)
        self.fleet.kill(unit)
        self.counts["store kills"] += 1
        return partial(self.fleet.start, unit)

    def silence(self, unit, victim):
        self.fleet.server.process.send_signal(signal.SIGSTOP)
        return partial(self.fleet.server.process.send_signal, signal.SIGCONT)

    def damage(self, unit, victim):
        """Flip a bit of the head or of a recent object, or cut it short, or delete it."""
        draw, bucket = self._random, self.fleet.bucket
        names = sorted(bucket.files_in("sets/default"))
        recent = [name for name in names if not name.endswith(".tiling")][-8:]
        name = draw.choice([*recent, head.HEAD, *(n for n in names if n.endswith(".tiling"))])
        how, self._damaged = draw.choice(["flip", "cut", "delete"]), True
        self.note(f"{how} {name}")
        with suppress(BadStore):  # The writer may have just replaced it.
            data = bytearray(bucket.read(name, 1 << 30))
            data[at := draw.randrange(len(data))] ^= 1
            if how == "delete":
                bucket.delete([name])
            else:
                bucket.write(name, [bytes(data[: at if how == "cut" else None])])
        return lambda: None

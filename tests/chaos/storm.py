"""Seeded faults in bursts of up to three, while the trainer keeps publishing."""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

from kuberefit.store.files import Folder
from tests.chaos import stored
from tests.chaos.checker import Checker
from tests.chaos.damage import PatchSpoiler
from tests.chaos.fleet import AGENTS, REPLICAS, SIDECARS, STORED_REVISIONS, Fleet
from tests.chaos.members import FLAWS

VERSION_SECONDS = 0.3
# Longer than a lease, and than a reader waits for a silent holder.
LONG_SECONDS = 9.0
HANG_SECONDS = 60.0
VIOLATIONS = ("mixtures", "wrong bytes", "hangs", "trainer crashes", "other crashes")
VIOLATIONS += ("store flaws",)


class Watch(ExitStack):
    """Keeps the history of a storm over some `fleet`, and counts what goes wrong in it."""

    def __init__(self, logs, seed):
        super().__init__()
        logs.mkdir(parents=True)
        self._history = self.enter_context((logs / "history.txt").open("w", buffering=1))
        self.note(f"seed {seed}")
        self._random = random.Random(seed)
        self.checker = Checker(self.note)
        self.counts, self.kinds, self.recoveries = self.checker.counts, Counter(), []
        self.training, self._over = True, threading.Event()
        self.callback(self._over.set)

    @property
    def violations(self):
        return {kind: self.counts[kind] for kind in VIOLATIONS if self.counts[kind]}

    def note(self, text):
        if not self._history.closed:
            self._history.write(f"{time.time():.3f} {text}\n")

    def settle(self, replicas=None):
        """The seconds until the replicas serve what is newest now, or something newer."""
        began, run, version = time.monotonic(), self.fleet.run, self.fleet.step.value
        replicas = replicas or self.fleet.replicas

        def there():
            serving = [self.checker.serving.get(replica) or ("", 0) for replica in replicas]
            return all(each[0] == run and each[1] >= version for each in serving)

        with self.checker.changed:
            if not self.checker.changed.wait_for(there, HANG_SECONDS):
                self.counts["hangs"] += 1
                self.note(f"HANG: {self.checker.serving} is not {run, version}")
        for name in self.fleet.crashed():
            self.counts["trainer crashes" if name.startswith("trainer") else "other crashes"] += 1
            self.note(f"CRASH: {name}, exit code {self.fleet.processes[name].exitcode}")
        self.note(f"settled in {time.monotonic() - began:.2f} s")
        return time.monotonic() - began

    def _train(self):
        while not self._over.wait(VERSION_SECONDS):
            if self.training:
                self._step()

    def stop(self, unit, victim):
        self.fleet.signal(victim, signal.SIGSTOP)
        return partial(self.fleet.signal, victim, signal.SIGCONT)


class Storm(Watch):
    def __init__(self, logs, seed, transport, delta, trusting=False):
        """With `trusting`, the check against the commit is taken out of the product."""
        super().__init__(logs, f"{seed} {transport} {delta}")
        self.fleet = self.enter_context(Fleet(logs, self.checker, transport, delta, trusting))
        self._cut, self._stepping = 0, threading.Lock()
        # How many revisions the store's disk had when it was last inspected.
        self._stored = 0

    def begin(self):
        self.fleet.start_all()
        threading.Thread(target=self._train, daemon=True).start()
        self.settle()
        self.settle_store()

    def blow(self, faults, long_share):
        while self.counts["faults"] < faults and not self.violations:
            self._burst(
                min(self._random.choice([1, 2, 3]), faults - self.counts["faults"]), long_share
            )
            self.recoveries.append(self.settle())
        self.settle_store()

    def settle_store(self):
        """Until its disk has what is newest now, or something newer."""
        deadline = time.monotonic() + HANG_SECONDS
        run, version = self.fleet.run, self.fleet.step.value
        while not any(of == run and at >= version for of, at in self._inspect_store()):
            if time.monotonic() > deadline:
                self.counts["hangs"] += 1
                self.note(f"HANG: the store lacks {run, version}")
                return
            time.sleep(VERSION_SECONDS)

    def _inspect_store(self):
        if not (self.fleet.folder / "store/sets").exists():
            return []
        commits, flaws = stored.inspect(Folder(self.fleet.folder / "store"))
        versions = [(commit.run, commit.version) for commit in commits]
        if len(versions) < min(self._stored, STORED_REVISIONS):
            flaws.append(f"only {versions} are left")
        self._stored = len(versions)
        self.counts["stored revisions checked"] += len(versions)
        for flaw in flaws:
            self.counts["store flaws"] += 1
            self.note(f"STORE FLAW: {flaw}")
        return versions

    def _step(self, flaw=None):
        with self._stepping:
            if flaw:
                self.fleet.bad[:] = self.fleet.step.value + 1, FLAWS.index(flaw)
            self.fleet.cuts[(self.fleet.step.value + 1) % len(self.fleet.cuts)] = self._cut
            self.fleet.step.value += 1

    def _burst(self, size, long_share):
        draw = self._random
        # With no new version, the fleet has to recover from what it holds.
        self.training = draw.random() < 0.7
        self.note("training" if self.training else "idle")
        units = sorted({name.partition("/")[0] for name in self.fleet.processes})
        remedies = []
        for unit in draw.sample(units, size):
            time.sleep(draw.uniform(0, VERSION_SECONDS))
            remedies.append(self._strike(unit))
            self.counts["faults"] += 1
        time.sleep(LONG_SECONDS if draw.random() < long_share else draw.uniform(0, 0.6))
        draw.shuffle(remedies)
        for remedy in remedies:
            remedy()
        self.note("the faults have ended")

    def _strike(self, unit):
        kinds = [self.kill, self.kill, self.stop]
        if unit in self.fleet.cables:
            kinds += [self.cut_off, self.cut_data_links, self.slow_data_links]
        if unit in REPLICAS:
            kinds += [self.overwrite_parameters] + [self.move_needs] * 2 * (unit != "single")
        if unit in AGENTS:
            kinds += [self.mislabel_tiles] * 2
        if unit in [*SIDECARS, "trainer"] and self.fleet.delta:
            kinds.append(self.corrupt_patches)
        if unit == "trainer":
            kinds += [self.publish_bad_version, self.cut_tiles_anew] * 4
        kind, victim = self._random.choice(kinds), self._random.choice(self.fleet.ranks(unit))
        self.note(f"{kind.__name__} {victim}")
        self.kinds[kind.__name__] += 1
        return kind(unit, victim)

    # Each fault takes a unit and one of its processes, and returns what ends it.

    def cut_off(self, unit, victim):
        valve = self.fleet.cables[unit].valve
        valve.cut()
        return valve.open

    def cut_data_links(self, unit, victim):
        self.fleet.data_links[unit].cut()
        return self.fleet.data_links[unit].open

    def slow_data_links(self, unit, victim):
        self.fleet.data_links[unit].slow(self._random.choice([0.005, 0.05, 0.5]))
        return self.fleet.data_links[unit].open

    def corrupt_patches(self, unit, victim):
        spoiler = PatchSpoiler(self.fleet.processes[victim].pid, self._random.random())
        self._step()

        def end():
            spoiler.stop()
            self.counts["bits flipped in patches"] += spoiler.flips

        return end

    def overwrite_parameters(self, unit, victim):
        """The next install must mend them."""
        self.fleet.strikes[victim].overwrites.value += 1
        return self._step

    def move_needs(self, unit, victim):
        for rank in self.fleet.ranks(unit):
            self.fleet.strikes[rank].moves.value += 1
        return self._step

    def cut_tiles_anew(self, unit, victim):
        self._cut += 1
        self._step()
        return self._step

    def mislabel_tiles(self, unit, victim):
        mislabelling = self.fleet.mislabelling[unit]
        mislabelling.on.value = 1
        self._step()

        def end():
            self.counts["mislabelled offers"] += mislabelling.offers.value
            mislabelling.on.value = mislabelling.offers.value = 0

        return end

    def publish_bad_version(self, unit, victim):
        self._step(flaw := self._random.choice(FLAWS))
        self.note(f"{flaw} in version {self.fleet.bad[0]}")
        return self._step

    def kill(self, unit, victim):
        draw, fleet = self._random, self.fleet
        fleet.kill(victim)
        if unit == "store":
            self.counts["store kills"] += 1
            self._inspect_store()
        size, setback = draw.choice([1, 2, 3]), draw.randrange(6)

        def restart():
            for survivor in fleet.ranks(unit):
                fleet.kill(survivor)
            if unit == "trainer":
                with self._stepping:
                    fleet.start_trainer(size, max(fleet.step.value - setback, 0))
            else:
                fleet.start(unit)

        return restart

"""Replicas, and what must hold of each forward pass and each pause."""

from functools import partial

from kuberefit.agent.drivers import Installed, StillServing
from kuberefit.v1.fleet_pb2 import Failure

TIMEOUT_SECONDS = 20.0
STEP_SECONDS = 0.4
# Far more than an install takes, and less than any timeout.
MAX_PAUSE_SECONDS = 3.0


class Violation(AssertionError):
    """It begins with its kind: wrong bytes, mixture, stuck, outage, pause, copies or displaced."""


class Place:
    """A pod: its ranks outlive its sidecar."""

    def __init__(self, world, name, engine=None):
        self.world, self.name, self.ranks, self._engine = world, name, [], engine
        self.pod = world.Pod(world, name, engine)

    def kill_sidecar(self):
        self.pod.alive = False
        self.pod.session.end()
        for rank in self.ranks:
            rank.hang_up()

    def start_sidecar(self):
        self.pod = self.world.Pod(self.world, self.name, self._engine)
        for rank in self.ranks:
            rank.dial()


class Replica:
    """`places` has each rank's pod."""

    def __init__(self, world, name, weight_set=""):
        self.world, self.name, self.weight_set, self.ranks = world, name, weight_set, []

    def start(self, places, control=""):
        self.places, self._control = places, control
        attach = {"group": self.name, "weight_set": self.weight_set}
        self.ranks = [
            self.world.EngineRank(
                self.world, place, n, len(places), control="" if n else control, **attach
            )
            for n, place in enumerate(places)
        ]

    def kill(self):
        for rank in self.ranks:
            rank.exit()
        self.ranks = []

    def restart(self):
        self.start(self.places, self._control)

    def call_all(self, version, returned):
        """`returned` is told whether the call raised on any rank, once it is over on all."""
        ranks, outcomes = self.ranks, []

        def one_returned(raised):
            outcomes.append(raised)
            if len(outcomes) == len(ranks) and ranks is self.ranks:
                returned(any(outcomes))

        for rank in ranks:
            call = partial(rank.update, version, TIMEOUT_SECONDS, one_returned)
            self.world.clock.after(self.world.seconds("pipe"), call)

    def forward(self):
        """Returns the version that it computes with."""
        found = {version for rank in self.ranks for version in (rank.claims, rank.weights)}
        if len(found) > 1:
            raise Violation(f"mixture in {self.name}: {found}")
        return found.pop()


class Polling(Replica):
    """Its own loop calls update() between forward passes, and skips those that it must."""

    def start(self, places, control=""):
        super().start(places)
        self.serves = None
        self._step(self.ranks)

    def _step(self, ranks):
        if ranks is self.ranks:
            self.call_all(None, self._serve)

    def _serve(self, raised):
        self.serves = self.forward() if all(rank.claims for rank in self.ranks) else None
        self.world.clock.after(STEP_SECONDS, partial(self._step, self.ranks))


class Driven(Replica):
    """Its first pod's sidecar pauses it, as it does vLLM."""

    def start(self, places, control="engine"):
        super().start(places, control)
        self._paused, self._cache, self._whole_at, self._calling = False, None, 0, False

    @property
    def serves(self):
        return None if self._paused or not self.ranks else self._cache

    def kill(self):
        super().kill()
        if self._calling:
            self.world.clock.after(0, partial(self._ended, Failure(reason="Unreachable")))
        self._calling = False

    def drive(self, pod, version, ended):
        if self._calling or not self.ranks:
            self.world.clock.after(0.1, partial(ended, Failure(reason="InstallFailed")))
            return
        wanted = self.ranks[0].agreement.handed
        if self.serves == (wanted.run_id, version) and not self.world.in_doubt(self):
            raise Violation(f"pause of {self.name} for the version that it serves")
        served = self.serves
        began, was_whole, self._paused = self.world.clock.now, not self._paused, True
        self._calling, self._ended = True, ended

        def returned(raised):
            self._calling, writes = False, sum(rank.writes for rank in self.ranks)
            long = served and self.world.clock.now - began > MAX_PAUSE_SECONDS
            if long and not self.world.broke(self):
                raise Violation(f"pause of {self.name} for {self.world.clock.now - began:.0f} s")
            failure = Failure(reason="InstallFailed", message="It has failed.")
            if not raised:
                self._whole_at = writes
            if not pod.alive or (raised and not (was_whole and writes == self._whole_at)):
                ended(failure)
                return
            self._paused, self._cache = False, self.forward() if not raised else self._cache
            errors = {self.weight_set: StillServing(failure.message)} if raised else {}
            ended(Installed(self.world.clock.now - began, errors))

        def paused(ranks=self.ranks):
            if ranks is self.ranks:
                self.call_all(version, returned)

        self.world.clock.after(self.world.seconds("pause"), paused)

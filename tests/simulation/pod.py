"""An agent's real machines, with stand-ins for its loop and its jobs. No weights move.

A `world` gives the clock, the latencies and the way to the rendezvous: a virtual one in the
simulation, and a real one in the benchmark of scale.
"""

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial

from kuberefit.agent import jobs
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.pod import AgentSettings, PodMachine
from kuberefit.net.address import Address
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import key
from kuberefit.net.staging import Plan
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure, Refit
from kuberefit.v1.rendezvous_pb2 import Proof


@dataclass(eq=False)
class Staging:
    """A rank keeps it mapped when the agent that made it has gone."""

    holds: tuple | None = None


class Pod:
    """One life of a sidecar."""

    def __init__(self, world, name, engine=None):
        self.world, self.name, self._engine = world, name, engine
        self.id, self.alive, self.cache = f"{name}-{next(world.numbers)}", True, DocumentCache()
        settings = AgentSettings(Address("host", 1, "token"), name, "fleet")
        self.machine = PodMachine(settings, name, drives=engine is not None)
        self.stagings, self._wires = defaultdict(Staging), {}
        self._queues, self._cancelled, self._documents = defaultdict(deque), set(), {}
        self._connections, self._alarm = itertools.count(), math.inf
        self.session = world.connect(self)

    def attend(self, wire, hear):
        """Returns the number of the rank's connection."""
        self._wires[connection := next(self._connections)] = wire, hear
        return connection

    def hear(self, connection, message, arenas):
        self.event(self.machine.hear, connection, message, arenas)

    def leave(self, connection):
        self._wires.pop(connection)[0].close()
        self.event(self.machine.leave, connection)

    def event(self, method, *arguments):
        if self.alive:
            method(*arguments)
            self._step()

    def _step(self):
        clock = self.world.clock
        for effect in self.machine.advance(clock.now):
            if isinstance(effect, do.Tell) and effect.connection in self._wires:
                wire, hear = self._wires[effect.connection]
                wire.send(partial(hear, effect.message, effect.arenas))
            elif isinstance(effect, do.Cancel):
                self._cancelled.add(effect.job)
            elif isinstance(effect, do.Start):
                queue = self._queues[effect.job.owner, effect.job.queue]
                queue.append(effect)
                if len(queue) == 1:
                    clock.after(0, partial(self._begin, queue))
        if change := self.machine.changes():
            self.session.update(change, self.cache.named_by(change))
        if (alarm := self.machine.alarm) < self._alarm:
            self._alarm = alarm
            clock.after(alarm - clock.now + 1e-6, partial(self.event, self._ring, alarm))
        self.world.inspect(self)

    def _ring(self, alarm):
        self._alarm = math.inf if alarm == self._alarm else self._alarm

    def _begin(self, queue):
        def end(outcome=None):
            self._cancelled.discard(queue.popleft().job)
            if queue:
                self.world.clock.after(0, partial(self._begin, queue))
            self.event(start.on_end, outcome, self.world.clock.now)

        job = (start := queue[0]).job
        if not self.alive or job in self._cancelled:
            end()
        elif isinstance(job, jobs.FetchEdges):
            self.session.fetch(job.names, lambda _: end(pb.ReaderEdges()))
        elif isinstance(job, jobs.FetchTiles):
            self._fetch(job, end)
        elif isinstance(job, jobs.DriveInstall):
            self._engine.drive(self, job.commits[0].version, end)
        elif isinstance(job, jobs.ProbeEngine):
            self.later(partial(end, True))
        else:
            self.run(job, end)

    def later(self, event):
        self.world.clock.after(self.world.seconds("job"), event)

    def run(self, job, end):
        """It asks the rendezvous for what the real job would."""
        if isinstance(job, jobs.OpenVersion | jobs.CheckShards):
            self.session.look_up(job.commit, lambda found: end(self._opened(job, found)))
        elif isinstance(job, jobs.MakePlan):
            edges = self.cache.seal(self.world.edges)
            tiles = [pb.RankTiles(id="tiles")] * len(job.needs)
            self.later(partial(end, Plan(job.commit.manifest, edges, 1 << 30, tiles)))
        else:
            self.later(end)

    def pull(self, job):
        if not job.route.HasField("parent"):
            self.session.fetch([job.commit.digests], lambda _: None)
        handovers = [(pb.Handover(commit=job.commit), []) for _ in job.ranks]
        return jobs.Pulled(Refit(), handovers=handovers)

    def _opened(self, job, found):
        if isinstance(found, Failure):
            return found
        self._documents[job.owner] = self.cache.admit(found)
        return Proof() if isinstance(job, jobs.CheckShards) else pb.Capture(key="catalog")

    def _fetch(self, job, end):
        staging, at = self.stagings[job.owner], key(job.commit)

        def landed():
            outcome = self.pull(job) if self.alive else None
            if isinstance(outcome, jobs.Pulled) and not outcome.failure:
                staging.holds = at
                for _, arenas in outcome.handovers:
                    arenas.insert(0, staging)
            end(outcome)

        if staging.holds != at:
            staging.holds = None
            self.world.note_pull(self, job)
        self.world.pull(self, landed)

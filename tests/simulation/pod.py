"""An agent's real machines, with stand-ins for its loop and its jobs. No weights move.

A `world` gives the clock, the latencies and the way to the rendezvous: a virtual one in the
simulation, and a real one in the benchmark of scale.
"""

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial

from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.pod import AgentSettings, PodMachine
from kuberefit.errors import TransferFailed
from kuberefit.net.address import Address
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import key, to_failure
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Failure, Refit, TrainerWarning


@dataclass(eq=False)
class Staging:
    """A rank keeps it mapped when the agent that made it has gone."""

    holds: tuple | None = None


class Pod:
    """One life of a sidecar."""

    def __init__(self, world, name, engine=None):
        self.world, self.name, self._engine = world, name, engine
        self.id, self.alive, self.library = f"{name}-{next(world.numbers)}", True, DocumentCache()
        settings = AgentSettings(Address("host", 1, "token"), name, "fleet")
        self.machine = PodMachine(settings, name, drives=engine is not None)
        self.stagings, self._wires = defaultdict(Staging), {}
        self._queues, self._cancelled, self._documents = defaultdict(deque), set(), {}
        self._connections, self._alarm, self._reported = itertools.count(), math.inf, None
        self.session = world.connect(self)

    def attend(self, wire, hear):
        """Returns the number of the rank's connection."""
        self._wires[connection := next(self._connections)] = wire, hear
        return connection

    def hear(self, connection, message):
        self.event(self.machine.hear, connection, message, {})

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
            elif isinstance(effect, do.Job):
                queue = self._queues[effect.owner, isinstance(effect, do.EngineJob)]
                queue.append(effect)
                if len(queue) == 1:
                    clock.after(0, partial(self._begin, queue))
        if (state := self.machine.state()) != self._reported:
            self._reported = state
            self.session.tell(state, self.library.named_by(state))
        if (alarm := self.machine.alarm) < self._alarm:
            self._alarm = alarm
            clock.after(alarm - clock.now + 1e-6, partial(self.event, self._ring, alarm))
        self.world.inspect(self)

    def _ring(self, alarm):
        self._alarm = math.inf if alarm == self._alarm else self._alarm

    def _begin(self, queue):
        def end(result=None):
            self._cancelled.discard(job := queue.popleft())
            if queue:
                self.world.clock.after(0, partial(self._begin, queue))
            self.event(self.machine.finished, job, result, self.world.clock.now)

        job = queue[0]
        if not self.alive or job in self._cancelled:
            end()
        elif isinstance(job, do.OpenVersion | do.Prove):
            self.session.look_up(job.commit, lambda found: end(self._opened(job, found)))
        elif isinstance(job, do.FetchEdges):
            self.session.fetch(job.names, lambda _: end(pb.ReaderEdges()))
        elif isinstance(job, do.MakePlan):
            edges = self.library.seal(self.world.edges)
            tiles = [pb.RankTiles(id="tiles")] * len(job.needs)
            self._later(end, do.PlanSummary(job.commit.manifest, edges, 1 << 30, tiles))
        elif isinstance(job, do.FetchTiles):
            self._fetch(job, end)
        elif isinstance(job, do.DriveInstall):
            self._engine.drive(self, job.commit.version, end)
        else:
            self._later(end, True if isinstance(job, do.ProbeEngine) else None)

    def _later(self, end, result):
        self.world.clock.after(self.world.seconds("job"), partial(end, result))

    def _opened(self, job, found):
        if isinstance(found, Failure):
            return found
        self._documents[job.owner] = self.library.admit(found)
        return TrainerWarning() if isinstance(job, do.Prove) else pb.Capture(key="catalog")

    def _fetch(self, job, end):
        staging, at = self.stagings[job.owner], key(job.commit)

        def landed():
            if staging.holds == at or (self.alive and self.world.can_pull(self, job.commit)):
                staging.holds = at
                handovers = [(pb.Handover(commit=job.commit), [staging]) for _ in job.ranks]
                end(do.Pulled(Refit(), handovers=handovers))
            else:
                end(do.Pulled(Refit(), to_failure(TransferFailed("Nobody holds it."))))

        if staging.holds != at:
            staging.holds = None
            self.world.note_pull(self, job)
        self.world.pull(self, landed)

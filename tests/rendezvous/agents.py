"""The real directory, agents' machines and ranks' agreements, on a virtual clock.

Each method is one atomic step of a real thread, and every message and job waits in a queue, so a
test chooses the interleaving. No weights move.
"""

import itertools
import time
from collections import deque

from kuberefit.agent import jobs
from kuberefit.agent.machines import effects as do
from kuberefit.agent.machines.pod import AgentSettings, PodMachine
from kuberefit.errors import Unreachable, VersionGone
from kuberefit.inference.agreement import Agreement
from kuberefit.net.address import Address
from kuberefit.net.credentials import Access
from kuberefit.net.documents import DocumentCache
from kuberefit.net.protocol import DEFAULT_SET, PROTOCOL, copy, key, to_failure
from kuberefit.net.staging import Plan
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.feed import ViewFeed
from kuberefit.rendezvous.parts import ViewInbox, split_view
from kuberefit.v1 import documents_pb2 as documents
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1 import sidecar_pb2 as local
from kuberefit.v1.fleet_pb2 import Failure, Policy, Refit

NUMBERS = itertools.count()
# The trainers' tiles are cut anew after this many versions.
RECUT_VERSIONS = 4


class Stream:
    """One agent's connection. It keeps the order of messages, and loses them when it breaks."""

    def __init__(self):
        self.up, self.down = deque(), deque()
        self.session = self.feed = self.last_state = None
        self.told, self.woken = ViewInbox(), True

    def wake(self):
        self.woken = True

    def send(self, view):
        self.told.add(view)
        self.down.append(view)


class Server:
    """One life of the rendezvous. Like the real one, it sends views to the sessions that woke."""

    def __init__(self, clock, max_unavailable):
        self.directory, self.streams = Directory(clock, time.time), []
        self.directory.set_policy(Policy(max_unavailable=str(max_unavailable or "")))
        self.weights = self.directory.sets[DEFAULT_SET]
        self.max_unavailable, self._turns = max_unavailable, {}

    def join(self, hello, request):
        stream = Stream()
        stream.session = self.directory.join(hello, stream.wake, Access.STEER)
        stream.feed = ViewFeed(self.directory, stream.session)
        self.streams.append(stream)
        self.hear(stream, request)
        return stream

    def hear(self, stream, request):
        self.directory.hear(stream.session, request)
        self._after_event()

    def leave(self, stream):
        self.directory.leave(stream.session)
        self._after_event()

    def tick(self):
        self.directory.tick()
        self._after_event()

    def _after_event(self):
        self.streams = [stream for stream in self.streams if not stream.session.ended]
        for stream in self.streams:
            if stream.woken and (view := stream.feed.take()):
                stream.send(view)
            stream.session.stale = dict.fromkeys(self.directory.parts_for(stream.session))
            if missed := stream.feed.take():
                before = urgent(stream.told.whole())
                stream.send(missed)
                after = urgent(stream.told.whole())
                assert after == before, f"A wake-up was lost, from:\n{before}\nto:\n{after}"
            stream.woken = False
        self._check_turns()

    def _check_turns(self):
        replicas = self.weights.replicas.values()
        pausing = [replica for replica in replicas if replica.busy and replica.ready]
        for replica in pausing if self.max_unavailable else ():
            turn, was_ready = self._turns.get(replica, (0, False))
            # A decision that was recovered from the ranks is not owed by all of them.
            if (
                was_ready
                and replica.decision.turn > turn
                and len(replica.owed) == len(replica.ranks)
            ):
                assert len(pausing) <= self.max_unavailable, "too many replicas pause at once"
        self._turns = {replica: (replica.decision.turn, replica.ready) for replica in replicas}


def urgent(view):
    """The parts of a view, without the hints that may wait for its next change."""
    for replica in view.replicas:
        replica.ClearField("waiting_for")
    return {part: content for part, content in split_view(view).items() if content}


class Agent:
    """A pod's machines. `job` is the test, which has the clock and the current rendezvous."""

    def __init__(self, job):
        self.job, self.name, self.cache = job, f"agent-{next(NUMBERS)}", DocumentCache()
        self.pod = PodMachine(AgentSettings(Address("host", 1, "token")), self.name, drives=False)
        self.stream, self.ranks = None, {}
        self.jobs, self.cancelled = deque(), set()

    @property
    def view(self):
        return self.pod.inputs.view

    @property
    def connected(self):
        return self.stream is not None and not self.stream.session.ended

    def attach(self, rank, **role):
        connection = next(NUMBERS)
        self.ranks[connection] = rank
        attach = local.Attach(protocol=PROTOCOL, transport="auto", **role)
        self.hear(connection, local.ToAgent(attach=attach))
        return connection

    def hear(self, connection, message):
        self.pod.hear(connection, message, {})
        self.step()

    def step(self):
        for effect in self.pod.advance(self.job.now):
            if isinstance(effect, do.Tell) and effect.connection in self.ranks:
                self.ranks[effect.connection].inbox.append(effect.message)
            elif isinstance(effect, do.Cancel):
                self.cancelled.add(effect.job)
            elif isinstance(effect, do.Start):
                self.jobs.append(effect)

    def work(self):
        """Ends its oldest job."""
        if self.jobs:
            start = self.jobs.popleft()
            result = None if start.job in self.cancelled else self.result_of(start.job)
            start.on_end(result, self.job.now)
        self.step()

    def result_of(self, job):
        return pb.Proof() if isinstance(job, jobs.CheckShards) else None

    def send(self, server):
        """Reconnects if it must, and sends its state if that has changed."""
        if self.stream and not self.connected:
            self.disconnect(server, hang_up=False)
        state = self.pod.state()
        if self.connected and state == self.stream.last_state:
            return
        named = self.cache.named_by(state).values()
        request = pb.JoinRequest(state=state, documents=[each.sealed for each in named])
        if self.connected:
            self.stream.up.append(request)
        else:
            hello = pb.Hello(agent=self.name, commits=self.view.commits, told_by=self.view.life)
            self.stream = server.join(hello, request)
        self.stream.last_state = request.state

    def be_heard(self, server):
        if self.connected and self.stream.up:
            server.hear(self.stream, self.stream.up.popleft())

    def receive(self):
        if self.stream and self.stream.down:
            self.pod.see(copy(self.stream.down.popleft()))
            self.step()

    def tell(self, server):
        """All that it has to say arrives, or else a heartbeat."""
        self.send(server)
        server.directory.hear(self.stream.session, pb.JoinRequest())
        while self.stream.up:
            self.be_heard(server)

    def listen(self):
        while self.stream and self.stream.down:
            self.receive()

    def disconnect(self, server, hang_up):
        """Without `hang_up`, the rendezvous is left to find out."""
        if hang_up and self.connected:
            server.leave(self.stream)
        self.stream = None
        self.pod.lose_rendezvous(to_failure(Unreachable("The stream has ended.")))
        self.step()


class TrainerRank(Agent):
    """With its agent. Its layouts' names say which life of the trainer made them."""

    def __init__(self, job, life, name, rank, size, first):
        super().__init__(job)
        self.life, self.rank, self.next, self.inbox = life, rank, first, deque(maxlen=0)
        identity = pb.PublisherState(instance=f"t{next(NUMBERS)}", rank=rank, world_size=size)
        identity.run = name
        self._connection = self.attach(self, publisher=identity)

    @property
    def run_id(self):
        return self.pod.state().publishers[0].run_id

    def publish(self):
        layout = f"{self.life} {self.next // RECUT_VERSIONS} {self.rank}"
        snapshot = pb.Snapshot(version=self.next, layout=layout, digests=bytes(16))
        offer = local.SnapshotOffer(slot=self.next % 2, snapshot=snapshot)
        self.withdraw_oldest()
        self.hear(self._connection, local.ToAgent(offer=offer))
        self.next += 1

    def withdraw_oldest(self):
        self.hear(self._connection, local.ToAgent(withdraw=self.next % 2))

    def step(self):
        super().step()
        if self.jobs:
            self.work()


class Lap:
    """A replica's calls of update() from one install up to the next, as its ranks share them."""

    def __init__(self, absent, previous=None):
        # How many ranks have yet to make the install that begins it.
        self.absent, self.previous = absent, previous
        # By the number of the call: its argument, and the version that it installed or None.
        self.arguments, self.answers = {}, {}
        # False once a call has raised or a rank was replaced, after which counts may differ.
        self.unbroken = True

    @property
    def alike(self):
        """Whether the ranks are promised the same answers. An install by all restores that."""
        return self.unbroken and (not self.absent or bool(self.previous and self.previous.alike))

    @property
    def install(self):
        return next(filter(None, self.answers.values()), None)

    def record(self, call, answer):
        first = self.answers.setdefault(call, answer)
        assert first == answer or not self.alike, f"ranks got different answers in call {call}"


class EngineRank:
    """Stands for the threads of rank/engine.py."""

    def __init__(self, engine, agent, rank, lap):
        self.engine, self.agent, self.lap = engine, agent, lap
        self.state = pb.RankState(instance=f"rank-{next(NUMBERS)}", rank=rank)
        self.state.world_size, self.state.direct = engine.size, engine.direct
        self.agreement, self._reported = Agreement(self.state), copy(self.state)
        self.inbox, self.outbox = deque(), deque()
        self.fails_next_install, self._captures = False, 0
        receiver = local.ReceiverAttach(group=engine.group, state=self.state)
        self.connection = agent.attach(self, receiver=receiver)

    @property
    def holds(self):
        return key(self.state.holds)

    @property
    def owes(self):
        """The version that another rank has installed in a call that this one has yet to make."""
        return self.lap.install if self.lap.alike else None

    def work(self, version=None):
        """Ends its install or begins its next call. The first rank there picks the argument."""
        if self.state.installing:
            self._finish()
        elif not self.state.ask.serial:
            call = self.state.next_call
            if not self.agreement.begin_call(self.lap.arguments.setdefault(call, version)):
                self.lap.record(call, None)
                return
        self._send()

    def time_out(self):
        if self.state.ask.serial:
            self.lap.unbroken = False
            self.agreement.end_ask()
            self._send()

    def be_heard(self):
        if self.outbox:
            self.agent.hear(self.connection, self.outbox.popleft())

    def receive(self):
        if not self.inbox:
            return
        message = self.inbox[0]
        if self.state.installing and not message.HasField("engine"):
            return  # The install has the model's lock.
        self.inbox.popleft()
        if message.HasField("capture"):
            self._captures += 1
            needs = local.Needs(catalog=message.capture.key, serial=self._captures)
            self.outbox.append(local.ToAgent(needs=needs))
        elif message.HasField("handover"):
            self.agreement.handed = message.handover.commit
        elif message.HasField("engine"):
            self.agreement.see(message.engine)
            if (answer := self.agreement.answer) is not None:
                self._take(answer)
        self._send()

    def _take(self, answer):
        ask = self.state.ask
        if answer.failure.reason:
            self.lap.unbroken = False
        elif answer.HasField("decision"):
            at = key(answer.decision.commit)
            assert not ask.HasField("version") or ask.version == at[1], "it asked for another"
            self.lap.record(ask.call, at)
            self.lap = self.engine.enter_lap(answer.decision.turn, self.lap)
            assert self.agreement.take(answer.decision), "it has not staged that"
        else:
            self.lap.record(ask.call, None)
        self.agreement.end_ask()

    def _finish(self):
        assert self.agent.staged == key(self.state.taken.commit), "it has installed other bytes"
        if self.fails_next_install:
            self.agreement.failed(Failure(reason="InstallFailed"), began_to_write=True)
        else:
            self.agreement.installed(Refit())
        self.fails_next_install = False

    def _send(self):
        if (report := self.agreement.report()) != self._reported:
            self._reported = report
            self.outbox.append(local.ToAgent(rank=report))


class EngineAgent(Agent):
    """Stages for some ranks of one replica."""

    def __init__(self, job):
        super().__init__(job)
        # The version that is whole in its store.
        self.staged = self._fetching = self._manifest = None
        self._edges = self.cache.seal(documents.Document(edges=documents.Edges()))

    @property
    def replica_view(self):
        return self.view.replicas[0] if self.view.replicas else pb.LocalReplicaView()

    def drop(self, rank):
        del self.ranks[rank.connection]
        self.pod.leave(rank.connection)
        self.step()

    def work(self):
        """A pull takes two steps, and the store holds no version between them."""
        job = self.jobs[0].job if self.jobs else None
        if not isinstance(job, jobs.FetchTiles) or job is self._fetching or job in self.cancelled:
            super().work()
            return
        self._fetching = job
        if self.staged != key(job.commit):
            owed = {rank.owes for rank in self.ranks.values()} - {None}
            assert self.staged not in owed, "staging is overwritten while a rank owes an install"
            self.staged = None

    def result_of(self, job):
        if isinstance(job, jobs.OpenVersion):
            if (manifest := self.job.directory.cache.get(job.commit.manifest)) is None:
                return to_failure(VersionGone("Nobody holds it."))
            (self._manifest,) = self.cache.admit([manifest.sealed])
            return local.Capture(key="catalog")
        if isinstance(job, jobs.MakePlan):
            tiles = [local.RankTiles(id="tiles")] * len(job.needs)
            return Plan(job.commit.manifest, self._edges, 0, tiles)
        if isinstance(job, jobs.FetchTiles):
            self.staged = key(job.commit)
            handovers = [(local.Handover(commit=job.commit), ()) for _ in job.ranks]
            return jobs.Pulled(Refit(), handovers=handovers)
        return None


class Engine:
    """A replica. `shape` gives the number of ranks on each of its agents."""

    def __init__(self, job, shape, direct=False):
        self.group, self.size, self.direct = f"replica-{next(NUMBERS)}", sum(shape), direct
        self.agents = [EngineAgent(job) for _ in shape]
        homes = [
            agent for agent, ranks in zip(self.agents, shape, strict=True) for _ in range(ranks)
        ]
        lap, self._laps = Lap(absent=0), {}
        self.ranks = [EngineRank(self, agent, rank, lap) for rank, agent in enumerate(homes)]

    def enter_lap(self, turn, previous):
        lap = self._laps.setdefault(turn, Lap(self.size, previous))
        lap.absent -= 1
        return lap

    def replace_rank(self, number):
        """Its agent stays, with what it has staged."""
        old = self.ranks[number]
        old.agent.drop(old)
        self._replace(number, old.agent)

    def replace_agent(self, number):
        """Its ranks go with it."""
        old = self.agents[number]
        self.agents[number] = EngineAgent(old.job)
        for rank in old.ranks.values():
            self._replace(rank.state.rank, self.agents[number])

    def _replace(self, number, agent):
        for rank in self.ranks:
            rank.lap.unbroken = False
        self._laps.clear()
        self.ranks[number] = EngineRank(self, agent, number, Lap(absent=self.size - 1))

"""The directory on a virtual clock, among agents whose messages come late or never."""

import itertools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog, TensorSpec
from kuberefit.geometry.table import BoxTable
from kuberefit.planning.edges import Edges
from kuberefit.planning.tiling import cut
from kuberefit.rendezvous.directory.directory import SETTLE_SECONDS, Directory
from kuberefit.v1 import documents_pb2 as documents
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.wire import codec
from kuberefit.wire.documents import Library
from kuberefit.wire.protocol import LEASE_SECONDS, copy, key

CATALOG = Catalog({"w": TensorSpec("float32", (6,))})
NAMES = (f"agent-{number}" for number in itertools.count())
ANYONE = st.integers(0, 5)


class Agent:
    def __init__(self):
        self.name, self.library, self.held = next(NAMES), Library(), []
        self.state, self.view, self.session = pb.AgentState(), pb.View(), None

    @property
    def connected(self):
        return self.session is not None and not self.session.ended

    def seal(self, **body):
        self.held.append(self.library.seal(documents.Document(**body)))
        return self.held[-1].id

    def tell(self, directory):
        if not self.connected:
            hello = pb.Hello(agent=self.name, commits=self.view.commits)
            self.session = directory.join(hello, lambda: None)
        named = self.library.named_by(self.state).values()
        request = pb.JoinRequest(state=self.state, documents=[each.sealed for each in named])
        directory.hear(self.session, request)

    def listen(self, directory):
        if self.connected:
            self.view = copy(directory.view(self.session))
            self.react()


class TrainerRank(Agent):
    """Its one tile's digest says which life of the trainer made it, and for which version."""

    def __init__(self, life, name, rank, size, first):
        super().__init__()
        self.life, self.next = life, first
        self.own = self.state.publishers.add(
            instance=self.name, rank=rank, world_size=size, run=name
        )
        box = Box((6 * rank // size,), (6 // size,))
        layout = cut(CATALOG, BoxTable.of(CATALOG, [("w", box)]), Edges())
        catalog = self.seal(catalog=codec.encode_catalog(CATALOG))
        self.layout = self.seal(layout=codec.encode_layout(layout, catalog))

    def work(self):
        values = codec.encode_ints(np.array([self.life * 1000 + self.next]))
        digests = self.seal(digests=documents.Digests(values=values))
        self.own.snapshots.add(version=self.next, layout=self.layout, digests=digests)
        del self.own.snapshots[:-2]
        self.next += 1

    def react(self):
        self.own.run_id = self.own.run_id or self.view.runs[self.name]


class Reader(Agent):
    """A replica of one rank. Each call of work() takes it one step towards its target."""

    def __init__(self):
        super().__init__()
        self.stage = self.state.stages.add(group=self.name)
        self.rank = self.stage.ranks.add(instance=self.name, world_size=1)
        self.serials = itertools.count(1)

    def work(self):
        target = self.view.stages[0].target if self.view.stages else None
        if not (target and key(target)):
            return
        if key(self.stage.commit) != key(target):
            self.stage.commit.CopyFrom(target)
            self.stage.placement = self.seal(placement=documents.Placement())
            self.stage.complete = False
            self.rank.ClearField("ready")
        elif not self.stage.complete:
            self.stage.complete = True
            self.rank.ready.CopyFrom(target)
        elif key(self.rank.ready) and not self.rank.ask.serial:
            self.rank.ask.CopyFrom(pb.Ask(serial=next(self.serials), call=self.rank.next_call))
            self.rank.next_call += 1

    def react(self):
        answer = self.view.stages[0].answers.get(self.name)
        if answer is None or answer.serial != self.rank.ask.serial:
            return
        self.rank.ClearField("ask")
        if answer.HasField("decision"):
            assert key(answer.decision.commit) == key(self.rank.ready), "it has not staged that"
            self.rank.taken.CopyFrom(answer.decision)
            self.rank.holds.CopyFrom(answer.decision.commit)
            self.rank.ClearField("ready")
            self.rank.next_call = 0


class Job(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.lives = 0.0, itertools.count(1)
        self.directory = Directory(lambda: self.now)
        self.trainer, self.readers = [], [Reader(), Reader()]

    @property
    def agents(self):
        return [*self.trainer, *self.readers]

    def pick(self, number):
        return self.agents[number % len(self.agents)]

    @initialize()
    def begin(self):
        self.restart_trainer(2, 3, named=False, hang_up=True)

    @rule(
        size=st.integers(1, 3), first=st.integers(0, 3), named=st.booleans(), hang_up=st.booleans()
    )
    def restart_trainer(self, size, first, named, hang_up):
        life = next(self.lives)
        for rank in self.trainer:
            if hang_up and rank.connected:
                self.directory.leave(rank.session)
        # Only a name tells a new rank from one of a run that had not formed yet.
        named |= not hang_up and not all(rank.own.run_id for rank in self.trainer)
        name = f"life-{life}" if named else ""
        self.trainer = [TrainerRank(life, name, rank, size, first) for rank in range(size)]

    @rule()
    def restart_rendezvous(self):
        self.directory = Directory(lambda: self.now)
        for agent in self.agents:
            agent.session = None

    @rule(number=st.integers(0, 1))
    def replace_reader(self, number):
        self.readers[number] = Reader()

    @rule(number=ANYONE, work=st.booleans(), listen=st.booleans())
    def one_agent_speaks(self, number, work, listen):
        agent = self.pick(number)
        if work:
            agent.work()
        agent.tell(self.directory)
        if listen:
            agent.listen(self.directory)

    @rule(train=st.booleans())
    def all_speak(self, train):
        for agent in self.agents if train else self.readers:
            agent.work()
        for agent in self.agents:
            agent.tell(self.directory)
        for agent in self.agents:
            agent.listen(self.directory)

    @rule(seconds=st.sampled_from([0.1, SETTLE_SECONDS, LEASE_SECONDS]))
    def time_passes(self, seconds):
        self.now += seconds
        self.directory.tick()
        assert all(self.now - s.heard < LEASE_SECONDS for s in self.directory.sessions.values())

    @invariant()
    def a_commit_is_one_version_of_one_life_from_all_its_ranks(self):
        for entry in self.directory.ledger.entries.values():
            if entry.manifest:
                layouts, digests = entry.manifest.references[::2], entry.manifest.references[1::2]
                (value,) = {int(codec.decode_ints(d.body.digests.values)[0]) for d in digests}
                assert value % 1000 == entry.commit.version
                assert sum(int(each.layout.shards.volumes().sum()) for each in layouts) == 6
        assert not self.directory.ledger.refusals

    @invariant()
    def revisions_grow_and_never_fall_below_what_an_agent_was_told(self):
        ledger = self.directory.ledger
        revisions = [entry.commit.revision for _, entry in sorted(ledger.entries.items())]
        assert revisions == sorted(set(revisions))
        for agent in self.agents:
            for commit in agent.view.commits if agent.connected else ():
                assert ledger.find(commit).commit.revision >= commit.revision

    @invariant()
    def exactly_the_versions_that_live_readers_still_pull_are_leased(self):
        pulling = set()
        for session in self.directory.sessions.values():
            views = self.directory.view(session).stages
            for stage, view in zip(session.state.stages, views, strict=True):
                if not (stage.complete and key(stage.commit) == key(view.target)):
                    pulling.add(key(view.target))
        for rank in self.trainer:
            if rank.connected:
                leased = self.directory.view(rank.session).retention.leased
                assert set(map(key, leased)) == pulling - {None}

    def teardown(self):
        """Whatever has happened, the readers reach the trainer's next version."""
        if not self.trainer:
            return
        version = max(rank.next for rank in self.trainer)
        for rank in self.trainer:
            rank.next = version
            rank.work()
        for _ in range(40):
            self.all_speak(train=False)
            self.time_passes(LEASE_SECONDS / 2)
        for reader in self.readers:
            assert key(reader.rank.holds) == (self.trainer[0].own.run_id, version)


TestJob = Job.TestCase
TestJob.settings = settings(max_examples=100, stateful_step_count=40)


def serving_job():
    job = Job()
    job.now = 1e6
    job.begin()
    for train in [True] * 4 + [False] * 10:
        job.all_speak(train)
    return job, job.readers[0]


def test_a_withdrawn_snapshot_is_no_news_to_a_replica_that_has_moved_on():
    job, reader = serving_job()
    assert len(reader.view.commits) == 2
    del job.trainer[0].own.snapshots[0]
    job.trainer[0].tell(job.directory)
    assert job.directory.view(reader.session) == reader.view


def test_a_replica_that_cannot_install_its_version_moves_on_under_a_new_rendezvous():
    job, reader = serving_job()
    reader.rank.ready.CopyFrom(reader.rank.holds)
    reader.rank.ClearField("holds")
    job.restart_rendezvous()
    for _ in range(3):
        for rank in job.trainer:
            rank.work()
        for agent in job.agents:
            agent.tell(job.directory)
        job.time_passes(SETTLE_SECONDS)
    assert job.directory.view(reader.session).stages[0].target.version > reader.rank.ready.version


def test_a_direct_replica_does_not_begin_a_version_that_nobody_holds():
    job, reader = serving_job()
    job.readers, reader.rank.direct, held = [reader], True, copy(reader.rank.holds)
    job.all_speak(train=True)
    reader.work()
    reader.stage.placement = ""
    job.all_speak(train=False)
    assert reader.rank.ready.version == held.version + 1
    job.directory.leave(job.trainer[0].session)
    reader.work()
    reader.tell(job.directory)
    reader.listen(job.directory)
    assert not reader.rank.ask.serial, "it has had no answer"
    assert reader.rank.holds == held

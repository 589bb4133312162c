"""The directory and the agents on a virtual clock, with messages that come late or never.

What must hold at every message is asserted where it happens, in agents.py.
"""

import itertools
import random
import sys
from functools import partial

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kuberefit.net.protocol import LEASE_SECONDS, key
from kuberefit.rendezvous.directory.directory import SETTLE_SECONDS
from tests.rendezvous.agents import RECUT_VERSIONS, Engine, Server, TrainerRank

ANYONE = st.integers(0, 11)
# The number of ranks on each agent of a replica.
SHAPES = st.sampled_from([(1, 1), (2,), (1,), (2, 1), (1, 1, 1), (3,)])


def pick(items, number):
    return items[number % len(items)]


class Job(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.lives = 1e6, itertools.count(1)
        self.trainer, self.engines, self.sizes = [], [], {}

    @property
    def directory(self):
        return self.server.directory

    @property
    def readers(self):
        return [agent for engine in self.engines for agent in engine.agents]

    @property
    def ranks(self):
        return [rank for engine in self.engines for rank in engine.ranks]

    @property
    def agents(self):
        return [*self.trainer, *self.readers]

    @initialize(
        shapes=st.tuples(SHAPES, SHAPES), max_unavailable=st.sampled_from([1, None]), warm=ANYONE
    )
    def begin(self, shapes, max_unavailable, warm):
        self.server = Server(lambda: self.now, max_unavailable)
        self.engines = [Engine(self, shape) for shape in shapes]
        self.restart_trainer(2, 3, named=False, hang_up=True)
        for number in range(2 * warm):
            self.all_speak(train=number == 0)

    @rule(
        size=st.integers(1, 3), first=st.integers(0, 3), named=st.booleans(), hang_up=st.booleans()
    )
    def restart_trainer(self, size, first, named, hang_up):
        life = next(self.lives)
        self.sizes[life] = size
        for rank in self.trainer:
            rank.disconnect(self.server, hang_up)
        # Only a name tells a new rank from one of a run that had not formed yet.
        named |= not hang_up and not all(rank.run_id for rank in self.trainer)
        name = f"life-{life}" if named else ""
        self.trainer = [TrainerRank(self, life, name, rank, size, first) for rank in range(size)]

    @rule()
    def restart_rendezvous(self):
        for agent in self.agents:
            agent.disconnect(self.server, hang_up=False)
        self.server = Server(lambda: self.now, self.server.max_unavailable)

    @rule(number=ANYONE, hang_up=st.booleans())
    def break_a_stream(self, number, hang_up):
        pick(self.agents, number).disconnect(self.server, hang_up)

    @rule(number=st.integers(0, 1), shape=SHAPES)
    def replace_replica(self, number, shape):
        self.engines[number] = Engine(self, shape)

    @rule(number=ANYONE, with_agent=st.booleans(), hang_up=st.booleans())
    def replace_rank(self, number, with_agent, hang_up):
        rank = pick(self.ranks, number)
        if with_agent:
            rank.agent.disconnect(self.server, hang_up)
            rank.engine.replace_agent(rank.engine.agents.index(rank.agent))
        else:
            rank.engine.replace_rank(rank.engine.ranks.index(rank))

    @rule(number=ANYONE)
    def fail_an_install(self, number):
        pick(self.ranks, number).fails_next_install = True

    @rule(number=ANYONE)
    def time_out_a_call(self, number):
        pick(self.ranks, number).time_out()

    @rule(number=ANYONE, listen=st.booleans())
    def one_trainer_rank_publishes(self, number, listen):
        rank = pick(self.trainer, number)
        rank.publish()
        rank.tell(self.server)
        if listen:
            rank.listen()

    @rule(train=st.booleans())
    def all_speak(self, train):
        """One round in which nothing is late."""
        for rank in self.trainer if train else ():
            rank.publish()
        for agent in self.readers:
            agent.work()
        for rank in self.ranks:
            rank.work()
            while rank.outbox:
                rank.be_heard()
        for agent in self.agents:
            agent.tell(self.server)
        for agent in self.agents:
            agent.listen()
        for rank in self.ranks:
            for _ in range(len(rank.inbox)):
                rank.receive()

    @rule(seconds=st.sampled_from([0.1, SETTLE_SECONDS, LEASE_SECONDS]))
    def time_passes(self, seconds):
        self.now += seconds
        self.server.tick()
        assert all(self.now - s.heard < LEASE_SECONDS for s in self.directory.sessions.values())

    @rule(seed=st.integers(0, 1 << 30), naming=st.sampled_from([0, 0.2, 1]))
    def all_run_at_their_own_pace(self, seed, naming):
        """An install takes dozens of steps, which rules of one step each would seldom complete.

        `naming` is the share of calls that name a version.
        """
        chance = random.Random(seed)

        def call(rank):
            newest = min(each.next for each in self.trainer) - 1
            version = max(newest - chance.choice([0, 0, 1]), 0)
            rank.work(version if chance.random() < naming else None)

        def train():
            for rank in self.trainer:
                rank.publish()
                rank.tell(self.server)
                rank.listen()

        steps = [lambda: self.time_passes(0.01), self.trainer[0].receive]
        steps.append(lambda: self.trainer[0].tell(self.server))
        for agent in self.readers:
            steps += [agent.work, agent.receive]
            steps += [lambda a=agent: a.send(self.server), lambda a=agent: a.be_heard(self.server)]
        for rank in self.ranks:
            steps += [partial(call, rank), rank.receive, rank.be_heard]
        paces = [chance.choice([1, 5, 5, 5]) for _ in steps]
        rare = {train: 1, self.restart_rendezvous: 0.2}
        count = chance.randrange(40 * len(steps))
        for step in chance.choices([*steps, *rare], [*paces, *rare.values()], k=count):
            step()

    # A rule of its own, or else the many faults would crowd out plain progress.
    @rule(seed=st.integers(0, 1 << 30))
    def all_poll_at_their_own_pace(self, seed):
        self.all_run_at_their_own_pace(seed, naming=0)

    @invariant()
    def a_commit_is_one_version_of_one_life_from_all_its_ranks(self):
        for entry in self.server.weights.ledger.entries.values():
            if entry.manifest:
                layouts = [map(int, name.split()) for name in entry.manifest.body.manifest.layouts]
                lives, cuts, ranks = zip(*layouts, strict=True)
                assert set(cuts) == {entry.commit.version // RECUT_VERSIONS}
                assert len(set(lives)) == 1 and ranks == tuple(range(self.sizes[lives[0]]))
        assert not self.server.weights.ledger.refusals

    @invariant()
    def revisions_grow_and_never_fall_below_what_an_agent_was_told(self):
        ledger = self.server.weights.ledger
        revisions = [entry.commit.revision for entry in ledger.entries.values()]
        assert revisions == sorted(set(revisions))
        for agent in self.agents:
            for commit in agent.view.commits if agent.connected else ():
                assert ledger.find(commit).commit.revision >= commit.revision

    @invariant()
    def exactly_the_versions_that_live_readers_still_pull_are_leased(self):
        pulling, failed = set(), set()
        for session in self.directory.sessions.values():
            replicas = [local for part in session.parts.values() for local in part.replicas]
            for replica, view in zip(replicas, self.directory.view(session).replicas, strict=True):
                begun = key(replica.commit) == key(view.target)
                if begun and replica.failure.reason:
                    failed.add(replica.group)
                if key(view.target) and not (begun and replica.complete):
                    pulling.add((replica.group, *key(view.target)))
        for rank in self.trainer:
            if rank.connected:
                (view,) = self.directory.view(rank.stream.session).publishers.values()
                own = {v for group, run, v in pulling if run == view.run_id and group not in failed}
                proving = self.server.weights.committer.unproved.values()
                own |= {each.key[1] for each in proving if each.key[0] == view.run_id}
                assert set(view.leased) == own

    def teardown(self):
        """Whatever has happened, every rank that polls reaches the trainer's next version."""
        if not self.trainer or sys.exc_info()[0]:
            return
        version = max(rank.next for rank in self.trainer)
        for rank in self.trainer:
            rank.next = version
            rank.publish()
        # A slow rank has to make all the calls that the fast ones have made.
        behind = max(rank.state.next_call + rank.state.taken.call for rank in self.ranks)
        for number in range(1, 400 + 4 * behind):
            self.all_speak(train=False)
            self.time_passes(LEASE_SECONDS / 2)
            newest = self.trainer[0].run_id, version
            if all(rank.holds == newest for rank in self.ranks):
                return
            # A call may have named a version that will never come.
            for rank in self.ranks if number % 10 == 0 else ():
                if rank.state.ask.HasField("version"):
                    rank.time_out()
        raise AssertionError(f"The ranks hold {[rank.holds for rank in self.ranks]}, not {newest}.")


TestJob = Job.TestCase
# Shrinking takes minutes, since every step that it removes changes the interleaving after it.
TestJob.settings = settings(max_examples=100, stateful_step_count=30, phases=[Phase.generate])


def serving_job(direct=False):
    job = Job()
    job.begin([(1,), (1,)], max_unavailable=None, warm=0)
    job.engines = [Engine(job, (1,), direct)]
    for train in [True] * 2 + [False] * 30:
        job.all_speak(train)
    return job, job.readers[0], job.ranks[0]


def test_a_withdrawn_snapshot_is_no_news_to_a_replica_that_has_moved_on():
    job, agent, _ = serving_job()
    assert len(agent.view.commits) == 2
    job.trainer[0].withdraw_oldest()
    job.trainer[0].tell(job.server)
    assert not agent.stream.down


def test_a_replica_that_cannot_install_its_version_moves_on_under_a_new_rendezvous():
    job, agent, rank = serving_job()
    _, version = rank.holds
    rank.agreement.lose_weights()
    rank.work()
    job.restart_rendezvous()
    for _ in range(3):
        for each in job.trainer:
            each.publish()
        for _ in range(3):
            for each in job.agents:
                each.tell(job.server)
                each.listen()
        job.time_passes(SETTLE_SECONDS)
    assert job.directory.view(agent.stream.session).replicas[0].target.version > version


def test_a_direct_replica_does_not_begin_a_version_that_nobody_holds():
    job, _, rank = serving_job(direct=True)
    held = rank.holds
    job.all_speak(train=True)
    while not rank.agreement.report().HasField("ready"):
        job.all_speak(train=False)
    assert rank.agreement.handed.version == held[1] + 1
    job.trainer.pop().disconnect(job.server, hang_up=True)
    job.all_speak(train=False)
    assert not rank.state.ask.serial, "it has had no answer"
    assert not rank.state.installing


def test_a_replica_that_rejoins_during_an_install_outlives_that_installs_timeout():
    job = Job()
    job.begin([(1, 1), (1,)], max_unavailable=None, warm=1)
    engine = job.engines[0]
    for _ in range(40):
        if not engine.agents[0].replica_view.pending:
            job.all_speak(train=False)
    assert engine.agents[0].replica_view.pending
    for agent in engine.agents:
        agent.disconnect(job.server, hang_up=True)
    for _ in range(100):
        job.all_speak(train=False)
        job.time_passes(LEASE_SECONDS / 2)
    assert job.server.weights.replicas[engine.group].ready


def test_a_rank_is_not_given_its_decision_again_while_another_ranks_agent_is_away():
    job = Job()
    job.begin([(1, 1), (1,)], max_unavailable=None, warm=1)
    engine = job.engines[0]
    for _ in range(40):
        if not engine.agents[0].replica_view.pending:
            job.all_speak(train=False)
    replica = job.server.weights.replicas[engine.group]
    assert len(replica.owed) == 2
    engine.agents[1].disconnect(job.server, hang_up=True)
    engine.agents[0].tell(job.server)
    assert replica.owed == {engine.ranks[1].state.instance}

"""The real directory on a virtual clock, and agents whose every word the test chooses."""

import itertools

from kuberefit.net.credentials import Access
from kuberefit.net.protocol import HEARTBEAT_SECONDS
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.feed import ViewFeed
from kuberefit.rendezvous.parts import StateOutbox, ViewInbox
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit

NUMBERS = itertools.count(1)


class Job:
    def __init__(self):
        self.now, self.agents, self._woken = 1000.0, [], {}
        self.restart()

    def restart(self):
        """No agent rejoins by itself, so the test chooses their order."""
        life = next(NUMBERS)
        self.directory = Directory(lambda: self.now, lambda: life)
        self._woken.clear()
        for agent in self.agents:
            agent.session = None

    def wake(self, agent):
        self._woken[agent] = None

    def deliver(self):
        self.directory.tick()
        while self._woken:
            agent, _ = self._woken.popitem()
            agent.listen()

    def pass_time(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.now + HEARTBEAT_SECONDS / 3, end)
            for agent in self.agents:
                if agent.session and not agent.silent:
                    self.directory.hear(agent.session, pb.JoinRequest())
            self.deliver()

    def fleet(self, name=""):
        whole = observe.fleet(self.directory)
        return whole.weight_sets[name] if name else whole

    def wait(self, version, state="serving", **fields):
        request = pb.WaitRequest(version=version, state=state, **fields)
        weights = self.directory.look_up(request.weight_set)
        return observe.progress(weights, request, observe.run_meant(weights, request))

    @property
    def order(self):
        """The default set's commits, as their runs' names, versions and revisions."""
        entries = self.directory.sets[""].ledger.entries.values()
        return [(e.commit.run, e.commit.version, e.revision) for e in entries]


class Agent:
    def __init__(self, job, access=Access.PUBLISH):
        self.job, self.id, self._access = job, f"agent-{next(NUMBERS)}", access
        self._outbox, self._inbox = StateOutbox(), ViewInbox()
        self.session, self.silent, self.bytes_heard = None, False, 0
        self.trainers = []
        job.agents.append(self)
        self.join()

    @property
    def view(self):
        return self._inbox.whole()

    def join(self):
        job, hello = self.job, self._inbox.hello(pb.Hello(agent=self.id))
        self.session = job.directory.join(hello, lambda: job.wake(self), self._access, signed=True)
        self._feed = ViewFeed(job.directory, self.session)
        job.directory.hear(self.session, self._outbox.take(whole=True))
        job.deliver()

    def say(self, **change):
        self._outbox.update(pb.AgentState(**change), {})
        if self.session and (request := self._outbox.take(whole=False)):
            self.job.directory.hear(self.session, request)
            self.job.deliver()

    def listen(self):
        if self.session and not (self.silent or self.session.ended) and (view := self._feed.take()):
            self.bytes_heard += view.ByteSize()
            self._inbox.add(view)
            for trainer in (
                each for each in self.trainers if each.state.instance in view.publishers
            ):
                trainer.look()

    def forget(self):
        """Its next hello brings nothing back, like that of a new process."""
        self._inbox = ViewInbox()

    def lose_stream(self):
        self.job.directory.leave(self.session)
        self.session = None
        self.job.deliver()


class Trainer:
    """One rank. Unless it is told otherwise, its agent finds no gap and no copies."""

    def __init__(self, job, agent=None, proves=True, **fields):
        self.agent, self._proves = agent or Agent(job), proves
        fields = {"instance": f"t{next(NUMBERS)}", "world_size": 1} | fields
        self.state = pb.PublisherState(**fields)
        self.say()
        self.agent.trainers.append(self)

    @property
    def view(self):
        return self.agent.view.publishers[self.state.instance]

    def say(self, **fields):
        self.state.MergeFrom(pb.PublisherState(**fields))
        self.agent.say(publishers=[self.state])

    def publish(self, version):
        self.state.run_id = self.view.run_id
        self.state.ClearField("refusal")
        del self.state.snapshots[:-1]
        self.say(snapshots=[{"version": version, "layout": "l", "digests": b"%16d" % version}])

    def look(self):
        if self._proves and self.view.unproved.manifest not in ("", self.state.proof.manifest):
            self.prove()

    def prove(self, **fields):
        self.state.proof.CopyFrom(pb.Proof(manifest=self.view.unproved.manifest, **fields))
        self.say()

    def exit(self):
        """Its sidecar stays, with its snapshots."""
        self.say(detached=True)


class Engine:
    """One agent's share of a replica, with one rank."""

    def __init__(self, job, group="engine", agent=None, name="", **rank):
        self.agent = agent or Agent(job, Access.READ)
        rank = {"instance": f"e{next(NUMBERS)}", "world_size": 1} | rank
        self.state = pb.LocalReplicaState(group=group, weight_set=name, ranks=[rank])
        self.rank = self.state.ranks[0]
        self.say()

    @property
    def view(self):
        names = self.state.weight_set, self.state.group
        return next(v for v in self.agent.view.replicas if (v.weight_set, v.group) == names)

    def say(self):
        self.state = pb.LocalReplicaState.FromString(self.state.SerializeToString())
        self.rank = self.state.ranks[0]
        self.agent.say(replicas=[self.state])

    def stage(self):
        view = self.view
        self.state.commit.CopyFrom(view.target)
        self.rank.ready.CopyFrom(view.target)
        self.state.complete, self.state.aim = True, view.aim
        self.say()

    def ask(self, version=None):
        """Calls update(), and returns the answer, or None while the call waits."""
        self.rank.ask.CopyFrom(pb.Ask(serial=next(NUMBERS), version=version))
        self.say()
        return self.answer

    @property
    def answer(self):
        answer = self.view.answers.get(self.rank.instance)
        return answer if answer and answer.serial == self.rank.ask.serial else None

    def install(self):
        self.stage()
        self.finish(self.ask().decision)

    def finish(self, decision):
        assert decision.turn, "it was not told to install"
        self.rank.taken.CopyFrom(decision)
        self.rank.holds.CopyFrom(decision.commit)
        self.rank.ClearField("ready")
        self.rank.ClearField("ask")
        self.say()

    def judge(self, unplaced=(), **failure):
        verdict = pb.Verdict(commit=self.view.trial, failure=failure or None, unplaced=unplaced)
        self.state.verdict.CopyFrom(verdict)
        self.say()


class Store(Agent):
    def __init__(self, job):
        super().__init__(job)
        self.say(store={})

    def list(self, *commits, name=""):
        self.say(store={"stored": commits}, stored_sets=[name])


def stored(run_id, *numbers):
    """Commits of a run that is named "stored", whose versions are their revisions."""
    return [Commit(run_id=run_id, run="stored", version=n, revision=n) for n in numbers]

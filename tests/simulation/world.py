"""A job with two weight sets, and storms of overlapping faults, each followed by a calm."""

import itertools
import random
from collections import Counter
from functools import partial

from kuberefit.agent.machines.readiness import why_not_ready
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import Policy
from tests.simulation.clock import Clock
from tests.simulation.data import DataEngineRank, DataPod, DataTrainerRank
from tests.simulation.engines import TIMEOUT_SECONDS, Driven, Place, Polling, Violation
from tests.simulation.rendezvous import Server, Session

# The least and the most that each thing takes.
SECONDS = {
    "pipe": (0, 0.01),
    "network": (0.001, 0.05),
    "slow": (0, 1.5),
    "job": (0, 0.02),
    "pull": (0.01, 0.4),
    "pause": (0, 0.6),
    "install": (0.01, 0.2),
}
VERSION_SECONDS = 2.0
STORM_SECONDS = 4.0
RECOVERY_SECONDS = 90.0


class Trainer:
    def __init__(self, world, weight_set, places):
        self._world, self.weight_set, self._places = world, weight_set, places
        # By run and version: those that engines refuse, and those whose copies differ.
        self.ranks, self.version, self.bad, self.split = [], 0, set(), set()
        self.start()

    def start(self):
        draw, self.run = self._world.random, f"run-{next(self._world.numbers)}"
        size, self.version = draw.choice([1, 2, 2]), max(self.version - draw.randrange(4), 0)
        shared = {"world_size": size, "run": self.run, "weight_set": self.weight_set}
        self.ranks = [
            DataTrainerRank(self._world, self._places[n], rank=n, **shared) for n in range(size)
        ]
        self.cut_anew()

    def cut_anew(self):
        seed = self._world.random.random()
        for rank in self.ranks:
            rank.cut_anew(seed)

    def kill(self):
        for rank in self.ranks:
            rank.exit()
        self.ranks = []

    def publish(self, bad=False, split=False):
        self.version += 1
        if bad:
            self.bad.add((self.run, self.version))
        if split:
            self.split.add((self.run, self.version))
        for rank in self.ranks:
            rank.publish(self.version, astray=split and rank.identity.rank == 1)


class World:
    Pod, EngineRank = DataPod, DataEngineRank

    def __init__(self, seed):
        self.random, self.clock, self.numbers = random.Random(seed), Clock(), itertools.count()
        self.edges, self.faults, self.history = documents_pb2.Document(), Counter(), []
        # By pod, how many faults of the kind last.
        self.cut, self.slow, self.starved = Counter(), Counter(), Counter()
        self.mislabelling = Counter()
        # The bytes that were pulled, by the kind of holder, and the tiles that failed their check.
        self.pulls = Counter()
        # The pods that this storm has given a good reason to leave service, or to install again.
        self._excused, self._doubted, self._calm = set(), set(), False
        # The replicas in whose pods something has failed, other than the network.
        self._broken = set()
        # A push of this storm may find no replica to try it on, and so replace a trainer.
        self._may_displace = False
        self._policy = Policy(engine="vllm", timeout_seconds=TIMEOUT_SECONDS)
        self._policy.max_unavailable = self.random.choice(["", "1"])
        self.server = Server(self.clock, self._policy)
        self._populate()

    def _populate(self):
        homes = [Place(self, f"trainer-{n}") for n in range(2)]
        self.trainers = {name: Trainer(self, name, homes) for name in ("", "draft")}
        self.replicas = [Driven(self, "driven"), Polling(self, "polling")]
        self.replicas.append(Polling(self, "draft", "draft"))
        driven, polling, draft = self.replicas
        first, shared = Place(self, "driven-0", driven), Place(self, "polling-0")
        driven.start([first, *self.random.choice([[], [first], [Place(self, "driven-1")]])])
        polling.start([shared, self.random.choice([shared, Place(self, "polling-1")])])
        draft.start([shared] * self.random.choice([1, 2]))
        places = (place for replica in self.replicas for place in replica.places)
        self.places = [*homes, *dict.fromkeys(places)]
        self._settle(publish=True)

    # What pods and engines ask

    def connect(self, pod):
        return Session(pod)

    def seconds(self, what):
        return self.random.uniform(*SECONDS[what])

    def pull(self, pod, landed):
        self.clock.after(self.seconds("pull"), landed)

    def is_bad(self, commit):
        return (commit.run, commit.version) in self.trainers[commit.weight_set].bad

    def living(self, agent):
        pods = (place.pod for place in self.places)
        return next((pod for pod in pods if pod.alive and pod.id == agent), None)

    def count_pull(self, stats):
        self.pulls.update({kind: n for (kind, _), n in stats.pulled.items()}, wrong=stats.corrupt)

    def broke(self, replica):
        return not self._calm or replica.name in self._broken

    def in_doubt(self, replica):
        return not self._calm or replica.name in self._doubted

    def note_pull(self, pod, job):
        if not job.route.plan and not pod.machine.inputs.offline:
            raise Violation(f"copies: {pod.name} reads from the trainers with no place in the tree")

    def inspect(self, pod):
        watched = self._calm and pod.name not in self._excused and pod.machine.replicas
        if watched and (reason := why_not_ready(pod.machine, "inference")):
            raise Violation(f"outage of {pod.name}: {reason}")

    # Storms

    def storm(self):
        """Each has only some kinds of fault, or the harshest would hide what the others do."""
        draw = self.random
        kinds = draw.sample(FAULTS, min(draw.choice([1, 2, 3, len(FAULTS)]), len(FAULTS)))
        self._may_displace = World.push_a_bad_version in kinds and bool(HIDING & set(kinds))
        longest = draw.choice([1, 3, 12, 30])
        self.history, self._training = [], draw.random() < 0.75
        for _ in range(draw.randint(1, 60)):
            strike = partial(self._strike, draw.choice(kinds), draw.uniform(0, longest))
            self.clock.after(draw.uniform(0, STORM_SECONDS), strike)
        for moment in range(int(STORM_SECONDS / VERSION_SECONDS) + 1) if self._training else ():
            for trainer in self.trainers.values():
                self.clock.after(moment * VERSION_SECONDS + draw.random(), trainer.publish)
        self._lasting = 0
        self.clock.run(STORM_SECONDS + 1)
        while self._lasting:
            self.clock.run(1)
        self._settle()

    def _strike(self, kind, seconds):
        def end():
            self._lasting -= 1
            self.history.append(f"{self.clock.now % 1000:.2f} end of {about}")
            remedy()

        if outcome := kind(self):
            target, remedy = outcome
            about = f"{kind.__name__} {target}"
            self.history.append(f"{self.clock.now % 1000:.2f} {about}")
            self.faults[kind.__name__] += 1
            self._lasting += 1
            if kind in (World.cut_off, World.kill_rendezvous) and seconds > 0.6 * TIMEOUT_SECONDS:
                # A group's poll that times out cannot know what its other ranks have installed.
                self.excuse(self.replicas[1].places)
            self.clock.after(seconds, end)

    def _settle(self, publish=False):
        """Every replica must reach the newest version, and be Ready."""
        for trainer in self.trainers.values():
            lost = not all(trainer.version in rank.slots.values() for rank in trainer.ranks)
            if publish or lost or (trainer.run, trainer.version) in trainer.bad | trainer.split:
                trainer.publish()
        for _ in range(int(RECOVERY_SECONDS)):
            self.clock.run(1)
            for trainer in self.trainers.values():
                self._restart_if_dismissed(trainer)
            if not (behind := [r.name for r in self.replicas if not self._up_to_date(r)]):
                break
        else:
            raise Violation(f"stuck: {behind}")
        # What is still on its way may yet do harm.
        self.clock.run(2 * SECONDS["slow"][1])
        for replica in self.replicas:
            for rank in replica.ranks:
                rank.fails = None
        self._excused, self._doubted, self._broken, self._calm = set(), set(), set(), True

    def _restart_if_dismissed(self, trainer):
        if why := max(rank.view.dismissal.message for rank in trainer.ranks):
            if not self._may_displace:
                raise Violation(f"displaced: {trainer.run}. {why}")
            trainer.kill()
            trainer.start()
            trainer.publish()

    def _up_to_date(self, replica):
        trainer = self.trainers[replica.weight_set]
        newest = trainer.ranks[0].identity.run_id, trainer.version
        machines = [place.pod.machine for place in replica.places]
        ready = not any(m.inputs.offline or why_not_ready(m, "inference") for m in machines)
        return ready and replica.serves == newest

    def excuse(self, places):
        """With the other pods of every replica that has a rank in one of them."""
        for replica in self.replicas:
            if set(places) & set(replica.places):
                self._excused.update(place.name for place in replica.places)

    def _lasting_state(self, counts, place):
        counts[place.name] += 1
        return place.name, partial(counts.subtract, [place.name])

    def _excuse_if_spread(self, places):
        """The rendezvous cannot tell a pod that it does not hear from one that has died."""
        for replica in self.replicas:
            if len(set(replica.places)) > 1 and set(places) & set(replica.places):
                self.excuse(replica.places)

    # Each fault returns what it has struck and what ends it, or None if that is down already.

    def cut_off(self):
        self._excuse_if_spread([place := self.random.choice(self.places)])
        return self._lasting_state(self.cut, place)

    def delay_messages(self):
        return self._lasting_state(self.slow, self.random.choice(self.places))

    def lose_messages(self):
        self._excuse_if_spread([place := self.random.choice(self.places)])
        session = place.pod.session
        return session.stream and (session.lose(session.stream) or (place.name, lambda: None))

    def cut_data_link(self):
        return self._lasting_state(self.starved, self.random.choice(self.places))

    def kill_rendezvous(self):
        def start():
            self.server = Server(self.clock, self._policy)

        return self.server.alive and (self.server.kill() or ("", start))

    def kill_sidecar(self):
        place = self.random.choice(self.places)
        if place.pod.alive:
            self.excuse([place])
            for replica in self.replicas:
                if place in replica.places:
                    self._broken.add(replica.name)
                states = [rank.state for rank in replica.ranks[:1] if rank.place is place]
                if any(s.finished_turn < s.taken.turn or s.ask.serial for s in states):
                    self._doubted.add(replica.name)
            place.kill_sidecar()
            return place.name, place.start_sidecar
        return None

    def kill_trainer(self):
        trainer = self.random.choice(list(self.trainers.values()))
        return trainer.ranks and (trainer.kill() or (trainer.weight_set, trainer.start))

    def kill_engine(self):
        replica = self.random.choice(self.replicas)
        self.excuse(replica.places)
        return replica.ranks and (replica.kill() or (replica.name, replica.restart))

    def publish_bad_version(self):
        trainer = self.random.choice(list(self.trainers.values()))
        trainer.publish(bad=True)
        return trainer.weight_set, lambda: None

    def publish_copies_that_differ(self):
        trainer = self.random.choice(list(self.trainers.values()))
        if not (trainer.ranks and trainer.ranks[0].has_copies):
            return None
        trainer.publish(split=True)
        return trainer.weight_set, lambda: None

    def push_a_bad_version(self):
        """It asks to replace the trainer, but fails its trial on any replica that is there."""
        trainer, run = (
            self.random.choice(list(self.trainers.values())),
            f"push-{next(self.numbers)}",
        )
        asks = {"run": run, "weight_set": trainer.weight_set, "trial": True, "replace": True}
        push = DataTrainerRank(self, self.places[0], world_size=1, **asks)
        push.cut_anew(self.random.random())
        trainer.bad.add((run, 1))
        push.publish(1)
        return trainer.weight_set, push.exit

    def cut_tiles_anew(self):
        trainer = self.random.choice(list(self.trainers.values()))
        trainer.cut_anew()
        trainer.publish()
        return trainer.weight_set, lambda: None

    def move_needs(self):
        replica, count = self.random.choice(self.replicas), self.random.choice([1, 2, 3])
        if not replica.ranks or any(rank.agreement.in_call for rank in replica.ranks):
            return None
        self.excuse(replica.places)
        self._broken.add(replica.name)
        self._doubted.add(replica.name)
        for rank in replica.ranks:
            rank.move_needs((self.random.randrange(count), count))
        return replica.name, lambda: None

    def mislabel_tiles(self):
        return self._lasting_state(self.mislabelling, self.random.choice(self.places))

    def fail_a_step(self):
        replica, step = self.random.choice(self.replicas), self.random.choice(STEPS)
        if not replica.ranks:
            return None
        self.random.choice(replica.ranks).fails = step
        if step == "write" or (step == "check" and len(replica.ranks) > 1):
            self.excuse(replica.places)
        return f"{replica.name} {step}", lambda: None


STEPS = ["prepare", "check", "write"]
FAULTS = [
    World.cut_off,
    World.delay_messages,
    World.lose_messages,
    World.cut_data_link,
    World.kill_rendezvous,
    World.kill_sidecar,
    World.kill_trainer,
    World.kill_engine,
    World.publish_bad_version,
    World.publish_copies_that_differ,
    World.push_a_bad_version,
    World.fail_a_step,
    World.cut_tiles_anew,
    World.move_needs,
    World.mislabel_tiles,
]
# Those that can hide a replica from the rendezvous.
HIDING = {
    World.cut_off,
    World.lose_messages,
    World.kill_rendezvous,
    World.kill_sidecar,
    World.kill_engine,
}


def run(seed, storms):
    """Returns the faults of each kind that it has come through."""
    world = World(seed)
    for number in range(storms):
        try:
            world.storm()
        except Violation as violation:
            violation.add_note(f"Seed {seed}, storm {number}, at {world.clock.now % 1000:.2f}:")
            violation.add_note("\n".join(world.history))
            raise
    return world.faults

"""Stand-ins for the threads of a rank. An engine rank's decisions are the real `Agreement`'s."""

from functools import partial

from kuberefit.inference.agreement import Agreement
from kuberefit.net.protocol import PROTOCOL, copy, key
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Failure, Refit
from kuberefit.v1.rendezvous_pb2 import PublisherState, PublisherView, RankState, Snapshot, Verdict
from tests.simulation.clock import Wire

# The trainers' tiles are cut anew after this many versions.
RECUT_VERSIONS = 50


class Rank:
    """`place` has the pod's sidecar, which may be replaced."""

    def __init__(self, world, place):
        self.world, self.place, self.instance = world, place, f"{next(world.numbers):016x}"
        self._up = None
        place.ranks.append(self)

    def dial(self):
        pod, latency = self.place.pod, partial(self.world.seconds, "pipe")
        self._up, self._down = (Wire(self.world.clock, latency) for _ in range(2))
        self._pod, self._connection = pod, pod.attend(self._down, self.hear)
        self.greet(pb.Attach(protocol=PROTOCOL, transport="auto"))

    def hang_up(self):
        if self._up:
            self._up.close(), self._down.close()
        self._up = None

    def exit(self):
        self.place.ranks.remove(self)
        if self._up:
            self._pod.leave(self._connection)
        self.hang_up()

    def send(self, arenas=(), **body):
        if self._up:
            self._up.send(
                partial(
                    self._pod.hear,
                    self._connection,
                    pb.ToAgent(**body),
                    {each.id: each for each in arenas},
                )
            )


class TrainerRank(Rank):
    def __init__(self, world, place, **identity):
        super().__init__(world, place)
        self.identity = PublisherState(instance=self.instance, **identity)
        self.view, self.slots = PublisherView(), {}
        if place.pod.alive:
            self.dial()

    def publish(self, version):
        free = [slot for slot in (0, 1) if self.slots.get(slot) not in self.view.leased]
        slot = (min if free else max)(free or (0, 1), key=lambda slot: self.slots.get(slot, -1))
        self.slots[slot] = version
        self.send(withdraw=slot)
        self.offer(slot)

    def greet(self, attach):
        attach.publisher.CopyFrom(self.identity)
        self.send(attach=attach)
        for slot in sorted(self.slots, key=self.slots.get):
            self.offer(slot)

    def hear(self, message, _):
        if message.HasField("trainer"):
            self.view = message.trainer.publisher
            if self.view.run_id and not self.identity.run_id:
                self.identity.run_id = self.view.run_id

    def offer(self, slot):
        version = self.slots[slot]
        layout = f"{self.identity.rank:016x}{version // RECUT_VERSIONS:016x}"
        snapshot = Snapshot(version=version, layout=layout, digests=version.to_bytes(16))
        self.send(offer=pb.SnapshotOffer(slot=slot, snapshot=snapshot))


class EngineRank(Rank):
    def __init__(self, world, place, rank, size, **attach):
        super().__init__(world, place)
        identity = RankState(instance=self.instance, rank=rank, world_size=size)
        self.agreement, self._attach = Agreement(identity), attach
        # The truth: the version that is in its parameters, or None for anything else.
        self.weights, self.writes = None, 0
        # The step at which it fails next: "prepare", "check" or "write".
        self.fails = None
        self._needs, self._staging, self._returned, self._held_back = pb.Needs(), None, None, []
        if place.pod.alive:
            self.dial()

    @property
    def state(self):
        return self.agreement.state

    @property
    def claims(self):
        return key(self.state.holds)

    def update(self, version, timeout, returned):
        """`returned` is told whether the call raised."""
        if not self.agreement.begin_call(version):
            returned(False)
            return
        self._returned, serial = returned, self.agreement.serial
        self.world.clock.after(timeout, partial(self._time_out, serial))
        self._report()

    def greet(self, attach):
        self._reported = self.agreement.report()
        attach.receiver.CopyFrom(pb.ReceiverAttach(state=self._reported, **self._attach))
        self.send(attach=attach)
        self.send(needs=self._needs)

    def hear(self, message, arenas):
        if self._held_back or (self.state.installing and not message.HasField("engine")):
            self._held_back.append((message, arenas))  # The install has the model's lock.
            return
        if message.HasField("capture"):
            self.agreement.handed = Commit()
            self._send_needs(catalog=message.capture.key, boxes=self.boxes())
        elif message.HasField("trial"):
            commit = message.trial.commit
            failure = Failure(reason="RefitError") if self.world.is_bad(commit) else None
            self.send(verdict=Verdict(commit=commit, failure=failure))
        elif message.HasField("handover"):
            self._prepare(message.handover, *arenas)
        elif message.HasField("engine"):
            self.agreement.see(message.engine)
            if (answer := self.agreement.answer) is not None:
                self._take(answer)
        self._report()

    def boxes(self):
        """Those that its loader reads."""

    def receive(self, handover, arenas):
        """It has been handed a version."""

    def write(self):
        self.weights = self._staging.holds

    def _prepare(self, handover, staging, *arenas):
        self.agreement.handed, commit = Commit(), handover.commit
        if self.world.is_bad(commit) or self._fails_at("prepare"):
            transient = not self.world.is_bad(commit)
            failure = Failure(
                reason="RefitError", message="It cannot be taken.", transient=transient
            )
            self._send_needs(catalog=self._needs.catalog, commit=commit, failure=failure)
        elif handover.serial == self._needs.serial:
            self.agreement.handed, self._staging = commit, staging
            self.receive(handover, arenas)

    def _take(self, answer):
        decided = answer.HasField("decision")
        installs = decided and self.agreement.take(answer.decision)
        self.agreement.end_ask()
        if not installs:
            self._return(raised=decided or answer.HasField("failure"))
        elif self._fails_at("check") or self._was_overtaken():
            self._report()
            self.agreement.failed(Failure(reason="InstallFailed"), began_to_write=False)
            self._return(raised=True)
        else:
            self.weights, self.writes = None, self.writes + 1
            self.world.clock.after(self.world.seconds("install"), self._finish)

    def _was_overtaken(self):
        """By a sidecar that died before it could say so. A real rank sees that in the stamp.

        A living one must never let it come to that, so there the weights go wrong.
        """
        pod = self.place.pod
        orphaned = not (pod.alive and self._staging in pod.stagings.values())
        return orphaned and not self.is_staged()

    def is_staged(self):
        return self._staging.holds == key(self.agreement.handed)

    def _finish(self):
        if failed := self._fails_at("write"):
            self.agreement.failed(Failure(reason="InstallFailed"), began_to_write=True)
        else:
            self.write()
            stages = dict.fromkeys(("capture", "plan", "pull", "install"), 0.1)
            self.agreement.installed(Refit(commit=self.state.taken.commit, stages=stages))
        self._return(raised=failed)
        held_back, self._held_back = self._held_back, []
        for each in held_back:
            self.hear(*each)

    def _time_out(self, serial):
        if self.state.ask.serial == serial:
            self.agreement.give_up()
            self._return(raised=True)

    def _fails_at(self, step):
        if fails := self.fails == step:
            self.fails = None
        return fails

    def _return(self, raised):
        self.agreement.compact()
        self._report()
        self._returned(raised)

    def _send_needs(self, **fields):
        self._needs = pb.Needs(serial=self._needs.serial + 1, **fields)
        self.send(needs=copy(self._needs))

    def _report(self):
        if self._up and (report := self.agreement.report()) != self._reported:
            self._reported = report
            self.send(rank=report)

"""The real directory, with stand-ins for gRPC and for an agent's session."""

from functools import partial

from kuberefit.errors import Unreachable
from kuberefit.net.credentials import Access
from kuberefit.net.protocol import LEASE_SECONDS, to_failure
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.directory.feed import ViewFeed
from kuberefit.rendezvous.parts import StateOutbox, ViewInbox
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.transport_pb2 import Contact
from tests.simulation.clock import Wire

RETRY_SECONDS = 0.5
AWAY = to_failure(Unreachable("The rendezvous is away."))


class Server:
    """One life of the rendezvous. Like the real one, it sends views to the sessions that woke."""

    def __init__(self, clock, policy):
        self._clock, self.alive, self.streams = clock, True, []
        self.directory = Directory(lambda: clock.now, calendar=lambda: clock.now)
        self.directory.set_policy(policy)
        self._tick()

    def kill(self):
        self.alive = False
        for stream in self.streams:
            stream.reset()

    def _tick(self):
        if self.alive:
            self.streams = [stream for stream in self.streams if stream.heartbeat()]
            self.directory.tick()
            self._clock.after(0.5, self._tick)


class Stream:
    """One call of Join. Each end finds out for itself that it is over."""

    def __init__(self, session, server):
        self._agent, self._server, self._clock = session, server, session.world.clock
        self.up, self._down = (Wire(self._clock, session.latency, session.whole) for _ in range(2))
        self._session, self._feed, self._woken, self.abandoned = None, None, False, False
        server.streams.append(self)

    def hear(self, request):
        directory = self._server.directory
        if self._session is None:
            self._session = directory.join(request.hello, self._wake, Access.STEER)
            self._feed = ViewFeed(directory, self._session)
            self._wake()
        directory.hear(self._session, request)

    def heartbeat(self):
        """Returns whether the rendezvous still has the stream."""
        if self._session and self._agent.whole() and not self.abandoned:
            self._server.directory.hear(self._session, pb.JoinRequest())
        return not (self._session.ended if self._session else self.abandoned)

    def reset(self):
        self.up.close()
        self._down.send(partial(self._agent.lose, self))

    def hang_up(self):
        self.abandoned = True
        self.up.close(), self._down.close()
        if self._session and self._server.alive and self._agent.whole():
            self._server.directory.leave(self._session)

    def _wake(self):
        if not self._woken:
            self._woken = True
            self._clock.after(0, self._tell)

    def _tell(self):
        self._woken = False
        if self._session.ended:
            self.reset()
        elif self._server.alive and (view := self._feed.take()):
            self._down.send(partial(self._agent.see, view))


class Session:
    """An agent's end, which opens a new stream whenever the last has ended."""

    def __init__(self, pod):
        self._pod, self.world, self.stream = pod, pod.world, None
        self._hello = pb.Hello(agent=pod.id, pod=pod.name, contact=Contact(agent=pod.id))
        self._outbox, self._inbox, self._heard = StateOutbox(), ViewInbox(), 0
        self.world.clock.after(0, self._watch)

    def whole(self):
        return not self.world.cut[self._pod.name]

    def latency(self):
        return self.world.seconds("slow" if self.world.slow[self._pod.name] else "network")

    def update(self, change, documents):
        self._outbox.update(change, documents)
        if self.stream and (request := self._outbox.take(whole=False)):
            self.stream.up.send(partial(self.stream.hear, request))

    def see(self, view):
        self._inbox.add(view)
        self._pod.event(self._pod.machine.see, view)

    def lose(self, stream):
        if stream is self.stream:
            self.end()
            self._pod.event(self._pod.machine.lose_rendezvous, AWAY)

    def end(self):
        if self.stream:
            self.stream.hang_up()
        self.stream = None

    def look_up(self, commit, found):
        self.fetch([commit.manifest], found)

    def fetch(self, names, found):
        server = self.world.server
        documents = filter(None, map(server.directory.cache.get, names))
        answer = [each.sealed for each in documents] if server.alive and self.whole() else AWAY
        self.world.clock.after(2 * self.latency(), partial(found, answer))

    def _watch(self):
        if not self._pod.alive:
            return
        now = self.world.clock.now
        self._heard = now if self.whole() else self._heard
        if self.stream and now - self._heard > LEASE_SECONDS:
            self.lose(self.stream)
        if self.stream is None and self.whole() and self.world.server.alive:
            self.stream, first = Stream(self, self.world.server), self._outbox.take(whole=True)
            first.hello.CopyFrom(self._inbox.hello(self._hello))
            self.stream.up.send(partial(self.stream.hear, first))
        self.world.clock.after(RETRY_SECONDS, self._watch)

"""Every call that a pod or the operator makes of the rendezvous, over real gRPC with TLS."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import grpc

from kuberefit.net import protocol
from kuberefit.net.documents import Document
from kuberefit.rendezvous import client
from kuberefit.rendezvous.parts import StateOutbox
from kuberefit.v1 import rendezvous_pb2 as pb
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.transport_pb2 import Contact
from tests.simulation.pod import Pod

if TYPE_CHECKING:
    from benchmarks.fleet.job import Job


class Channel:
    """One connection. What it receives is added to the job's count."""

    def __init__(self, job: "Job") -> None:
        credentials = grpc.ssl_channel_credentials(job.address.certificate)
        self._job = job
        self._channel = grpc.aio.secure_channel(job.address.target, credentials, client.OPTIONS)
        job.exits.push_async_exit(self._channel)

    def call(self, kind: str, name: str, request: object = None) -> Any:
        def parse(data: bytes) -> object:
            self._job.received[name] += len(data)
            return getattr(pb, f"{name}Response").FromString(data)

        number = protocol.OBSERVER_PROTOCOL if name in client.OBSERVER_CALLS else protocol.PROTOCOL
        token = protocol.bearer(self._job.address.token)
        method = getattr(self._channel, kind)(
            f"/{protocol.SERVICE}/{name}", lambda message: message.SerializeToString(), parse
        )
        metadata = ("authorization", token), ("kuberefit-protocol", str(number))
        return method(request, metadata=metadata, wait_for_ready=True)


class Session:
    """An agent's. It sends every state, where a real one skips those that have been replaced."""

    def __init__(self, job: "Job", pod: Pod) -> None:
        self._job, self._pod, self._channel = job, pod, Channel(job)
        contact = Contact(agent=pod.id, host="10.244.0.1", port=7400, secret=secrets.token_bytes())
        hello = pb.Hello(agent=pod.id, pod=pod.name, contact=contact)
        self._outbox: asyncio.Queue[pb.JoinRequest] = asyncio.Queue()
        self._outbox.put_nowait(pb.JoinRequest(hello=hello, state=pb.AgentState()))
        self._parts = StateOutbox()
        self._trainers_of = ""
        job.start(self._converse())

    def update(self, change: pb.AgentState, documents: dict[str, Document]) -> None:
        self._parts.update(change, documents)
        if request := self._parts.take(whole=False):
            self._outbox.put_nowait(request)

    def look_up(self, commit: Commit, found: Callable[[list[Sealed]], None]) -> None:
        async def ask() -> None:
            manifest = await self._fetch([commit.manifest])
            if self._trainers_of != commit.run_id:
                self._trainers_of, request = commit.run_id, pb.FindHoldersRequest(commit=commit)
                await self._channel.call("unary_unary", "FindHolders", request)
            await self._job.prove()
            found(manifest)

        self._job.start(ask())

    def fetch(self, names: Iterable[str], found: Callable[[list[Sealed]], None]) -> None:
        async def ask() -> None:
            found(await self._fetch(names))

        self._job.start(ask())

    async def _fetch(self, names: Iterable[str]) -> list[Sealed]:
        call = self._channel.call("unary_stream", "Fetch", pb.FetchRequest(ids=names))
        return [response.document async for response in call]

    async def _converse(self) -> None:
        call = self._channel.call("stream_stream", "Join")
        self._job.start(self._send(call))
        async for response in call:
            if response.HasField("view"):
                self._pod.event(self._pod.machine.see, response.view)
        raise RuntimeError(f"The rendezvous has dropped {self._pod.name}.")

    async def _send(self, call: Any) -> None:
        while True:
            try:
                async with asyncio.timeout(protocol.HEARTBEAT_SECONDS):
                    request = await self._outbox.get()
            except TimeoutError:
                request = pb.JoinRequest()
            await call.write(request)

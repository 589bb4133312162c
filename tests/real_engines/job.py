"""All of a job but its engine."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import kuberefit
from kuberefit.agent.drivers import ServerSocket
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Replica
from tests.real_engines.ranks import Ranks

PULLED = "kuberefit_pulled_bytes_total"


def free_port():
    """Below those that the kernel hands out, since a server takes a minute to bind it."""
    while True:
        port = random.randrange(20_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.1)
    return result


class Job:
    """A rendezvous, a trainer of two ranks, and the sidecar of an inference pod."""

    def __init__(self, stack, home=None):
        """With the address of another job as `home`, the trainer belongs to that one."""
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.address = address = stack.enter_context(kuberefit.Rendezvous()).address
        self.connection = stack.enter_context(RendezvousClient(Address.parse(address)))
        self.client = stack.enter_context(kuberefit.Client(address))
        self.trainer = stack.enter_context(
            Ranks(sys.executable, "trainer", 2, self.folder, KUBEREFIT_RENDEZVOUS=home or address)
        )
        self.socket = self.folder / "agent.sock"
        self.sidecar_port = free_port()
        flags = ["--socket", self.socket, "--pod", "engine", "--http-host", "127.0.0.1"]
        sidecar = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "kuberefit",
                "agent",
                *flags,
                f"--http-port={self.sidecar_port}",
            ],
            env=os.environ | {"KUBEREFIT_RENDEZVOUS": address},
        )
        stack.callback(sidecar.wait)
        stack.callback(sidecar.terminate)
        eventually(self.socket.exists)
        self.environment = {"KUBEREFIT_RENDEZVOUS": f"unix://{self.socket}"}
        self.version = 0

    def next_version(self, sparse=False):
        """A new number, and a folder that holds that version as a checkpoint."""
        self.version += 1
        folder = str(self.folder / f"version-{self.version}")
        self.trainer.save(self.version, folder, sparse)
        return self.version, folder

    def publish(self, sparse=False):
        version, folder = self.next_version(sparse)
        self.trainer.publish(version)
        return version, folder

    def adapter_trainer(self):
        folder = tempfile.mkdtemp(dir=self.folder)
        return Ranks(
            sys.executable, "adapter_trainer", 2, folder, KUBEREFIT_RENDEZVOUS=self.address
        )

    def replica(self, name=None):
        fleet = self.connection.fleet()
        return next(iter((fleet.weight_sets[name] if name else fleet).replicas), Replica())

    def driver(self):
        """Calls the pod's one server, as its sidecar does."""
        (path,) = self.folder.glob("engine-*.sock")
        return ServerSocket(str(path))

    def ready(self):
        with closing(HTTPConnection("127.0.0.1", self.sidecar_port, 30)) as sidecar:
            sidecar.request("GET", "/readyz")
            return sidecar.getresponse().status == 200

    def pulled_bytes(self):
        with closing(HTTPConnection("127.0.0.1", self.sidecar_port, 30)) as sidecar:
            sidecar.request("GET", "/metrics")
            lines = sidecar.getresponse().read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(PULLED))

    def wait_until(self, state, version, name="default"):
        self.client.wait(version, 180, state=state, name=name)


@contextmanager
def new_job():
    with ExitStack() as stack:
        yield Job(stack)

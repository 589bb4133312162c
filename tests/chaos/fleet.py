"""A job of real processes, each of which can be killed, stopped or cut off."""

import itertools
import os
import signal
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.v1.fleet_pb2 import Policy
from tests.chaos import driven, members
from tests.chaos.cable import Cable, Valve
from tests.chaos.damage import Mislabelling, Strikes
from tests.refit.rig import eventually
from tests.support.forks import FORKS, preload

# Each replica's mode, and the sidecar of each of its ranks. "" embeds the agent.
REPLICAS = {
    "wide": ("staged", ["sidecar-a", "sidecar-b"]),
    "shared": ("staged", ["sidecar-c", "sidecar-c"]),
    "single": ("staged", ["sidecar-d"]),
    "driven": ("staged", ["sidecar-e", "sidecar-e"]),
    "direct": ("direct", [""]),
}
TRAINER_SIDECARS = ["sidecar-s", "sidecar-t"]
SIDECARS = [*TRAINER_SIDECARS, *(f"sidecar-{letter}" for letter in "abcde")]
AGENTS = [*SIDECARS, "direct", "store"]
STORED_REVISIONS = 3


class Processes(ExitStack):
    """Each has a name, and a log of that name."""

    def __init__(self, logs):
        super().__init__()
        self._logs, self.processes = logs, {}
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.callback(lambda: [self.kill(name) for name in list(self.processes)])

    def signal(self, name, number):
        os.kill(self.processes[name].pid, number)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.join()

    def crashed(self):
        return [name for name, process in self.processes.items() if not process.is_alive()]

    def _fork(self, name, *work):
        arguments = self._logs / f"{name.replace('/', '-')}.log", *self._hooks(name), *work
        self.processes[name] = FORKS.Process(target=members.start, args=arguments, daemon=True)
        self.processes[name].start()

    def _hooks(self, name):
        """The faults that `members.start` builds into that process."""
        return None, None, False


class Fleet(Processes):
    """Processes are named "rendezvous", "store", "sidecar-x", or by unit and rank: "wide/0"."""

    replicas = tuple(REPLICAS)

    def __init__(self, logs, checker, transport, delta, trusting):
        super().__init__(logs)
        self._trusting = trusting
        self._checker, self._transport, self.delta = checker, transport, delta
        self.cables, self._listeners = {}, {}
        self._runs = map(str, itertools.count(1))
        self.run, self.step = "", FORKS.RawValue("q", 0)
        self.bad = FORKS.RawArray("q", [-1, 0])
        # By agent, for all its connections to its peers.
        self.data_links = {name: Valve() for name in AGENTS}
        self.mislabelling = {name: Mislabelling() for name in AGENTS}
        # By engine rank. All but the replica "single" take half of each tensor.
        self.strikes = defaultdict(lambda: Strikes(2), {"single/0": Strikes(1)})
        # For each of the last versions, the number of the cut that the trainer gives it.
        self.cuts = FORKS.RawArray("q", 1024)

    def start_all(self):
        preload("tests.chaos.driven", "torch._dynamo", "kuberefit.receiver")
        self.start("rendezvous")
        eventually((self.folder / "address").exists)
        self.address = Address.parse((self.folder / "address").read_text())
        with RendezvousClient(self.address) as client:
            client.set_policy(Policy(engine="vllm"))  # The agents tell each later rendezvous.
        for name in AGENTS:
            self.cables[name] = Cable(self.address.port, Valve())
            self.callback(self.cables[name].close)
        for name in [*SIDECARS, *REPLICAS, "store"]:
            self.start(name)
        self.start_trainer(2, 1)

    def start(self, unit):
        if unit == "rendezvous":
            flags = "--managed", f"--address-file={self.folder / 'address'}"
            self._fork(unit, members.command, unit, *flags)
        elif unit == "store":
            flags = f"--rendezvous={self._through(unit)}", f"--revisions={STORED_REVISIONS}"
            self._fork(unit, members.command, unit, self.folder / unit, *flags)
        elif unit in SIDECARS:
            flags = f"--rendezvous={self._through(unit)}", f"--socket={self.folder / unit}/s"
            self._fork(unit, members.command, "agent", *flags, f"--pod={unit}", "--replica=fleet")
        else:
            self._start_engine(unit)

    def start_trainer(self, size, version):
        self.run, self.step = next(self._runs), FORKS.RawValue("q", version)
        self.bad[0] = -1
        for rank in range(size):
            options = self._options(TRAINER_SIDECARS[rank % 2]) | {"delta": self.delta}
            arguments = self.step, self.bad, self.cuts, rank, size, self.run, options
            self._fork(f"trainer/{rank}", members.trainer, *arguments)

    def ranks(self, unit):
        return [name for name in self.processes if name.partition("/")[0] == unit]

    def terminate(self, name, seconds):
        """Its exit code after SIGTERM, or None if it has not ended."""
        self.signal(name, signal.SIGTERM)
        self.processes[name].join(seconds)
        return self.processes[name].exitcode

    def _start_engine(self, replica):
        mode, sidecars = REPLICAS[replica]
        if replica in self._listeners:
            self._listeners[replica].join()
        self._checker.serving[replica] = None
        samples, sink = FORKS.Pipe(duplex=False)
        peers = FORKS.Pipe() if len(sidecars) == 2 else [None]
        for rank, (sidecar, peer) in enumerate(zip(sidecars, peers, strict=True)):
            options = self._options(sidecar) | {"mode": mode, "group": replica}
            name, body = f"{replica}/{rank}", (driven if replica == "driven" else members).engine
            self._fork(name, body, sink, peer, rank, len(peers), self.strikes[name], options)
        for end in filter(None, [sink, *peers]):
            end.close()
        self._listeners[replica] = self._checker.follow(replica, samples)

    def _options(self, sidecar):
        where = f"unix://{self.folder / sidecar}/s" if sidecar else self._through("direct")
        return {"rendezvous": where, "transport": self._transport}

    def _through(self, cable):
        return replace(self.address, port=self.cables[cable].port).reveal()

    def _hooks(self, name):
        unit = name.partition("/")[0]
        return self.data_links.get(unit), self.mislabelling.get(unit), self._trusting

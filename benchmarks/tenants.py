"""Whether a job grows as tenants come and go, and how often a step of many adapters pauses it.

The rendezvous, the store and two sidecars are real commands. The trainers and a toy engine, which
has the plugins' own base, driver and socket, share one more process.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import growth
from benchmarks.figures import Figure, Findings
from benchmarks.footprint import NOISE_MIB
from kuberefit.agent.idling import IDLE_SECONDS
from kuberefit.net.protocol import MAX_REMOVALS
from tests.engines.host import Host, Tenant

TENANTS, AT_ONCE, ADAPTERS = 5000, 50, 64
# Until then, the job's and the store's memories of removals fill.
WARM_UP = MAX_REMOVALS + 3 * AT_ONCE


class Service(growth.Job):
    def __init__(self, stack: ExitStack) -> None:
        super().__init__(growth.Size(sets=0), stack)
        engine = f"unix://{self._folder}/engine/agent.sock"
        self.host = stack.enter_context(Host(engine, self._folder))
        self._count = 0

    def arrive(self, count: int) -> list[Tenant]:
        names = (f"tenant-{self._count + number}" for number in range(count))
        tenants = [Tenant(f"unix://{self._folder}/trainer/agent.sock", name) for name in names]
        self._count += count
        return tenants

    def train(self, tenants: list[Tenant]) -> int:
        """Take one step of each, and return how often the engine was paused."""
        self.host.pauses.clear()
        for tenant in tenants:
            tenant.publish()
        for tenant in tenants:
            tenant.wait()
        assert all(map(self.host.serves, tenants))
        return len(self.host.pauses)

    def leave(self, tenants: list[Tenant]) -> None:
        with ThreadPoolExecutor(len(tenants)) as pool:
            list(pool.map(self._client.remove, [each.name for each in tenants]))
        for tenant in tenants:
            tenant.close()
        assert not self.host.slots.loaded

    def come_and_go(self, count: int) -> None:
        for _ in range(0, count, AT_ONCE):
            self.train(tenants := self.arrive(AT_ONCE))
            self.await_newest_stored()
            self.leave(tenants)

    def at_rest(self) -> dict[str, growth.Measures]:
        time.sleep(3 * IDLE_SECONDS)
        counts = {
            kind: {name: len(os.listdir(f"/proc/{pid}/{at}")) for name, pid in self._pids.items()}
            for kind, at in (("threads", "task"), ("descriptors", "fd"))
        }
        files = {"the store": len(list(Path(self._folder, "store").rglob("*")))}
        return {"MiB": self.resident_mib(), "files": files, **counts}


def _measure(rounds: int, tenants: int) -> Findings:
    with ExitStack() as stack:
        service = Service(stack)
        service.come_and_go(min(WARM_UP, tenants))
        before = service.at_rest()
        service.come_and_go(tenants)
        after = service.at_rest()
        service.train(adapters := service.arrive(ADAPTERS))
        pauses = [service.train(adapters) for _ in range(rounds)]
        idle = service.at_rest()
        service.leave(adapters)

    def most(kind: str, new: dict[str, growth.Measures], old: dict[str, growth.Measures]) -> float:
        return max(new[kind][name] - old[kind][name] for name in old[kind])

    grown = f"Growth over {tenants:,} tenants, in the process with most"
    figures = [
        Figure(grown, most(kind, after, before), kind, at_most=NOISE_MIB if kind == "MiB" else 0)
        for kind in before
    ]
    figures += [
        Figure(f"Pauses for a step of {ADAPTERS} adapters, at most", max(pauses), "", at_most=1),
        Figure(f"Threads for {ADAPTERS} idle sets", most("threads", idle, after), "", at_most=1),
    ]
    return Findings(figures, {"before": before, "after": after, "idle": idle, "pauses": pauses})


def come_and_go(rounds: int, progress: growth.Progress, tenants: int = TENANTS) -> Findings:
    """One thread watches all silent lines of a process, so idle sets may add that one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, rounds, tenants).result()

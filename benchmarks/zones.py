"""A trainer and 8 replicas in 3 zones of network namespaces, with slow links between the zones.

Bytes are those that the kernel counts on a zone's link, with headers and control traffic.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

from benchmarks.figures import Figure, Findings
from benchmarks.network import MAX_ROUNDS, start_rendezvous
from kuberefit.cli.bench.pool import Pool
from kuberefit.cli.bench.ranks import ShardedEngine, ShardedTrainer
from kuberefit.cli.bench.refit import Publishing, Receiving, Refit, sidecar
from kuberefit.cli.bench.rounds import Ranks, Sides, warmed
from kuberefit.cli.bench.workload import Workload
from tests.support.netns import Host, Network

MEGABYTES, REPLICAS, ZONES = 124, 8, "abc"
WITHIN, BETWEEN = "1gbit", "200mbit"


@dataclass(frozen=True)
class Placed(Refit):
    """Each rank uses the sidecar of its own host. The trainer's socket is the first."""

    sockets: Sequence[str] = ()

    @contextmanager
    def open(self) -> Iterator[Sides]:
        yield Sides((Publishing, self, self.sockets[0]), (_receiving, self))


def _receiving(engine: ShardedEngine, method: Placed) -> Receiving:
    return Receiving(engine, method, method.sockets[1 + engine.replica])


def topology(rounds: int, progress: Callable[[str], None]) -> Findings:
    workload = Workload.of(MEGABYTES)
    (seconds, entered), (blind_seconds, blind_entered) = (
        _measure(workload, located, rounds, progress) for located in (True, False)
    )
    name, copies = "8 replicas in 3 zones", max(entered) / workload.nbytes
    figures = [
        Figure(f"{name}, the most that enters a zone", copies, "copies", 1.1),
        Figure(
            f"{name}, the same with no topology", max(blind_entered) / workload.nbytes, "copies"
        ),
        Figure(f"{name}, time", seconds / blind_seconds, "x no topology", 0.6),
    ]
    measured = {
        "model_bytes": workload.nbytes,
        "topology": {"seconds": seconds, "entered_bytes": entered},
        "none": {"seconds": blind_seconds, "entered_bytes": blind_entered},
    }
    return Findings(figures, measured)


def _measure(
    workload: Workload, located: bool, rounds: int, progress: Callable[[str], None]
) -> tuple[float, list[float]]:
    """The medians of a refit's time, and of the bytes that enter each zone."""
    with Network(WITHIN) as network, ExitStack() as stack:
        for zone in ZONES:
            network.add_zone(zone, BETWEEN)
        # The trainer is in the first zone, and the replicas take the zones by turns.
        zones = [ZONES[number % len(ZONES)] for number in range(1 + REPLICAS)]
        hosts, meeting = [network.host(zone) for zone in zones], network.host(ZONES[0])
        rendezvous = stack.enter_context(Pool([meeting.enter])).make(
            start_rendezvous, meeting.address
        )
        (address,) = rendezvous.call(attrgetter("address"))
        sockets = [
            stack.enter_context(_sidecar(host, address, f"zone={zone}" if located else ""))
            for host, zone in zip(hosts, zones, strict=True)
        ]
        trainers = stack.enter_context(Pool([hosts[0].enter] * 2)).make(ShardedTrainer, workload)
        engines = stack.enter_context(Pool([host.enter for host in hosts[1:]]))
        ranks = Ranks(trainers, engines.make(ShardedEngine, workload, 1))
        name = "topology" if located else "no topology"
        samples = []
        with warmed(
            [Placed(name, transport="sendrecv", sockets=sockets)], ranks, progress
        ) as runners:
            for _ in range(min(rounds, MAX_ROUNDS)):
                ranks.step()
                before = {zone: network.bytes_into(zone) for zone in ZONES}
                seconds = runners[name].refit().seconds
                samples.append([seconds, *(network.bytes_into(z) - before[z] for z in ZONES)])
            runners[name].check()
    seconds, *entered = map(median, zip(*samples, strict=True))
    return seconds, entered


def _sidecar(host: Host, rendezvous: str, location: str) -> AbstractContextManager[str]:
    return sidecar(rendezvous, host.address, f"--topology={location}", prefix=host.command())

"""`kuberefit status`: a job's trainers and replicas, and who pulls from whom."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from kuberefit.v1.fleet_pb2 import Fleet, Link, Replica, Trainer

if TYPE_CHECKING:
    from kuberefit.cli.forward import RemoteJob

WATCH_SECONDS = 1.0


class Output(StrEnum):
    text = "text"
    json = "json"


def command(
    job: Annotated[str | None, typer.Argument(help="A RefitJob's name.")] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Default: the context's.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="A context of your kubeconfig.")] = None,
    rendezvous: Annotated[
        str | None,
        typer.Option(help="An address, in place of a job. Default: $KUBEREFIT_RENDEZVOUS."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    output: Annotated[
        Output, typer.Option("--output", "-o", help="With json, each state is one line.")
    ] = Output.text,
) -> None:
    """Show each trainer rank and replica, and what a version is waiting for.

    For a RefitJob it uses kubectl, to forward a port to the job's rendezvous.

    Example: kuberefit status grpo -n rl --watch
    """
    from kuberefit.cli.forward import RemoteJob
    from kuberefit.client import FollowedAddress
    from kuberefit.net.address import Address
    from kuberefit.rendezvous.client import RendezvousClient
    from kuberefit.reports import Status

    if not (job or rendezvous):
        file = os.environ.get("KUBEREFIT_RENDEZVOUS_FILE")  # As in a sidecar's container.
        rendezvous = (
            Address.read(Path(file)).reveal() if file else os.getenv("KUBEREFIT_RENDEZVOUS")
        )
    if bool(job) == bool(rendezvous):
        raise typer.BadParameter("give either a RefitJob's name or --rendezvous")
    with ExitStack() as stack:
        remote = RemoteJob(job, namespace, context) if job else None
        if remote and output is Output.text and not remote.may_reach():
            _show(partial(_conditions, remote), watch, redraw=True)
            return
        address = (
            stack.enter_context(remote.forwarded())
            if remote
            else stack.enter_context(closing(FollowedAddress(rendezvous)))
        )
        connection = stack.enter_context(RendezvousClient(address))

        def read() -> str:
            fleet = connection.fleet()
            if output is Output.json:
                return json.dumps(dataclasses.asdict(Status.of(fleet)))
            return "\n".join([*([remote.headline()] if remote else []), *render(fleet)])

        _show(read, watch, redraw=output is Output.text)


def _conditions(remote: RemoteJob) -> str:
    table = _table("CONDITION STATUS REASON MESSAGE", remote.conditions())
    note = "Ranks and replicas are shown only to those who may read the job's Secret."
    return "\n".join([remote.headline(), *table, "", note])


def _show(read: Callable[[], str], watch: bool, redraw: bool) -> None:
    from rich.console import Console

    shown = None
    while True:
        if (state := read()) != shown:
            if watch and redraw:
                Console().clear()
            typer.echo(state)
            shown = state
        if not watch:
            return
        time.sleep(WATCH_SECONDS)


def render(fleet: Fleet) -> Iterator[str]:
    from kuberefit.net.protocol import store_problem

    if fleet.settling:
        yield "The rendezvous has just started, and agents may still be rejoining."
    if fleet.spec_problem:
        yield fleet.spec_problem
    if problem := store_problem(fleet):
        yield f"The store has a problem. {problem}"
    for transfer in (store.transfer for store in fleet.stores if store.transfer.total_bytes):
        done, total = transfer.done_bytes, transfer.total_bytes
        yield f"The store is {transfer.activity}: {100 * done // total}% of {decimal(total)}."
    if fleet.weight_sets:
        yield "Weight set default"
    yield from _weight_set(fleet)
    for name, each in sorted(fleet.weight_sets.items()):
        yield f"\nWeight set {name}" + (", an adapter" if each.latest.adapter else "")
        yield from _weight_set(each)


def _weight_set(fleet: Fleet) -> Iterator[str]:
    from kuberefit.net.protocol import every_replica, some

    if fleet.latest.revision:
        retained = ", ".join(f"{c.revision} (version {c.version})" for c in fleet.retained)
        latest = fleet.latest
        yield f"Run {latest.run} is at version {latest.version}, revision {latest.revision}."
        yield f"Retained revisions: {retained or 'none'}."
    else:
        yield "No version is committed."
    for store in fleet.stores:
        kind = "Followed" if store.follows else "Stored"
        yield f"{kind} revisions: {', '.join(map(str, store.revisions)) or 'none'}."
    if fleet.HasField("refusal"):
        yield f"The last version was refused. {fleet.refusal.reason}: {fleet.refusal.message}"
    if fleet.HasField("warning"):
        yield f"Warning. {fleet.warning.reason}: {fleet.warning.message}"
    if fleet.waiting_for:
        yield f"The next commit waits for {fleet.waiting_for}."
    if fleet.trainers:
        yield from _table("RANK POD VERSION STATE", map(_trainer_row, fleet.trainers))
    if not (replicas := every_replica(fleet)):
        yield "\nNo replica has registered."
        return
    heading = "REPLICA RANKS READY VERSION STATE PROGRESS TRANSPORT RATE PAUSE INSTALL WAITING-FOR"
    yield from _table(heading, map(_replica_row, replicas))
    if fleet.latest.revision and any(replica.links for replica in fleet.replicas):
        yield from _table("PULLS LOCATION CROSSES RATE", draw(fleet))
    reasons = defaultdict(list)
    for replica in fleet.replicas:
        if reason := replica.last_refit.rewrite_reason:
            reasons[reason].append(replica.name)
    for reason, names in reasons.items():
        yield ""
        yield f"Tiles were written whole in {some(names)}, because {reason}."


def draw(fleet: Fleet) -> Iterator[list[str]]:
    """Yield a row for each agent of a replica, under the one that it follows."""
    links = [(replica, link) for replica in fleet.replicas for link in replica.links]
    present = {(replica.name, link.pod) for replica, link in links}
    children: dict[tuple[str, str] | None, list[tuple[Replica, Link]]] = defaultdict(list)
    for replica, link in links:
        parent = link.parent, link.parent_pod
        children[parent if parent in present else None].append((replica, link))

    def rows(parent: tuple[str, str] | None, indent: str) -> Iterator[list[str]]:
        below = children.pop(parent, [])
        for replica, link in below:
            last = link is below[-1][1]
            name = replica.name + (f" in {link.pod}" if len(replica.links) > 1 else "")
            name += f" (from {link.parent}, now gone)" if link.parent and not parent else ""
            yield [
                indent + ("└ " if last else "├ ") + name,
                "/".join(domain.value or "?" for domain in link.location.domains),
                link.crosses.rpartition("/")[2],
                f"{decimal(int(link.bytes_per_second))}/s" if link.bytes_per_second else "",
            ]
            yield from rows((replica.name, link.pod), indent + ("  " if last else "│ "))

    yield ["trainers", "", "", ""]
    yield from rows(None, "")
    # A replica that has restarted may now follow one that once followed it.
    while children:
        yield from rows(next(iter(children)), "")


def _trainer_row(trainer: Trainer) -> list[object]:
    state = "attached" if trainer.attached else "exited; its sidecar holds its snapshots"
    if trainer.HasField("failure"):
        state = f"{trainer.failure.reason}: {trainer.failure.message}"
    version = trainer.version if trainer.HasField("version") else ""
    return [f"{trainer.rank}/{trainer.world_size}", trainer.pod, version, state]


def _replica_row(replica: Replica) -> list[object]:
    from kuberefit.net.protocol import install_path, state_name

    state, progress, refit = state_name(replica.state), "", replica.last_refit
    if replica.target.revision not in (0, replica.serving.revision):
        state += f" {replica.target.version}"
        if total := replica.total_bytes:
            progress = f"{100 * replica.pulled_bytes // total}% of {decimal(total)}"
    pull = refit.stages.get("pull") or refit.seconds
    path, _ = install_path([refit])
    return [
        replica.name,
        f"{replica.ranks}/{replica.world_size}",
        "yes" if replica.ready else "no",
        replica.serving.version if replica.serving.revision else "",
        state,
        progress,
        refit.transport,
        f"{decimal(int(refit.wire_bytes / pull))}/s" if refit.wire_bytes and pull else "",
        f"{refit.pause_seconds * 1000:.0f} ms" if refit.commit.revision else "",
        path,
        replica.excused or replica.waiting_for,
    ]


def _table(heading: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield one line a row, never wrapped, as kubectl does, so that grep works."""
    cells = [
        heading.split(),
        *([re.sub(r"[^\S ]+", " ", str(x)) or "-" for x in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()

"""`kuberefit status`: a job's trainers and replicas, and who pulls from whom."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kuberefit.cli import options
from kuberefit.errors import RefitError
from kuberefit.v1.fleet_pb2 import Fleet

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
    rendezvous_file: Annotated[
        Path | None,
        typer.Option(help="A file with that address. Default: $KUBEREFIT_RENDEZVOUS_FILE."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Show only this weight set.")] = None,
    history: Annotated[bool, typer.Option("--history", help="List the last refits.")] = False,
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
    from kuberefit.cli.status_text import past_refits, render, render_history
    from kuberefit.client import FollowedAddress
    from kuberefit.net import DEFAULT_SOCKET
    from kuberefit.net.address import Address
    from kuberefit.rendezvous.client import RendezvousClient
    from kuberefit.reports import Status

    chosen = None if name is None else options.weight_set(name)
    if not (job or rendezvous or rendezvous_file):
        file = os.environ.get("KUBEREFIT_RENDEZVOUS_FILE")  # As in a sidecar's container.
        rendezvous_file = Path(file) if file else None
        rendezvous = os.getenv("KUBEREFIT_RENDEZVOUS")
    if rendezvous_file:
        rendezvous = Address.read(rendezvous_file).reveal()
    if (job and rendezvous) or not (job or rendezvous or DEFAULT_SOCKET.parent.is_dir()):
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
            fleet = connection.fleet(history)
            fleet = fleet if chosen is None else _only(fleet, chosen)
            if output is Output.json:
                return json.dumps(
                    past_refits(fleet) if history else dataclasses.asdict(Status.of(fleet))
                )
            lines = render_history(fleet) if history else render(fleet)
            return "\n".join([*([remote.headline()] if remote else []), *lines]).lstrip("\n")

        _show(read, watch, redraw=output is Output.text)


def _only(fleet: Fleet, name: str) -> Fleet:
    from kuberefit.net.protocol import DEFAULT_NAME, some

    if name and name not in fleet.weight_sets:
        known = some([DEFAULT_NAME, *sorted(fleet.weight_sets)])
        raise RefitError(f"The job has no weight set {name}. It has {known}.")
    if name:
        return fleet.weight_sets[name]
    fleet.ClearField("weight_sets")
    return fleet


def _conditions(remote: RemoteJob) -> str:
    from kuberefit.cli.status_text import table

    rows = table("CONDITION STATUS REASON MESSAGE", remote.conditions())
    note = "Ranks and replicas are shown only to those who may read the job's Secret."
    return "\n".join([remote.headline(), *rows, "", note])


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

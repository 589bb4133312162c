"""`kuberefit status`: a job's trainers and replicas, and who pulls from whom."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from functools import partial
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
    namespace: options.Namespace = None,
    context: options.Context = None,
    rendezvous: options.InPlaceOfJob = None,
    rendezvous_file: options.FileInPlaceOfJob = None,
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
    from kuberefit.rendezvous.client import RendezvousClient
    from kuberefit.reports import Status

    chosen = None if name is None else options.weight_set(name)
    rendezvous = options.address_unless(job, rendezvous, rendezvous_file)
    with ExitStack() as stack:
        remote = RemoteJob(job, namespace, context) if job else None
        if remote and output is Output.text and not remote.may_reach():
            _show(partial(_conditions, remote), watch, redraw=True)
            return
        address = stack.enter_context(options.reaching(remote, rendezvous))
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

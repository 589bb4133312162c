"""What several commands share: their arguments, and a progress bar."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from kuberefit.errors import RefitError

if TYPE_CHECKING:
    from kuberefit.net.address import Address
    from kuberefit.net.credentials import Access
    from kuberefit.rendezvous.location import Location

# How often the address's file is read.
FILE_SECONDS = 1.0

Rendezvous = Annotated[
    str,
    typer.Option(
        envvar="KUBEREFIT_RENDEZVOUS",
        help="Its address. Prefer the variable: `ps` shows the flag while the command starts.",
    ),
]
RendezvousFile = Annotated[
    Path | None,
    typer.Option(
        envvar="KUBEREFIT_RENDEZVOUS_FILE",
        help="A file with the address, which is followed as it changes. It goes first.",
    ),
]
Pod = Annotated[str, typer.Option(help="The name of this pod or host, for status.")]
Interface = Annotated[
    str, typer.Option(help="The network interface for weights. Default: the rendezvous's way.")
]
Topology = Annotated[
    str, typer.Option(metavar="zone=a,rack=7", help="Where this machine is, widest domain first.")
]
Name = Annotated[str, typer.Option(help="The weight set.")]


def location(topology: str) -> Location:
    from kuberefit.rendezvous.location import parse

    try:
        return parse(topology)
    except RefitError as error:
        raise typer.BadParameter(str(error), param_hint="--topology") from None


def weight_set(name: str) -> str:
    from kuberefit import arguments

    try:
        return arguments.weight_set(name)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--name") from None


def address_source(rendezvous: str, file: Path | None, access: Access) -> Callable[[], Address]:
    """Return a function that gives the rendezvous's address as it is now, limited to `access`."""
    from kuberefit.client import FollowedAddress
    from kuberefit.net.address import Address

    if not (rendezvous or file):
        raise typer.BadParameter("give --rendezvous or --rendezvous-file, or set its variable")
    read = partial(Address.read, file) if file else FollowedAddress(rendezvous)
    return lambda: read().limited_to(access)


# Where there is no terminal to draw a bar on, a line is written for each such share of a step.
LINES_PER_STEP = 10


@contextmanager
def showing() -> Iterator[Callable[[str, int, int], None]]:
    """Give a function that shows a step's name, the bytes that are done, and their total."""
    console, written = Console(stderr=True), None
    columns = BarColumn(), DownloadColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def show(step: str, done: int, total: int) -> None:
            nonlocal written
            bar.update(task, description=step, completed=done, total=total)
            reached = step, LINES_PER_STEP * done // max(total, 1)
            if not console.is_terminal and reached != written:
                console.out(f"{step}: {100 * done // total}%" if total else step, highlight=False)
                written = reached

        yield show

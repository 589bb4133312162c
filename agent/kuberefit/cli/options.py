"""What several commands share: their arguments, and a progress bar."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from kuberefit.errors import RefitError
from kuberefit.net import DEFAULT_SOCKET, VARIABLE

if TYPE_CHECKING:
    from kuberefit.cli.forward import RemoteJob
    from kuberefit.net.address import Address
    from kuberefit.net.credentials import Access
    from kuberefit.rendezvous.location import Location

# How often the address's file is read.
FILE_SECONDS = 1.0
# The webhook sets it in a sidecar's container.
FILE_VARIABLE = "KUBEREFIT_RENDEZVOUS_FILE"

Rendezvous = Annotated[
    str,
    typer.Option(
        envvar=VARIABLE,
        help="Its address. Prefer the variable: `ps` shows the flag while the command starts.",
    ),
]
RendezvousFile = Annotated[
    Path | None,
    typer.Option(
        envvar=FILE_VARIABLE,
        help="A file with the address, which is followed as it changes.",
    ),
]
# For the commands that can also be given a RefitJob.
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Default: the context's.")]
Context = Annotated[str | None, typer.Option(help="A context of your kubeconfig.")]
InPlaceOfJob = Annotated[
    str | None, typer.Option(help="An address, in place of a job. Default: $KUBEREFIT_RENDEZVOUS.")
]
FileInPlaceOfJob = Annotated[
    Path | None,
    typer.Option(help="A file with that address. Default: $KUBEREFIT_RENDEZVOUS_FILE."),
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


def weight_set(name: str, hint: str = "--name") -> str:
    from kuberefit import arguments

    try:
        return arguments.weight_set(name)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=hint) from None


def address_unless(job: str | None, rendezvous: str | None, file: Path | None) -> str | None:
    """Return the address that a command is to use. With None, it is a job's or the sidecar's."""
    from kuberefit.net.address import Address

    if not (job or rendezvous or file):
        named = os.environ.get(FILE_VARIABLE)
        rendezvous, file = os.environ.get(VARIABLE), Path(named) if named else None
    if file:
        rendezvous = Address.read(file).reveal()
    if (job and rendezvous) or not (job or rendezvous or DEFAULT_SOCKET.parent.is_dir()):
        raise typer.BadParameter("give either a RefitJob's name or --rendezvous")
    return rendezvous


@contextmanager
def reaching(
    remote: RemoteJob | None, rendezvous: str | None
) -> Iterator[Address | Callable[[], Address]]:
    from kuberefit.client import FollowedAddress

    with remote.forwarded() if remote else closing(FollowedAddress(rendezvous)) as address:
        yield address


def file_in_effect(rendezvous: str, file: Path | None) -> Path | None:
    """Return the address's file. It goes first, unless a variable gave it and a flag an address."""
    by_flag = rendezvous not in ("", os.environ.get(VARIABLE))
    by_variable = file == Path(os.environ.get(FILE_VARIABLE, ""))
    return None if by_flag and by_variable else file


def address_source(
    rendezvous: str, file: Path | None, access: Access, or_sidecar: bool = False
) -> Callable[[], Address]:
    """Return a function that gives the rendezvous's address as it is now, limited to `access`."""
    from kuberefit.client import FollowedAddress
    from kuberefit.net.address import Address

    if not (rendezvous or file or (or_sidecar and DEFAULT_SOCKET.parent.is_dir())):
        raise typer.BadParameter("give --rendezvous or --rendezvous-file, or set its variable")
    file = file_in_effect(rendezvous, file)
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

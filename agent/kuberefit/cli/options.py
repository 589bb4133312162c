"""Arguments that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kuberefit.errors import RefitError

if TYPE_CHECKING:
    from kuberefit.wire.address import Address
    from kuberefit.wire.location import Location

# How often the address's file is read.
FILE_SECONDS = 1.0

Rendezvous = Annotated[
    str,
    typer.Option(
        envvar="KUBEREFIT_RENDEZVOUS",
        help="Its address. The variable keeps the secret out of process listings.",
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
    from kuberefit.wire.location import parse

    try:
        return parse(topology)
    except RefitError as error:
        raise typer.BadParameter(str(error), param_hint="--topology") from None


def weight_set(name: str) -> str:
    from kuberefit.wire import arguments

    try:
        return arguments.weight_set(name)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--name") from None


def address_source(rendezvous: str, file: Path | None) -> Callable[[], Address]:
    """A function that gives the rendezvous's address as it is now."""
    from kuberefit.client import FollowedAddress
    from kuberefit.wire.address import Address

    if not (rendezvous or file):
        raise typer.BadParameter("give --rendezvous or --rendezvous-file, or set its variable")
    return partial(Address.read, file) if file else FollowedAddress(rendezvous)

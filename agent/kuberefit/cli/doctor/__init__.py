"""`kuberefit doctor`: whether refits can be fast and safe where it runs."""

import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer


def command(
    rendezvous: Annotated[
        str | None, typer.Option(help="Default: $KUBEREFIT_RENDEZVOUS, else the pod's sidecar.")
    ] = None,
) -> None:
    """Check this machine or container, and say how to mend what is wrong.

    It exits with 1 if a refit would fail here. A warning means that one could be slow or untested.

    Example: kubectl exec POD -c CONTAINER -- kuberefit doctor
    """
    from kuberefit.cli.doctor import checks
    from kuberefit.cli.doctor.checks import Diagnosis, Level
    from kuberefit.net.address import Address

    # In a sidecar, the file has the address as it is now, and the variable as it was at the start.
    if not rendezvous and (file := os.environ.get("KUBEREFIT_RENDEZVOUS_FILE")):
        rendezvous = Address.read(Path(file)).reveal()
    named: dict[str, Callable[[], Diagnosis]] = {
        "Kernels": checks.passes,
        "NIXL": checks.nixl,
        "sendrecv": checks.sendrecv,
        "Same host": checks.on_this_host,
        "RDMA": checks.between_hosts,
        "Locked memory": checks.locked_memory,
        "Shared memory": lambda: checks.shared_memory(checks.buffer_folder(rendezvous)),
        "Allocator": checks.allocator,
        "Engine": checks.engines,
        "Rendezvous": lambda: checks.way_to(rendezvous),
    }
    colours = {Level.OK: "green", Level.WARNING: "yellow", Level.FAILED: "red"}
    levels = set()
    for name, check in named.items():
        diagnosis = check()
        levels.add(diagnosis.level)
        lines = textwrap.wrap(diagnosis.text, 76) + textwrap.wrap(diagnosis.remedy, 76)
        level = typer.style(f"{diagnosis.level:8}", colours[diagnosis.level])
        typer.echo(f"{level} {name:14} " + f"\n{'':24}".join(lines))
    if Level.FAILED in levels:
        raise typer.Exit(1)

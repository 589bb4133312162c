"""`kuberefit remove`: takes a weight set out of a job."""

from typing import Annotated

import typer

from kuberefit.cli import options


def command(
    name: Annotated[str, typer.Argument(help="The weight set, such as an adapter's name.")],
    job: Annotated[str | None, typer.Option(help="A RefitJob's name.")] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    rendezvous: options.InPlaceOfJob = None,
    rendezvous_file: options.FileInPlaceOfJob = None,
    timeout: Annotated[int, typer.Option(min=0, help="Seconds to wait for it.")] = 300,
) -> None:
    """Take a weight set out of the engines, the agents and the store, and free its name.

    Its trainer's run ends. In a job's pod it needs no address.

    Example: kuberefit remove tenant-7 --job grpo -n rl
    """
    from kuberefit.cli.forward import RemoteJob
    from kuberefit.client import remove
    from kuberefit.rendezvous.client import RendezvousClient

    if not (weight_set := options.weight_set(name, "NAME")):
        raise typer.BadParameter("the default weight set cannot be removed", param_hint="NAME")
    rendezvous = options.address_unless(job, rendezvous, rendezvous_file)
    remote = RemoteJob(job, namespace, context) if job else None
    with options.reaching(remote, rendezvous) as address, RendezvousClient(address) as connection:
        remove(connection, weight_set, timeout)
    typer.echo(f"Removed {name}.")

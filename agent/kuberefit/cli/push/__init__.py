"""`kuberefit push` publishes a checkpoint with no trainer."""

from typing import Annotated

import typer

from kuberefit.cli import options
from kuberefit.net.protocol import MAX_VERSION


def command(
    model: Annotated[
        str, typer.Argument(metavar="FOLDER", help="A folder, a hub name, or a safetensors file.")
    ],
    version: Annotated[
        int | None, typer.Option(min=0, max=MAX_VERSION, help="Default: the next number.")
    ] = None,
    name: options.Name = "default",
    rendezvous: options.Rendezvous = "",
    rendezvous_file: options.RendezvousFile = None,
    timeout: Annotated[
        int | None, typer.Option(min=0, help="Seconds to wait for it. Default: the RefitJob's.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the weight set over from a live trainer.")
    ] = False,
    require_finite: Annotated[bool, typer.Option(help="Refuse NaN and Inf.")] = True,
) -> None:
    """Publish a safetensors checkpoint, and return when the fleet serves it.

    Nothing changes unless every replica can take it. In a job's pod it needs no address.

    Example: kuberefit push checkpoints/step-400 --rendezvous-file job.address
    """
    from contextlib import closing

    from kuberefit.agent.attachment import Attachment
    from kuberefit.cli.push.steps import Push
    from kuberefit.net.address import Address
    from kuberefit.net.protocol import some
    from kuberefit.store.opening import open_checkpoint

    weight_set = options.weight_set(name)
    file = options.file_in_effect(rendezvous, rendezvous_file)
    address = Address.read(file).reveal() if file else rendezvous
    with closing(Attachment(address, "auto")) as attachment:
        checkpoint = open_checkpoint(model)
        with options.showing() as show:
            push = Push(attachment, weight_set, timeout, show)
            served = push.run(checkpoint, version, replace, require_finite)
    commit, replicas = served.commit, some(served.serving)
    typer.echo(f"Version {commit.version}, revision {commit.revision}, is served by {replicas}.")

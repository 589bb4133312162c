"""`kuberefit export` writes a stored revision as a checkpoint."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kuberefit.cli import options


def command(
    url: Annotated[
        str, typer.Argument(metavar="STORE", help="A folder or a bucket's URL. It may be in use.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write to.")],
    revision: Annotated[int | None, typer.Option(min=1, help="Default: the newest.")] = None,
    name: options.Name = "default",
) -> None:
    """Write a stored revision as a safetensors checkpoint.

    Example: kuberefit export versions/grpo checkpoints/best --revision 412
    """
    from kuberefit.store.export import export
    from kuberefit.store.storage import objects_at

    weight_set = options.weight_set(name)
    with options.showing() as show:
        progress = partial(show, "Writing the checkpoint")
        record = export(objects_at(url), out, weight_set, revision, progress)
    commit, catalog = record.commit, record.cut.tiling.catalog
    typer.echo(f"Wrote version {commit.version}, revision {commit.revision}, to {out}.")
    if not (catalog.config or catalog.adapter or (out / "config.json").exists()):
        typer.echo("The trainer sent no config.json. For transformers, copy the model's there.")
    elif not (catalog.adapter or any(out.glob("tokenizer*"))):
        typer.echo("No tokenizer came with it. For transformers, copy the model's files there.")

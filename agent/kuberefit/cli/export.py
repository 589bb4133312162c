from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kuberefit.cli import options


def command(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A store's. The store may be running.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write to.")],
    revision: Annotated[int | None, typer.Option(min=1, help="Default: the newest.")] = None,
    name: options.Name = "default",
) -> None:
    """Write a stored revision as a safetensors checkpoint.

    Example: kuberefit export versions/grpo checkpoints/best --revision 412
    """
    from kuberefit.cli.options import showing
    from kuberefit.store.export import export

    weight_set = options.weight_set(name)
    with showing() as show:
        record = export(folder, out, weight_set, revision, partial(show, "Writing the checkpoint"))
    commit, catalog = record.commit, record.cut.tiling.catalog
    typer.echo(f"Wrote version {commit.version}, revision {commit.revision}, to {out}.")
    if not (catalog.config or catalog.adapter or (out / "config.json").exists()):
        typer.echo("The trainer sent no config.json. For transformers, copy the model's there.")
    elif not (catalog.adapter or any(out.glob("tokenizer*"))):
        typer.echo("No tokenizer came with it. For transformers, copy the model's files there.")

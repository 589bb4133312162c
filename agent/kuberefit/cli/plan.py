import dataclasses
import gc
import json
import math
from typing import Annotated

import typer

from kuberefit.checkpoints import files
from kuberefit.tools.plan import degrees


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, or a folder with config.json.")
    ],
    trainer: Annotated[
        str, typer.Option(help="How the trainer is split: fsdp, tp, ep, pp and dp, as KEY=N,KEY=N.")
    ],
    inference: Annotated[str, typer.Option(help="How one replica is split: tp, ep and pp.")],
    ranks_per_pod: Annotated[int, typer.Option(min=1, help="On both sides.")] = 8,
    replicas: Annotated[int, typer.Option(min=1, max=1_000_000, help="Of the engine.")] = 1,
    link_gbps: Annotated[float, typer.Option(help="Each pod's link, in Gbit/s.")] = 400,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a refit would move, with no weights, GPU or cluster.

    Example: kuberefit plan HuggingFaceTB/SmolLM2-135M-Instruct --trainer fsdp=8 --inference tp=3
    """
    training = degrees.parse(trainer, "--trainer", ["fsdp", "tp", "ep", "pp", "dp"])
    serving = degrees.parse(inference, "--inference", ["tp", "pp", "ep"])
    if not 1e-6 <= link_gbps < math.inf:
        raise typer.BadParameter("It must be a number above 0.", param_hint="--link-gbps")
    settings, index = files.read_config(model), files.read_index(model)

    from rich.console import Console

    with Console(stderr=True).status("Building the model on the meta device") as status:
        from kuberefit.tools.plan import estimate, notes, ranks, report, skeleton

        built = skeleton.build(settings)
        status.update(f"Sharding it for {training.ranks} and {serving.ranks} ranks")
        laid_out = ranks.lay_out(built, training, serving)
        catalog = laid_out.catalog
        # Else the timed steps would pay for collections over every other rank's shards.
        gc.freeze()
        result = report.PlanReport.of(
            estimate.estimate(laid_out, ranks_per_pod, status.update),
            link_gbps,
            model=model,
            tensors=len(catalog.tensors),
            model_bytes=int(catalog.sizes.sum()),
            replicas=replicas,
            notes=list(notes.notes(settings, index, catalog, built.base_model_prefix)),
        )
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        report.show(result)

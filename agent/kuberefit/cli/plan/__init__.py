"""`kuberefit plan`: a refit planned from a model's config alone."""

import dataclasses
import gc
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from kuberefit.store import checkpoints

MAX_RANKS = 4096


@dataclass(frozen=True)
class Degrees:
    dp: int = 1
    pp: int = 1
    fsdp: int = 1
    tp: int = 1
    # Experts are dealt over the ranks of a stage, and add none unless they need more.
    ep: int = 1

    @property
    def stage_ranks(self) -> int:
        return max(self.fsdp * self.tp, self.ep)

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.stage_ranks


def parse(text: str, option: str, keys: Sequence[str]) -> Degrees:
    given: dict[str, int] = {}
    for item in text.lower().split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,8})\s*", item)
        if not match or match[1] not in keys or match[1] in given:
            raise typer.BadParameter(
                f"{item!r} is not KEY=COUNT. Give each of {', '.join(keys)} at most once, with a "
                f"count from 1, as in {keys[0]}=8,{keys[1]}=2.",
                param_hint=option,
            )
        given[match[1]] = int(match[2])
    degrees = Degrees(**{"ep": given.get("tp", 1), **given})
    if degrees.ranks > MAX_RANKS:
        problem = f"That is {degrees.ranks} ranks, and the limit is {MAX_RANKS}."
    elif degrees.stage_ranks % degrees.ep or degrees.stage_ranks % (degrees.fsdp * degrees.tp):
        problem = f"ep={degrees.ep} does not fit the {degrees.fsdp * degrees.tp} ranks of a stage."
    else:
        return degrees
    raise typer.BadParameter(problem, param_hint=option)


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
    training = parse(trainer, "--trainer", ["fsdp", "tp", "ep", "pp", "dp"])
    serving = parse(inference, "--inference", ["tp", "pp", "ep"])
    if not 1e-6 <= link_gbps < math.inf:
        raise typer.BadParameter("It must be a number above 0.", param_hint="--link-gbps")
    settings, index = checkpoints.read_config(model), checkpoints.read_index(model)

    from rich.console import Console

    with Console(stderr=True).status("Building the model on the meta device") as status:
        from kuberefit.cli.plan import estimate, ranks

        built = ranks.build(settings)
        status.update(f"Sharding it for {training.ranks} and {serving.ranks} ranks")
        laid_out = ranks.lay_out(built, training, serving)
        catalog = laid_out.catalog
        # Else the timed steps would pay for collections over every other rank's shards.
        gc.freeze()
        result = estimate.PlanReport.of(
            estimate.estimate(laid_out, ranks_per_pod, status.update),
            link_gbps,
            model=model,
            tensors=len(catalog.tensors),
            model_bytes=int(catalog.sizes.sum()),
            replicas=replicas,
            notes=list(estimate.notes(settings, index, catalog, built.base_model_prefix)),
        )
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        estimate.show(result)

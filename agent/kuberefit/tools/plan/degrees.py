"""How many ways a side is split, as `--trainer` and `--inference` spell it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import typer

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

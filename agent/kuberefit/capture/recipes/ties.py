"""A tied engine has room for one tensor where the trainer may publish two. Their values decide."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from kuberefit.capture.isolation.dryrun import DryRun, Loading
from kuberefit.capture.tracing.memory import Area
from kuberefit.capture.tracing.trace import Effect
from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box

# How much of each tensor is compared at a time.
_STEP_ELEMENTS = 1 << 24


def to_prove(run: DryRun) -> dict[str, str]:
    """The sources that the engine ties to another of their shape and dtype, with that one."""
    tensors, equal = run.loading.catalog.tensors, dict[str, str]()
    for first, *others in _tied_sources(run):
        first = equal.get(first, first)
        taken = {first, *equal.values()}
        equal |= {n: first for n in others if n not in taken and tensors[n] == tensors[first]}
    return equal


def check(run: DryRun) -> None:
    """Refuses the ties that are left once those in `to_prove` count as one."""
    for first, second, *_ in _tied_sources(run):
        raise _refusal(first, second, "are published as different tensors")


def prove(
    loading: Loading, needs: Mapping[str, list[Box]], fetch: Callable[[str, Box, Tensor], None]
) -> None:
    for second, first in loading.equal.items():
        dtype = getattr(torch, loading.catalog.tensors[first].dtype)
        for box in (part for need in needs.get(second, ()) for part in _steps(need)):
            both = torch.empty((2, *box.shape), dtype=dtype, device="cpu")
            fetch(first, box, both[0])
            fetch(second, box, both[1])
            if not torch.equal(*both.view(2, -1).view(torch.uint8)):
                raise _refusal(first, second, f"differ within {box} in this version")


def _steps(box: Box) -> Iterator[Box]:
    if not box.shape:
        yield box
        return
    rows = max(_STEP_ELEMENTS // math.prod(box.shape[1:]), 1)
    for low in range(box.offset[0], box.end[0], rows):
        yield Box((low, *box.offset[1:]), (min(rows, box.end[0] - low), *box.shape[1:]))


def _refusal(first: str, second: str, fault: str) -> UnsupportedReshard:
    return UnsupportedReshard(
        f"The engine ties {first} and {second}, but they {fault}, so one would be lost. Untie them "
        "in the engine (tie_word_embeddings), or tie them in the trainer or publish only one."
    )


def _tied_sources(run: DryRun) -> Iterator[list[str]]:
    loading, names = run.loading, run.parameters()
    groups = [own for own in names.values() if len(own) > 1]
    for group in (*groups, *_by_config(run), *_by_writes(run, names)):
        sources = dict.fromkeys(loading.resolve(n) for n in group if n not in loading.hidden)
        if len(tied := [name for name in sources if name in loading.catalog.tensors]) > 1:
            yield tied


def _by_config(run: DryRun) -> list[list[str]]:
    """Some engines have no head at all when it is tied, and skip its name."""
    config, published = getattr(run.loading.model, "config", None), run.loading.names
    if getattr(config, "tie_word_embeddings", False) is not True:
        return []
    heads = [name for name in published if name.endswith("lm_head.weight")]
    tables = [name for name in published if name.endswith(("embed_tokens.weight", "wte.weight"))]
    has_head = any(held.name.endswith("lm_head.weight") for held in run.held)
    return [tables + heads] if len(heads) == len(tables) == 1 and not has_head else []


def _by_writes(run: DryRun, names: dict[Area, list[str]]) -> list[list[str]]:
    """Under other names, the sign is that two sources go to one place that has two names."""
    tied = {area.memory for area, own in names.items() if len(own) > 1}
    writers: dict[Area, list[str]] = defaultdict(list)
    for step in run.trace.steps if tied else ():
        if step.effect is Effect.COPY and step.writes[0].memory in tied:
            writers[step.writes[0]] += step.reads[0].memory.sources[:1]
    return [own for target, own in writers.items() if not target.view.empty]

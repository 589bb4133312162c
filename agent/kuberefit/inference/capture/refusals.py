"""Refuses a loader's run that would make a wrong refit, before anything is written.

The ties that would lose a tensor, and ignored adapters, are found here. `coverage` and `casts` have
the rest.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture import casts, coverage, messages
from kuberefit.inference.capture.dryrun import DryRun, Loading
from kuberefit.inference.capture.names import LORA
from kuberefit.inference.capture.trace import Area, Effect
from kuberefit.tiles.boxes import Box

# How much of each tensor is compared at a time.
_STEP_ELEMENTS = 1 << 24


def check(run: DryRun, used: Collection[str], warn: bool = True) -> tuple[str, ...]:
    """Raise unless the run is a whole refit. Returns the published names that it ignored."""
    catalog = run.loading.catalog
    withheld = run.loading.hidden | run.loading.equal.keys()
    unused = [name for name in catalog.tensors if name not in used and name not in withheld]
    unused = [name for name in unused if 0 not in catalog.tensors[name].shape]
    check_ties(run)
    _check_adapters(unused)
    casts.check_loader(run, unused, warn)
    coverage.check_written(run, used, unused)
    if run.loading.whole and (dropped := coverage.unplaced(run, unused)):
        raise coverage.no_place(dropped)
    # This comes last, since the trainer answers it with another version.
    casts.check_wire(run)
    return tuple(unused)


def _check_adapters(unused: Sequence[str]) -> None:
    if adapters := [name for name in unused if LORA.search(name)]:
        raise UnsupportedReshard(
            f"The loader ignored {messages.counted(adapters, 'LoRA tensor')}: "
            f"{messages.listing(adapters)}. Pass Publisher the PEFT model, which it merges."
        )


def ties_to_prove(run: DryRun) -> dict[str, str]:
    """Map each source that the engine ties to another of its shape and dtype to that one."""
    tensors, equal = run.loading.catalog.tensors, dict[str, str]()
    for first, *others in _tied_sources(run):
        first = equal.get(first, first)
        taken = {first, *equal.values()}
        equal |= {n: first for n in others if n not in taken and tensors[n] == tensors[first]}
    return equal


def check_ties(run: DryRun) -> None:
    """Refuse the ties that are left once those in `ties_to_prove` count as one."""
    for first, second, *_ in _tied_sources(run):
        raise _refusal(first, second, "are published as different tensors")


def prove(
    loading: Loading, needs: Mapping[str, list[Box]], fetch: Callable[[str, Box, Tensor], None]
) -> None:
    """Raise unless the sources that the engine ties are equal in this version."""
    for second, first in loading.equal.items():
        dtype = getattr(torch, loading.catalog.tensors[first].dtype)
        for box in (part for need in needs.get(second, ()) for part in _slices(need)):
            both = torch.empty((2, *box.shape), dtype=dtype, device="cpu")
            fetch(first, box, both[0])
            fetch(second, box, both[1])
            if not torch.equal(*both.view(2, -1).view(torch.uint8)):
                raise _refusal(first, second, f"differ within {box} in this version")


def _slices(box: Box) -> Iterator[Box]:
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
    """Find a tie from the config, since some engines have no tied head, and skip its name."""
    config, published = getattr(run.loading.model, "config", None), run.loading.names
    if getattr(config, "tie_word_embeddings", False) is not True:
        return []
    heads = [name for name in published if name.endswith("lm_head.weight")]
    tables = [name for name in published if name.endswith(("embed_tokens.weight", "wte.weight"))]
    has_head = any(tensor.name.endswith("lm_head.weight") for tensor in run.model_tensors)
    return [tables + heads] if len(heads) == len(tables) == 1 and not has_head else []


def _by_writes(run: DryRun, names: dict[Area, list[str]]) -> list[list[str]]:
    """Find ties under other names: two sources go to one place that has two names."""
    tied = {area.memory for area, own in names.items() if len(own) > 1}
    writers: dict[Area, list[str]] = defaultdict(list)
    for step in run.trace.steps if tied else ():
        if step.effect is Effect.COPY and step.writes[0].memory in tied:
            writers[step.writes[0]] += step.reads[0].memory.sources[:1]
    return [own for target, own in writers.items() if not target.view.empty]

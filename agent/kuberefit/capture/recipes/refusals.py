"""What must hold of a loader's run before anything is written."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch

from kuberefit.capture import messages
from kuberefit.capture.isolation.dryrun import DryRun, ModelTensor
from kuberefit.capture.tracing.casts import lossless
from kuberefit.capture.tracing.memory import Area, Kind, Memory, flows
from kuberefit.capture.tracing.overlap import unfilled
from kuberefit.capture.tracing.trace import Effect
from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.view import View

_LORA = re.compile(r"(^|\.)lora_(embedding_)?[AaBb](\.|$)")


def check(run: DryRun, used: Collection[str], warn: bool = True) -> tuple[str, ...]:
    """Raises unless the run is a whole refit. Returns the published names that it ignored."""
    catalog = run.loading.catalog
    unused = [name for name, spec in catalog.tensors.items() if name not in used]
    unused = [name for name in unused if 0 not in catalog.tensors[name].shape]
    check_ties(run)
    _check_adapters(unused)
    _check_coverage(run, unused)
    _check_casts(run, unused, warn)
    return tuple(unused)


def check_ties(run: DryRun) -> None:
    """An untied trainer has two tensors where a tied engine has room for one."""
    loading = run.loading
    tensors = loading.catalog.tensors
    names = _names(run.held)
    groups = [own for own in names.values() if len(own) > 1]
    groups += _ties_by_config(run) + _ties_by_writes(run, names)
    for group in groups:
        sources = list(dict.fromkeys(s for s in map(loading.resolve, group) if s in tensors))
        if len(sources) > 1:
            raise UnsupportedReshard(
                f"The engine ties {' and '.join(group[:2])}, but {' and '.join(sources[:2])} are "
                "published as separate tensors, so one would be lost. Untie them in the engine "
                "(tie_word_embeddings), or tie them in the trainer or publish only one."
            )


def _ties_by_config(run: DryRun) -> list[list[str]]:
    """Some engines have no head at all when it is tied, and skip its name."""
    config, published = getattr(run.loading.model, "config", None), run.loading.names
    if getattr(config, "tie_word_embeddings", False) is not True:
        return []
    heads = [name for name in published if name.endswith("lm_head.weight")]
    tables = [name for name in published if name.endswith(("embed_tokens.weight", "wte.weight"))]
    has_head = any(held.name.endswith("lm_head.weight") for held in run.held)
    return [heads + tables] if len(heads) == len(tables) == 1 and not has_head else []


def _ties_by_writes(run: DryRun, names: dict[Area, list[str]]) -> list[list[str]]:
    """Under other names, the sign is that two sources go to one place that has two names."""
    tied = {area.memory for area, own in names.items() if len(own) > 1}
    writers: dict[Area, list[str]] = defaultdict(list)
    for step in run.trace.steps if tied else ():
        if step.effect is Effect.COPY and step.writes[0].memory in tied:
            writers[step.writes[0]] += step.reads[0].memory.sources[:1]
    return [own for target, own in writers.items() if not target.view.empty]


def _check_adapters(unused: Sequence[str]) -> None:
    if adapters := [name for name in unused if _LORA.search(name)]:
        raise UnsupportedReshard(
            f"The loader ignored {messages.counted(adapters, 'LoRA tensor')}: "
            f"{messages.listing(adapters)}. Merge the adapter into the weights before publishing."
        )


def _names(held: Sequence[ModelTensor]) -> dict[Area, list[str]]:
    names = defaultdict(list)
    for name, area, parameter in held:
        if parameter and not area.view.empty:
            names[area].append(name)
    return names


def _check_coverage(run: DryRun, unused: Sequence[str]) -> None:
    writes: dict[Memory, list[View]] = defaultdict(list)
    for step in run.trace.steps:
        for area in step.writes if step.replaces else ():
            if area.memory.kind is Kind.MODEL and not area.view.empty:
                writes[area.memory].append(area.bytes)
    stale, partly = [], []
    for area, names in _names(run.held).items():
        whole, parts = area.bytes, writes[area.memory]
        missing = 0 if whole in parts else unfilled(whole, parts)
        if not missing or any(fnmatchcase(n, glob) for n in names for glob in run.loading.frozen):
            continue
        if missing < unfilled(whole, []):
            if _only_padding_is_left(area, parts):
                continue
            partly.append(names[0])
        stale.append(names[0])
    if stale:
        raise messages.incomplete(stale, partly, unused)


def _only_padding_is_left(area: Area, parts: Sequence[View]) -> bool:
    """Whether one write leaves a short tail, which holds zeros while the rows before it do not."""
    whole, live = area.bytes, area.live()
    if len(set(parts)) > 1 or live.is_meta or len(whole.shape) > 1 or len(parts[0].shape) > 1:
        return False
    written = parts[0].end - whole.offset
    if parts[0].offset != whole.offset or written * 2 <= whole.shape[0] or not live.is_contiguous():
        return False
    data = live.reshape(-1).view(torch.uint8)
    last_row = data[max(0, written - len(data) // len(live)) : written]
    return bool(last_row.any()) and not data[written:].any()


def _check_casts(run: DryRun, unused: Sequence[str], warn: bool) -> None:
    scales = {name.rpartition("_scale")[0]: name for name in unused if "_scale" in name}
    lossy: dict[str, list[str]] = defaultdict(list)
    for step in run.trace.steps:
        if step.effect is not Effect.COPY or step.writes[0].memory.kind is not Kind.MODEL:
            continue
        (source,), (target,) = step.reads, step.writes
        if source.memory.kind is Kind.SOURCE and source.dtype == target.dtype:
            continue
        for flow in flows(source, target.view) or ():
            first = flow.source.dtype
            if flow.name in scales and first.itemsize < target.dtype.itemsize:
                raise UnsupportedReshard(
                    f"{flow.name} is quantised, and the loader casts it to {_short(target.dtype)} "
                    f"without {scales[flow.name]}. Publish it unquantised, or quantise the engine."
                )
            if worst := next(
                (d for d in (*flow.casts, target.dtype) if not lossless(first, d)), None
            ):
                lossy[f"{_short(first)} to {_short(worst)}"].append(flow.name)
    for cast, names in lossy.items() if warn else ():
        names = list(dict.fromkeys(names))
        warnings.warn(
            f"The engine's loader makes a lossy cast from {cast} of "
            f"{messages.counted(names, 'tensor')}: {messages.listing(names)}.",
            stacklevel=1,
        )


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

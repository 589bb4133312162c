"""What must hold of a loader's run before anything is written."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch

from kuberefit.capture import messages
from kuberefit.capture.isolation.dryrun import DryRun
from kuberefit.capture.recipes import cautions, ties
from kuberefit.capture.tracing.memory import Area, Memory, MemoryKind
from kuberefit.capture.tracing.overlap import unfilled
from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.view import View

_LORA = re.compile(r"(^|\.)lora_(embedding_)?[AaBb](\.|$)")


def check(run: DryRun, used: Collection[str], warn: bool = True) -> tuple[str, ...]:
    """Raises unless the run is a whole refit. Returns the published names that it ignored."""
    catalog = run.loading.catalog
    withheld = run.loading.hidden | run.loading.equal.keys()
    unused = [name for name in catalog.tensors if name not in used and name not in withheld]
    unused = [name for name in unused if 0 not in catalog.tensors[name].shape]
    ties.check(run)
    _check_adapters(unused)
    _check_coverage(run, unused)
    _check_scales(run, unused)
    if warn:
        cautions.give(run)
    return tuple(unused)


def _check_adapters(unused: Sequence[str]) -> None:
    if adapters := [name for name in unused if _LORA.search(name)]:
        raise UnsupportedReshard(
            f"The loader ignored {messages.counted(adapters, 'LoRA tensor')}: "
            f"{messages.listing(adapters)}. Pass Publisher the PEFT model, which it merges."
        )


def _check_coverage(run: DryRun, unused: Sequence[str]) -> None:
    writes: dict[Memory, list[View]] = defaultdict(list)
    for step in run.trace.steps:
        for area in step.writes if step.replaces else ():
            if area.memory.kind is MemoryKind.MODEL and not area.view.empty:
                writes[area.memory].append(area.bytes)
    stale, partly = [], []
    for area, names in run.parameters().items():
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


def _check_scales(run: DryRun, unused: Sequence[str]) -> None:
    scales = {name.rpartition("_scale")[0]: name for name in unused if "_scale" in name}
    for flow, target in cautions.casts(run) if scales else ():
        if flow.name in scales and flow.source.dtype.itemsize < target.itemsize:
            raise UnsupportedReshard(
                f"{flow.name} is quantised, and the loader casts it to {cautions.short(target)} "
                f"without {scales[flow.name]}. Publish it unquantised, or quantise the engine."
            )

"""Checks that all of the engine is written, and that all that was published arrives."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.errors import IncompleteRefit, UnsupportedReshard
from kuberefit.inference.capture import messages, padding
from kuberefit.inference.capture.casts import is_quantised
from kuberefit.inference.capture.dryrun import DryRun
from kuberefit.inference.capture.names import matches
from kuberefit.inference.capture.slots import saved_buffers
from kuberefit.inference.capture.trace import Area, Memory, MemoryKind, is_plain
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.views import View, unfilled

# Layers for multi-token prediction have a name of their own, or follow the model's last layer.
_DRAFT = re.compile(r"(^|\.)(mtp|nextn)(_[a-z_]+)?\.")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_DRAFT_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)
# Engines leave out an encoder of images or sound, or its last layers, if they need no output of it.
_TOWER = re.compile(r"vision|visual|vit[._]|image|audio|speech|tower|encoder")
# Tables that older checkpoints have, and that models now compute.
_CONSTANTS = r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias)$"
_SCALE = re.compile(r"scale|absmax|zero_point|scb", re.IGNORECASE)


def check_written(run: DryRun, used: Collection[str], unused: Sequence[str]) -> None:
    """Raise if a parameter, a persistent buffer or a scale would keep an old value."""
    _check_parameters(run, unused)
    if stale := _unfrozen(run, _stale_buffers(run)):
        raise IncompleteRefit(
            f"{messages.counted(stale, 'persistent buffer')} would stay stale: "
            f"{messages.listing(stale)}. Publish the model or its state_dict(), and not only its "
            "parameters. List those that training does not change in frozen= or KUBEREFIT_FROZEN."
        )
    if stale := _unfrozen(run, _stale_extras(run, used)):
        raise IncompleteRefit(
            f"{messages.counted(stale, 'tensor')} would stay stale: {messages.listing(stale)}. "
            "They are neither parameters nor buffers, as a quantised weight's scales may be. "
            "Publish them, and give Receiver a load= that writes them. List those that training "
            "does not change in frozen= or KUBEREFIT_FROZEN."
        )


def required(run: DryRun) -> dict[str, Area]:
    """Return the parameters and buffers that a load must write, each under one name."""
    tensors = run.parameters() | _buffers(run)
    areas = {names[0]: area for area, names in tensors.items()}
    return {name: areas[name] for name in _unfrozen(run, tensors.values())}


def unwritten(run: DryRun) -> frozenset[str]:
    """Return all the names of the parameters of which the loader writes nothing."""
    writes = _writes(run, replacing=False)
    return frozenset(
        name
        for area, names in run.parameters().items()
        if area.bytes not in (parts := writes[area.memory])
        if unfilled(area.bytes, parts) == unfilled(area.bytes, [])
        for name in names
    )


def unplaced(run: DryRun, unused: Sequence[str]) -> list[str]:
    """Return the published tensors that the loader has dropped for want of a place."""
    loading = run.loading
    if loading.users_own or not unused:
        return []
    names = unused if loading.default else _computed_with(run, unused)
    if not (names := without_drafts(loading.model, loading.catalog, names)):
        return []
    spare = [_CONSTANTS, *_declared(loading.model, "_keys_to_ignore_on_load_unexpected")]
    names = [name for name in names if not any(re.search(pattern, name) for pattern in spare)]
    body = f"{getattr(loading.model, 'base_model_prefix', '')}."
    bare = body != "." and getattr(loading.model, "base_model", None) is loading.model
    if bare and any(name.startswith(body) for name in loading.catalog.tensors):
        # A class such as BertModel is meant to have no head.
        return [name for name in names if name.startswith(body)]
    return names


def _computed_with(run: DryRun, unused: Sequence[str]) -> list[str]:
    """Pick the whole layers and the biases among what a model's `load_weights` has skipped.

    It skips much else on purpose, such as heads, other ranks' experts and shared projections.
    """
    catalog = run.loading.catalog
    taken = catalog.tensors.keys() - run.loading.hidden - set(unused)
    found = [layer for layer in map(_LAYER.search, taken) if layer]
    layers = {layer.string[: layer.end()] for layer in found}
    # A rank that holds only experts computes no layer by itself.
    stacks = {layer.string[: layer.start(1)] for layer in found if "experts." not in layer.string}
    config = json.loads(catalog.config or "{}")
    depth = _field(config.get("text_config") or config, "num_hidden_layers") or math.inf

    def matters(name: str) -> bool:
        if (layer := _LAYER.search(name)) and name[: layer.end()] not in layers:
            return name[: layer.start(1)] in stacks and int(layer[1]) < depth
        return name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in taken

    return [name for name in unused if matters(name) and not _TOWER.search(name)]


def _declared(model: nn.Module, attribute: str) -> set[str]:
    """Collect the names that transformers' classes declare to be no part of their weights."""
    return {name for module in model.modules() for name in getattr(module, attribute, None) or ()}


def no_place(names: Sequence[str]) -> UnsupportedReshard:
    return UnsupportedReshard(
        f"The engine has no place for {messages.counted(names, 'published tensor')}: "
        f"{messages.listing(names)}. It would serve another model than the trainer's. Build both "
        "from one config, or list what it is meant to leave out in ignore= or KUBEREFIT_IGNORE. "
        "If other ranks hold them, pass Receiver group=, rank= and world_size=."
    )


def without_drafts(model: nn.Module, catalog: Catalog, names: Iterable[str]) -> list[str]:
    """Leave out the layers for multi-token prediction, without which a model is the same."""
    configs = [json.loads(catalog.config or "{}"), getattr(model, "config", None)]
    layers: set[int] = set()
    for config in (*configs, *(_field(config, "text_config") for config in configs)):
        depth = _field(config, "num_hidden_layers")
        for count in (_field(config, name) for name in _DRAFT_COUNTS):
            if isinstance(depth, int) and isinstance(count, int):
                layers.update(range(depth, depth + min(count, depth)))
    return [
        name
        for name in names
        if not _DRAFT.search(name) and layers.isdisjoint(map(int, _LAYER.findall(name)))
    ]


def _field(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _unfrozen(run: DryRun, tensors: Iterable[list[str]]) -> list[str]:
    """Take tensors by all their names, and return the first name of each that is not frozen."""
    frozen = run.loading.frozen
    names = [own[0] for own in tensors if not any(matches(n, frozen) for n in own)]
    unsaved = _declared(run.loading.model, "_keys_to_ignore_on_save") if names else ()
    return [name for name in names if not any(f".{name}".endswith(f".{own}") for own in unsaved)]


def _writes(run: DryRun, replacing: bool) -> dict[Memory, list[View]]:
    writes: dict[Memory, list[View]] = defaultdict(list)
    for step in run.trace.steps:
        for area in step.writes if step.replaces or not replacing else ():
            if area.memory.kind is MemoryKind.MODEL and not area.view.empty:
                writes[area.memory].append(area.bytes)
    return writes


def _check_parameters(run: DryRun, unused: Sequence[str]) -> None:
    writes, found, partly = _writes(run, replacing=True), [], []
    for area, names in run.parameters().items():
        whole, parts = area.bytes, writes[area.memory]
        real = next(filter(None, map(run.loading.unpadded.get, names)), None)
        if whole in parts or (real and padding.fills_all_but_padding(area, real, parts)):
            continue
        missing = unfilled(whole, parts)
        if not missing:
            continue
        if missing < unfilled(whole, []):
            if not real and _only_padding_is_left(area, parts):
                continue
            partly.append(names[0])
        found.append(names)
    if stale := _unfrozen(run, found):
        quantised = any(is_quantised(area.dtype) for area in run.parameters())
        scales = quantised and any(map(_SCALE.search, stale))
        raise messages.incomplete(stale, partly, unused, scales)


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


def _buffers(run: DryRun) -> dict[Area, list[str]]:
    """Return each buffer that a checkpoint must have, with all its names."""
    saved, names = saved_buffers(run.loading.model), defaultdict(list)
    for name, area, _ in run.model_tensors:
        # Batch norm's counter has no part in its output.
        if name in saved and not area.view.empty and not name.endswith("num_batches_tracked"):
            names[area].append(name)
    optional = _declared(run.loading.model, "_keys_to_ignore_on_load_missing") if names else ()
    return {a: own for a, own in names.items() if not any(re.search(p, own[0]) for p in optional)}


def _stale_buffers(run: DryRun) -> Iterator[list[str]]:
    buffers = _buffers(run)
    writes = _writes(run, replacing=False) if buffers else {}
    for area, names in buffers.items():
        parts = writes[area.memory]
        if not parts or (unfilled(area.bytes, parts) and not _only_padding_is_left(area, parts)):
            yield names


def _stale_extras(run: DryRun, used: Collection[str]) -> Iterator[list[str]]:
    """Find what a checkpoint would have, or a quantised weight needs, outside the usual places."""
    if run.changed and not run.loading.default:
        return  # The loader makes objects of its own, which may hold them.
    for path, module in run.loading.model.named_modules():
        if not any(_is_written(run, own) for own in module._parameters.values()):
            continue
        for key, tensor in _extras(module, attributes=run.loading.default).items():
            name = f"{path}.{key}" if path else key
            if tensor.numel() and name not in used and not _is_written(run, tensor):
                yield [name]


def _is_written(run: DryRun, tensor: Tensor | None) -> bool:
    if tensor is None or not is_plain(tensor):
        return False
    memory = run.trace.model.get(tensor.untyped_storage()._cdata)
    return memory is not None and memory.written


def _extras(module: nn.Module, attributes: bool) -> dict[str, Tensor]:
    """With `attributes`, the module's own count. An engine may derive those after its load."""
    found: dict[str, Any] = {}
    if type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
        with suppress(Exception):  # A model that cannot be saved has no checkpoint to go by.
            module._save_to_state_dict(found, "", keep_vars=True)
    for name, weight in module._parameters.items():
        if weight is not None and is_quantised(weight.dtype):
            beside = {f"{name}.{key}": value for key, value in vars(weight).items()}
            beside |= vars(module) if attributes else {}
            found |= {key: value for key, value in beside.items() if _SCALE.search(key)}
    usual = {name for name, _ in (*module._parameters.items(), *module._buffers.items())}
    usual.add("_extra_state")
    return {k: v for k, v in found.items() if k not in usual and isinstance(v, Tensor)}

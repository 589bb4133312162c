"""Finds where `from_pretrained` would put each published tensor in a transformers model.

A model may hold its tensors under other names than its checkpoint, or regrouped, as experts are.
transformers' own conversion runs on placeholders, and its trace shows which elements go where.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.inference.capture import placeholder
from kuberefit.inference.capture.names import unwrapped
from kuberefit.inference.capture.trace import Flow, Trace, flows
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.views import Lattice, View, place


class Placement(NamedTuple):
    """What becomes of one published tensor. The names are the model's own."""

    # The tensors that are copies of it.
    copies: list[str]
    # Elements of the model's tensors, each paired with its place in the published one.
    parts: list[tuple[str, Lattice]]
    # Why it cannot be loaded, if so.
    fault: str = ""


def is_pretrained(module: object) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def placements(model: Any, state: Mapping[str, Tensor], catalog: Catalog) -> dict[str, Placement]:
    """Place the published tensors. Use `state` for the model's, as state_dict() may disturb it."""
    names = [*catalog.tensors, *catalog.aliases]
    try:
        from transformers import core_model_loading
    except ImportError:  # Before transformers 5, a checkpoint's names differ only in their prefix.
        found = {name: Placement([_prefixed(model, state, name)], []) for name in names}
    else:
        with torch.inference_mode(False), torch.no_grad():
            found = _Conversion(core_model_loading, model, state, catalog).placements(names)
    _fill_an_untied_head(model, state, catalog, found)
    return found


def as_loaded(model: Any) -> Any:
    """Copy a model's modules with the classes that they had before FSDP2 replaced them.

    transformers takes FSDP2's classes for a user's own code, and converts no names for those.
    """
    kind = type(model)
    if hasattr(kind, "_get_fsdp_state"):
        kind = next(base for base in kind.__mro__ if not hasattr(base, "_get_fsdp_state"))
    elif not any(hasattr(type(m), "_get_fsdp_state") and is_pretrained(m) for m in model.modules()):
        return model
    copied = object.__new__(kind)
    children = {k: None if each is None else as_loaded(each) for k, each in model._modules.items()}
    vars(copied).update(vars(model), _modules=children)
    return copied


def _prefixed(model: Any, state: Mapping[str, Tensor], name: str) -> str:
    prefix, name = f"{model.base_model_prefix}.", unwrapped(name)
    return next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in state), name)


class _Conversion:
    """Follows the steps of transformers' `convert_and_load_state_dict_in_model`."""

    def __init__(
        self, loading: Any, model: Any, state: Mapping[str, Tensor], catalog: Catalog
    ) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._loading, self._state, self._catalog = loading, state, catalog
        self._model = as_loaded(model)
        usual = get_model_conversion_mapping(self._model)
        # Those of a key_mapping= or a quantiser, which from_pretrained has noted.
        known, noted = set(map(repr, usual)), getattr(model, "_weight_conversions", None) or ()
        transforms = [copy.deepcopy(each) for each in noted if repr(each) not in known] + usual
        self._renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]

    def placements(self, names: list[str]) -> dict[str, Placement]:
        if not self._catalog.config and self._is_a_state_dict(set(map(unwrapped, names))):
            self._renamings, self._converters = [], []
        found: dict[str, Placement] = {}
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for name in sorted(names, key=self._loading.dot_natural_key):
            own, pattern = self._rename(unwrapped(name))
            if own in self._state and pattern is not None:
                groups[own][name] = pattern
            elif own in self._state:
                found[name] = Placement([own], [])
        failed: dict[str, str] = {}
        for own, group in groups.items():
            try:
                found |= self._convert(own, group)
            except Exception as error:  # A conversion is any code, and these may be any tensors.
                failed |= dict.fromkeys(group, f"transformers cannot make {own} of it: {error}")
        saved = self._saved() if failed else {}
        return found | {name: self._alone(name, saved, fault) for name, fault in failed.items()}

    def _rename(self, name: str) -> tuple[str, str | None]:
        rename, prefix = self._loading.rename_source_key, self._model.base_model_prefix
        own, pattern = rename(name, self._renamings, self._converters, prefix, self._state)
        if own not in self._state:
            return _prefixed(self._model, self._state, name), None
        return own, pattern

    def _convert(self, own: str, group: Mapping[str, str]) -> dict[str, Placement]:
        """Place the published tensors that one converter takes together, each by its pattern."""
        first, trace = next(iter(group.values())), Trace()
        converter = copy.deepcopy([c for c in self._converters if first in c.source_patterns][-1])
        for name, pattern in group.items():
            dtype, shape = self._catalog.tensors[self._catalog.aliases.get(name, name)]
            source = placeholder.source(trace, name, shape, getattr(torch, dtype))
            converter.add_tensor(own, name, pattern, source)
        found = {name: Placement([], []) for name in group}
        results = converter.convert(own, model=self._model, config=self._model.config)
        for target, result in results.items():
            made = result[0] if isinstance(result, list) else result
            if target not in self._state:
                raise ValueError(f"the engine has no {target}")
            if made.shape != (shape := tuple(self._state[target].shape)):
                raise ValueError(f"that gives {list(made.shape)}, and the engine has {list(shape)}")
            for flow in _flows(made):
                lattices = _lattices(flow.target, shape, flow.source.view)
                found[flow.name].parts.extend((target, lattice) for lattice in lattices)
        return found

    def _alone(self, name: str, saved: Mapping[str, Tensor], fault: str) -> Placement:
        """Place a tensor without the rest of its group, by the way back to the checkpoint."""
        shape = self._catalog.tensors[self._catalog.aliases.get(name, name)].shape
        if (bare := unwrapped(name)) in saved and saved[bare].shape == shape:
            try:
                return Placement([], list(_parts_of(saved[bare])))
            except ValueError:
                pass
        if bare in self._state and self._state[bare].shape == shape:
            return Placement([bare], [])
        return Placement([], [], fault)

    def _is_a_state_dict(self, published: set[str]) -> bool:
        """Whether the names are the model's own rather than its checkpoint's.

        One name may mean one layout in the checkpoint and another in the model, so the names that
        only one of them has must tell. A tied head can have either's.
        """
        saved, own = self._saved().keys() if self._converters else set(), self._state.keys()
        return bool(saved) and len(published & (saved - own)) < len(published & (own - saved))

    def _saved(self) -> dict[str, Tensor]:
        """Return placeholders for what `save_pretrained` would write, if it can."""
        trace, model = Trace(), copy.copy(self._model)
        vars(model).pop("_weight_conversions", None)
        state = self._state.items()
        own = {n: placeholder.source(trace, n, tuple(t.shape), t.dtype) for n, t in state}
        try:
            return dict(self._loading.revert_weight_conversion(model, own))
        except Exception:  # Not every conversion has a reverse.
            return {}


def _flows(tensor: Tensor) -> list[Flow]:
    """Find which elements of the sources make up a tensor. Raises ValueError if it is computed."""
    traced = isinstance(tensor, placeholder.Placeholder)
    found = flows(tensor._area, View.dense(tuple(tensor.shape))) if traced else None  # type: ignore[attr-defined]
    if not found or any(f.casts or f.source.dtype != f.source.memory.dtype for f in found):
        raise ValueError("it computes that, where a refit can only copy. Pass load= to Receiver")
    return found


def _lattices(view: View, shape: tuple[int, ...], paired: View) -> list[Lattice]:
    if (lattices := place(view, shape, paired)) is None:
        raise ValueError("it scatters the elements too far. Pass load= to Receiver")
    return lattices


def _parts_of(saved: Tensor) -> Iterator[tuple[str, Lattice]]:
    for flow in _flows(saved):
        lattices = _lattices(flow.source.view, flow.source.memory.shape, flow.target)
        yield from ((flow.name, lattice) for lattice in lattices)


def _fill_an_untied_head(
    model: Any, state: Mapping[str, Tensor], catalog: Catalog, found: dict[str, Placement]
) -> None:
    """Copy the embedding into a head of its own, if the checkpoint ties them and so has no head."""
    default = getattr(type(model.config), "tie_word_embeddings", False)
    if not catalog.config or not json.loads(catalog.config).get("tie_word_embeddings", default):
        return
    try:
        layers: list[nn.Module] = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return
    table, head = (getattr(layer, "weight", None) for layer in layers)
    tables, heads = ({name for name, t in state.items() if t is each} for each in (table, head))
    copied = {own: each for each in found.values() for own in each.copies}
    if heads and heads.isdisjoint(tables | copied.keys()) and tables & copied.keys():
        copied[min(tables & copied.keys())].copies.append(min(heads))

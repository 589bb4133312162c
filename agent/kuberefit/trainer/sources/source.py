"""Reads a rank's weights at each publish, and returns them as pieces of full tensors.

The geometry is costly, so two caches skip it: a fingerprint, when no tensor has moved, and a
reading's signature, when only addresses have. A stale hit would publish wrong bytes. So each cache
is cleared before the work that may raise, and is set only once that has succeeded.
"""

from __future__ import annotations

from collections import ChainMap, OrderedDict, UserDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.names import WRAPPER
from kuberefit.store.base_samples import base_of
from kuberefit.store.checkpoints import TOKEN_TABLE
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import ITEM_SIZES, Catalog, Sample, TensorSpec
from kuberefit.trainer.sources import bridge, megatron, pretrained, wrappers
from kuberefit.trainer.sources.adapter import ModelAdapter, given_configuration
from kuberefit.trainer.sources.extra_state import ExtraStates
from kuberefit.trainer.sources.fingerprint import StateDictCache, WeightsFingerprint
from kuberefit.trainer.sources.layout import LocalParts, Part, Values, require_rows, unpadded
from kuberefit.trainer.sources.reading import CopiedReading, Reading
from kuberefit.trainer.sources.tracing import Conversion, trace
from kuberefit.trainer.sources.tracing import Convert as Convert

if TYPE_CHECKING:
    from kuberefit.trainer.formats.blocks import Encoding
    from kuberefit.trainer.formats.function import FormatFunction

Weights = (
    nn.Module
    | Sequence[nn.Module]
    | Mapping[str, Any]
    | bridge.BridgedModel
    | Callable[[], Mapping[str, Any] | Iterable[tuple[str, Any]]]
)
WireDtype = torch.dtype | Callable[[str], torch.dtype | None] | None

_PLAIN_LOOKUPS = {kind.__getitem__ for kind in (dict, OrderedDict, UserDict, ChainMap)}
# A mapping does not say which of its tensors are buffers, but those of torch's norms have names.
_NORM_BUFFERS = {"running_mean", "running_var", "num_batches_tracked"}


class Piece(NamedTuple):
    """Holds this rank's values for one box of a published tensor."""

    name: str
    box: Box
    tensor: Tensor
    # Set if `tensor` is sent as block-FP8 codes: the scale of each block that the box touches.
    # Where one is 0, the publish pass finds it and writes it here.
    scales: Tensor | None = None
    # Set if `tensor` is sent as codes of any format, whose scales are all known.
    encoding: Encoding | None = None


class LocalShards:
    """A rank's weights at one moment.

    Two with the same `place` object have their pieces in the same memory and form, so a caller who
    knows that place need not ask for the pieces, which takes long for many tensors.
    """

    def __init__(self, catalog: Catalog, place: object, find: Callable[[], list[Piece]]) -> None:
        self.catalog, self.place, self._find = catalog, place, find

    @cached_property
    def pieces(self) -> list[Piece]:
        return self._find()


class Held(NamedTuple):
    """The tensors that are read in place of a reading's local ones, by the same numbers."""

    tensors: Mapping[int, Tensor]
    # Whether those of them that are copies lie elsewhere than the last time.
    moved: bool = False


Hold = Callable[[Mapping[int, Tensor]], Held]


class _Given(NamedTuple):
    """The weights as they were handed over, and their framework's conversion to a checkpoint's."""

    names: list[str]
    values: list[Any]
    convert: Convert | None = None
    # Set if their framework says where they lie.
    read: Callable[[], Reading] | None = None

    @classmethod
    def of(cls, weights: Mapping[str, Any], convert: Convert | None = None) -> _Given:
        return cls(list(weights), list(weights.values()), convert)

    def reading(self) -> Reading:
        return self.read() if self.read else Reading(zip(self.names, self.values, strict=True))


class Source:
    """Reads the tensors afresh each time, and works out their geometry only when it changes.

    With `files`, its catalog also has a transformers model's small files. One rank's is enough.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        dtype: WireDtype = None,
        convert: Convert | None = None,
        quantize: FormatFunction | None = None,
        vocab_size: int | None = None,
        adapter: object = None,
        files: bool = False,
    ) -> None:
        if bridge.is_bridge(convert):
            weights, convert = bridge.BridgedModel(convert, weights), None
        elif convert is None and adapter is None:
            weights = bridge.bridged(weights) or weights
        known = isinstance(weights, Mapping | bridge.BridgedModel)
        if not (known or callable(weights) or megatron.chunks(weights)):
            raise TypeError(
                "weights is read afresh at each publish, so pass a module, a mapping or a "
                f"function that returns them, not a {type(weights).__name__}."
            )
        self._weights, self._dtype, self._convert = weights, dtype, convert
        self._quantize, self._vocab_size, self._files = quantize, vocab_size, files
        self._adapter = ModelAdapter(weights, adapter) if isinstance(adapter, str) else None
        # The adapter's configuration, if the weights are one.
        self._configuration = ""
        self._base: Mapping[str, Sample] = {}
        if adapter is not None and self._adapter is None:
            if isinstance(weights, nn.Module):
                raise TypeError(f"For a model, adapter must be a name, not {adapter!r:.80}.")
            self._configuration = given_configuration(adapter)
        # Whether `convert` adds a PEFT model's adapters to its weights. None until that is known.
        self._convert_merges: bool | None = None if convert else False
        self._signature: object = None
        # The user's functions and their trace. Those of frameworks depend only on the config.
        self._traced: tuple[Convert, Conversion] | None = None
        self._extra_states = ExtraStates()
        self._catalog, self._settings = Catalog({}), ""
        self._parts: list[tuple[str, Part]] = []
        # By published name, the given names that reach it.
        self._origins: Mapping[str, frozenset[str]] = {}
        # The parts from which the user's format is made.
        self._quantised: list[tuple[str, Part]] = []
        self._fingerprint: WeightsFingerprint | None = None
        self._state_dict: StateDictCache | None = None

    @property
    def modules(self) -> list[nn.Module]:
        """The modules that the weights are, or whose method they are."""
        if isinstance(self._weights, bridge.BridgedModel):
            return self._weights.modules
        owner = getattr(self._weights, "__self__", self._weights)
        owners = owner if isinstance(owner, list | tuple) else [owner]
        return [each for each in owners if isinstance(each, nn.Module)]

    @torch.no_grad()
    def read(self, hold: Hold | None = None) -> LocalShards:
        """Read the weights. With `hold`, the result stays valid while the trainer runs on."""
        if (settings := pretrained.settings(self._weights)) != self._settings:
            self._catalog, self._settings = Catalog({}), settings
            self._signature = self._fingerprint = None
        shards = self._read(self._given(), hold)
        self._extra_states.check()
        return shards

    def close(self) -> None:
        if self._adapter:
            self._adapter.close()

    def _read(self, given: _Given | Reading, hold: Hold | None) -> LocalShards:
        if self._traced and not self._traced[1].repeats(self._traced[0]):
            self._signature = self._fingerprint = self._traced = None
        if isinstance(given, Reading):
            return self._local_shards(given, given.locals, None, None)
        reading = cache(given.reading)
        held = hold(reading().locals) if hold else None
        if held and held.moved:
            self._fingerprint = None

        def tensors() -> Mapping[int, Tensor]:
            return held.tensors if held else reading().locals

        if self._fingerprint and self._fingerprint.matches(given.names, given.values):
            find = partial(_pieces, self._parts, self._origins)
            return LocalShards(self._catalog, self._fingerprint, lambda: find(tensors()))
        return self._local_shards(
            reading(), tensors(), given.convert, WeightsFingerprint.at(given.names, given.values)
        )

    def _local_shards(
        self,
        reading: Reading,
        tensors: Mapping[int, Tensor],
        default: Convert | None,
        fingerprint: WeightsFingerprint | None,
    ) -> LocalShards:
        self._fingerprint = None
        if reading.signature != self._signature:
            self._signature = self._traced = None
            layouts = wrappers.plain_names(reading.layouts())
            convert = self._convert or default
            if self._quantize:
                convert = partial(self._in_own_format, self._quantize, convert)
            traced = trace(convert, layouts) if convert else Conversion.identity(layouts)
            if dropped := wrappers.lora_names(layouts.keys() - traced.used):
                raise UnsupportedReshard(
                    f"convert leaves out {min(dropped)}, which belongs to a LoRA adapter. Add the "
                    "adapter to its weight, or pass Publisher the PEFT model, which it merges."
                )
            tokens = None if self._quantize else self._vocab_size
            made = self._quantize.made if self._quantize else frozenset[str]()
            read = sorted(frozenset[str]().union(*map(traced.origins.__getitem__, made)))
            self._quantised = [(name, part) for name in read for part in layouts[name].parts]
            self._origins = traced.origins
            sent = unpadded(traced.layouts, tokens) if tokens else traced.layouts
            self._arrange(sent, self._buffers(reading, traced), made)
            if isinstance(self._weights, nn.Module) and not self._adapter:
                self._extra_states.find(self._weights)
            if traced.repeatable:
                self._signature = reading.signature
                own = self._convert or self._quantize
                self._traced = (convert, traced) if convert and own else None
        views = all(isinstance(part.local, int) and not part.casts for _, part in self._parts)
        self._fingerprint = fingerprint if views and self._signature else None
        if self._quantize:
            values = Values(tensors)
            self._quantize.check((name, values[part]) for name, part in self._quantised)
        pieces = _pieces(self._parts, self._origins, tensors)
        return LocalShards(self._catalog, self._fingerprint or object(), lambda: pieces)

    def _in_own_format(
        self, quantize: FormatFunction, convert: Convert | None, given: dict[str, Tensor]
    ) -> Mapping[str, Tensor]:
        tensors = dict(convert(given)) if convert else given
        if tokens := self._vocab_size:
            for name in filter(TOKEN_TABLE.search, list(tensors)):
                require_rows(name, tuple(tensors[name].shape), tokens)
                tensors[name] = tensors[name][:tokens]
        return quantize.apply(tensors, self._wire_dtype)

    def _buffers(self, reading: Reading, traced: Conversion) -> set[str]:
        """Find the published names that are made of buffers alone."""
        found = reading.names_in(buffer for module in self.modules for buffer in module.buffers())
        given = {WRAPPER.sub("", name) for name in found}
        given.update(name for name in traced.used if name.rpartition(".")[2] in _NORM_BUFFERS)
        return {name for name, origins in traced.origins.items() if origins and origins <= given}

    def _given(self) -> _Given | Reading:
        """Ask for the weights. What may reuse its tensors is copied as it goes."""
        weights: Any = self._weights
        if self._adapter:
            tensors = self._adapter.tensors()
            configuration, base = self._adapter.configuration, self._adapter.base()
            if configuration != self._configuration or base is not self._base:
                self._configuration, self._base = configuration, base
                self._signature = self._fingerprint = None  # Else the catalog would keep the old.
            return _Given.of(tensors)
        if isinstance(weights, bridge.BridgedModel):
            local = weights.weights()
            return _Given.of(local)._replace(read=partial(weights.reading, local))
        if chunks := megatron.chunks(weights):
            return _Given.of(megatron.shards(chunks), megatron.converter(chunks[0]))
        if isinstance(weights, nn.Module):
            return self._of_module(weights)
        named = _with_parameters(weights) if callable(weights) else weights
        if isinstance(named, Mapping):
            return _Given.of(named) if _is_stable(named) else CopiedReading(named.items())
        if not isinstance(named, Iterable):
            raise UnsupportedReshard(
                f"The weights' function must return a mapping or pairs, not {type(named).__name__}."
            )
        stable = getattr(weights, "__func__", None) is nn.Module.named_parameters
        if not (stable or _is_stable(named)):
            return CopiedReading(named)
        pairs = list(named)
        return _Given([name for name, _ in pairs], [value for _, value in pairs])

    def _of_module(self, wrapped: nn.Module) -> _Given:
        model = wrappers.innermost(wrapped)
        if self._state_dict and (values := self._state_dict.values(model)) is not None:
            return _Given(self._state_dict.names, values, pretrained.converter(model))
        state = wrappers.ModuleState(wrapped)
        if state.has_adapters and self._convert_merges is None:
            self._convert_merges = self._takes_adapters(state)
        tensors = state.as_it_is() if self._convert_merges else state.merged()
        self._state_dict = StateDictCache.of(model, tensors) if state.is_bare else None
        return _Given.of(tensors, pretrained.converter(model))

    def _takes_adapters(self, state: wrappers.ModuleState) -> bool:
        """Whether `convert` is written for PEFT's own names, and uses up every adapter."""
        assert self._convert is not None
        layouts = wrappers.plain_names(Reading(state.as_it_is().items()).layouts())
        try:
            traced = trace(self._convert, layouts)
        except UnsupportedReshard as error:
            # A name that is missing is the sign of one written for the merged weights.
            if isinstance(error.__cause__, KeyError):
                return False
            raise
        adapters = set(state.adapter_names(layouts))
        return adapters <= traced.used and not wrappers.lora_names(traced.layouts)

    def _arrange(
        self, layouts: Mapping[str, LocalParts], buffers: set[str], uncast: frozenset[str]
    ) -> None:
        tensors: dict[str, TensorSpec] = {}
        aliases: dict[str, str] = {}
        cast_from: dict[str, str] = {}
        firsts: dict[Hashable, str] = {}
        self._parts = []
        for name, layout in layouts.items():
            dtype = layout.dtype if name in uncast else self._wire_dtype(name, layout.dtype)
            spec = TensorSpec(str(dtype).removeprefix("torch."), layout.shape)
            if spec.dtype not in ITEM_SIZES:
                raise UnsupportedReshard(f"{name} cannot be sent as {dtype}.")
            first = firsts.setdefault((spec, layout.parts), name)
            if first == name or 0 in layout.shape:
                tensors[name] = spec
                if dtype != layout.dtype:
                    cast_from[name] = str(layout.dtype).removeprefix("torch.")
                self._parts += ((name, _uncast(part, dtype)) for part in layout.parts)
            elif layout.parts:
                aliases[name] = first
            # Else this rank holds nothing of either and cannot tell whether they are tied. It
            # leaves the name to the ranks that can.
        if self._configuration and not self._adapter and tensors != self._catalog.tensors:
            self._base = base_of(self._configuration, tensors)
        catalog = replace(
            self._catalog,
            tensors=tensors,
            aliases=aliases,
            cast_from=cast_from,
            adapter=self._configuration,
            buffers=frozenset(buffers & tensors.keys()),
            base=self._base,
        )
        if (catalog.key, catalog.buffers) != (self._catalog.key, self._catalog.buffers):
            exported = self._files and not catalog.adapter
            files = pretrained.saved_files(self._weights) if exported else {}
            config = pretrained.saved_config(self._weights)
            self._catalog = replace(catalog, config=config, files=files)

    def _wire_dtype(self, name: str, own: torch.dtype) -> torch.dtype:
        if not own.is_floating_point:
            return own
        dtype = (self._dtype(name) if callable(self._dtype) else self._dtype) or own
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UnsupportedReshard(
                f"dtype= gives {dtype!r} for {name}. Give a floating dtype, such as torch.bfloat16."
            )
        return dtype


def _pieces(
    parts: Sequence[tuple[str, Part]],
    origins: Mapping[str, frozenset[str]],
    tensors: Mapping[int, Tensor],
) -> list[Piece]:
    pieces, values, last = [], Values(tensors), frozenset[str]()
    for name, part in parts:
        # What was computed on the way to other tensors' results need not be kept.
        if not isinstance(part.local, int) and origins[name]:
            if last.isdisjoint(origins[name]):
                values = Values(tensors)
            last = origins[name]
        pieces.append(Piece(name, part.box, values[part]))
    return pieces


def _is_stable(named: object) -> bool:
    """Tell whether these weights just hold their tensors. Others may make each in one buffer."""
    if isinstance(named, Mapping):
        return type(named).__getitem__ in _PLAIN_LOOKUPS
    return isinstance(named, list | tuple | type({}.items()))


def _with_parameters(function: Any) -> Any:
    """Call the weights' function. A state dict keeps its parameters, which have shards' marks."""
    if getattr(function, "__func__", None) is nn.Module.state_dict:
        modules = function.__self__.modules()
        if not any(module._state_dict_hooks for module in modules):
            return function(keep_vars=True)
    return function()


def _uncast(part: Part, wire: torch.dtype) -> Part:
    """Drop a last cast to the wire's dtype, which the copy into the snapshot makes for free."""
    return part._replace(casts=part.casts[:-1]) if part.casts[-1:] == (wire,) else part

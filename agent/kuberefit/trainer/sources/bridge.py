"""Reads a Megatron model through Megatron-Bridge's own export, with no collective on a weight.

The export runs once, on placeholders, for this pipeline stage alone. Where it gathers, a rank gets
its own placeholder back, and empty ones for the others. So the trace says where in the checkpoint
each local tensor lies.

While it runs, every tensor of the model is replaced by a placeholder. Any real tensor that takes
part is therefore a constant, such as an index, and the trace holds until the model changes.
Weights whose mapping cannot be traced go through the real export at each publish.
"""

from __future__ import annotations

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kuberefit.errors import UnsupportedReshard
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.tensors import is_plain_memory
from kuberefit.tiles.views import dense_strides
from kuberefit.trainer.sources import megatron, wrappers
from kuberefit.trainer.sources.layout import LocalParts, Part
from kuberefit.trainer.sources.reading import Reading
from kuberefit.trainer.sources.shard import Shard, part_of
from kuberefit.trainer.sources.tracing import Conversion, SourcePlaceholder, trace

log = logging.getLogger(__name__)

_MAPPINGS = "megatron.bridge.models.conversion.param_mapping"
# The trace calls private parts of Bridge, which older releases may lack.
_OLDEST = (0, 8)


def is_bridge(convert: object) -> bool:
    return "AutoBridge" in wrappers.lineage(convert)


def has_adapters(models: Sequence[nn.Module]) -> bool:
    return any(".adapter." in name for model in models for name, _ in model.named_parameters())


def _is_new_enough() -> bool:
    return Version(sys.modules["megatron.bridge"].__version__).release >= _OLDEST


def can_trace(bridge: object, weights: object) -> bool:
    """Tell whether a framework's model can go out as shards, in place of its bridge's export."""
    plain = is_bridge(bridge) and getattr(bridge, "export_weight_dtype", None) != "fp8"
    return plain and _is_new_enough() and not has_adapters(megatron.chunks(weights))


def bridged(weights: object) -> BridgedModel | None:
    """Find the bridge of a model that Megatron-Bridge has built from a checkpoint."""
    models, package = megatron.chunks(weights), sys.modules.get("megatron.bridge")
    config = getattr(models[0], "config", None) if models else None
    checkpoint = getattr(config, "hf_model_id", None)
    if not (package and checkpoint) or has_adapters(models) or not _is_new_enough():
        return None
    options = {
        "revision": getattr(config, "hf_model_revision", None),
        "text_only": getattr(config, "hf_model_text_only", None),
    }
    try:
        options = {name: value for name, value in options.items() if value}
        bridge = package.AutoBridge.from_hf_pretrained(checkpoint, **options)
        bridge.hf_pretrained.state.source.get_all_keys()
    except Exception as error:  # Bridge passes on whatever transformers and the hub raise.
        log.warning(
            "The model is published under the names of Llama and Qwen, because Megatron-Bridge "
            "cannot open %s. For another family, pass Publisher your bridge as convert=. %s",
            checkpoint,
            error,
        )
        return None
    return BridgedModel(bridge, weights)


class _Slot(NamedTuple):
    """A place in which a module keeps a tensor."""

    holder: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.holder[self.key]
        return tensor


class BridgedModel:
    """A model, or its virtual stages, with its `AutoBridge`. All its ranks must read it alike."""

    def __init__(self, bridge: Any, weights: object) -> None:
        self._bridge, self.modules = bridge, megatron.chunks(weights)
        if not self.modules:
            raise TypeError("With a bridge as convert, weights must be the Megatron model.")
        if not _is_new_enough():
            raise UnsupportedReshard(
                "A bridge as convert needs Megatron-Bridge 0.8 or later. With an older one, pass "
                "Publisher a function that calls export_hf_weights."
            )
        # The parameters for which the rest has been worked out.
        self._names: list[str] = []
        # This stage's conversion tasks, by their names with no numbers.
        self._traced: dict[str, list[Any]] = {}
        self._gathered: dict[str, list[Any]] = {}
        # The slots that the traced tasks read, and the slot of each task's weight.
        self._slots: dict[str, _Slot] = {}
        self._slot_of: dict[str, _Slot] = {}
        self._traced_names: frozenset[str] = frozenset()
        # This rank's share of each gathered tensor, in host memory.
        self._shares: dict[str, Tensor] = {}

    def weights(self) -> dict[str, Tensor | Shard]:
        """Return the local tensors, and then this rank's share of each that has been gathered."""
        names = [name for model in self.modules for name, _ in model.named_parameters()]
        if names != self._names:
            self._plan()
            self._names = names
        local = {name: slot.tensor.detach() for name, slot in self._slots.items()}
        return {**local, **dict(self._gather())}

    def reading(self, weights: Mapping[str, Tensor | Shard]) -> Reading:
        return _BridgedReading(weights, self._slots, partial(self._trace, self._traced))

    def _plan(self) -> None:
        """Find out which tasks can be traced, and which tensors they read."""
        if has_adapters(self.modules):
            raise UnsupportedReshard(
                "The model has Megatron-Bridge's LoRA adapters, which only its own export merges. "
                "Pass Publisher a function that calls export_hf_weights."
            )
        slots = self._slots = dict(_slots_of(self.modules))
        by_tensor = {id(slot.tensor): slot for slot in slots.values()}
        kinds = defaultdict(list)
        for task in self._own_tasks():
            kinds[re.sub(r"(?<=\.)\d+(?=\.)|\d+$", "*", task.global_param_name)].append(task)
        self._slot_of = {
            task.global_param_name: by_tensor[id(task.param_weight)]
            for tasks in kinds.values()
            for task in tasks
            if id(task.param_weight) in by_tensor
        }
        layouts = {name: _whole(slot.tensor, n) for n, (name, slot) in enumerate(slots.items())}

        def attempt(chosen: Mapping[str, list[Any]]) -> Conversion | str:
            try:
                return self._trace(chosen, layouts)
            except UnsupportedReshard as error:
                return str(error).replace("convert", "Its mapping", 1)

        found = attempt(kinds)
        alone = (
            {kind: attempt({kind: kinds[kind]}) for kind in kinds} if isinstance(found, str) else {}
        )
        reasons = _agreed({k: why for k, why in alone.items() if isinstance(why, str)}, kinds)
        self._traced = {kind: tasks for kind, tasks in kinds.items() if kind not in reasons}
        self._gathered = {kind: kinds[kind] for kind in sorted(reasons)}
        if isinstance(found, str) or reasons:
            found = self._trace(self._traced, layouts)
        self._slots = {name: slot for name, slot in slots.items() if name in found.used}
        self._traced_names, self._shares = frozenset(found.layouts), {}
        for kind in self._gathered:
            log.warning("Each %s is gathered at every publish. %s", kind, reasons[kind])

    def _own_tasks(self) -> Iterator[Any]:
        """Yield this stage's tasks, but for the copy of the embedding that predicts more tokens."""
        family = self._bridge._model_bridge
        is_copy = family._should_skip_mtp_duplicate_embedding_export
        for task in family.build_conversion_tasks(self._bridge.hf_pretrained, self.modules):
            held = task and task.param_weight is not None
            if held and not is_copy(task.global_param_name, self.modules[task.vp_stage or 0]):
                yield task

    def _trace(
        self, kinds: Mapping[str, list[Any]], layouts: Mapping[str, LocalParts]
    ) -> Conversion:
        def convert(placeholders: dict[str, Tensor]) -> dict[str, Tensor]:
            with ExitStack() as swaps:
                for name, placeholder in placeholders.items():
                    holder, key = self._slots[name]
                    # Mappings read Megatron's marks, such as `partition_dim`.
                    vars(placeholder).update(vars(holder[key]) | vars(placeholder))
                    swaps.callback(holder.__setitem__, key, holder[key])
                    holder[key] = placeholder
                tasks = [task for own in kinds.values() for task in own]
                for task in tasks:
                    self._require_plain(task)
                with _NoCollectives():
                    return dict(self._export(tasks))

        return trace(convert, layouts)

    def _require_plain(self, task: Any) -> None:
        beside = task.megatron_module._parameters.values() if task.megatron_module else ()
        odd = (each for each in beside if not isinstance(each, SourcePlaceholder | None))
        if task.global_param_name not in self._slot_of or not all(map(is_plain_memory, odd)):
            raise UnsupportedReshard("It is no plain parameter or buffer of its module.")

    def _export(self, tasks: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
        """Run Bridge's export on what the tasks' modules hold now, as if this stage were all."""
        current = [
            replace(task, param_weight=slot.tensor)
            if (slot := self._slot_of.get(task.global_param_name))
            else task
            for task in tasks
        ]
        with _one_stage():
            yield from self._bridge.export_hf_weights(
                self.modules,
                cpu=False,
                show_progress=False,
                conversion_tasks=current,
                merge_adapter_weights=False,
            )

    def _gather(self) -> Iterator[tuple[str, Tensor | Shard]]:
        """Gather one tensor at a time, and keep only this rank's share of it."""
        for tasks in self._gathered.values():
            index, count = 0, 1
            for group in _groups(tasks[0].mapping):
                index, count = index * group.size() + group.rank(), count * group.size()
            for name, whole in self._export(tasks):
                if name not in self._traced_names:
                    yield name, self._kept(name, part_of(whole, index, count))
                del whole

    def _kept(self, name: str, part: Tensor | Shard) -> Tensor | Shard:
        """Copy a share to where the last one was, so that its geometry stays known."""
        values = part.tensor if isinstance(part, Shard) else part
        kept = self._shares.get(name)
        if kept is None or (kept.shape, kept.dtype) != (values.shape, values.dtype):
            with torch.inference_mode(False):
                kept = self._shares[name] = torch.empty_like(values, device="cpu").contiguous()
        kept.copy_(values)
        return Shard(kept, part.offset, part.shape) if isinstance(part, Shard) else kept


class _BridgedReading(Reading):
    """A reading whose layouts are those of the checkpoint's tensors."""

    def __init__(
        self,
        weights: Mapping[str, Tensor | Shard],
        slots: Mapping[str, _Slot],
        convert: Callable[[Mapping[str, LocalParts]], Conversion],
    ) -> None:
        super().__init__(weights.items())
        self._slots, self._convert = slots, convert
        self._origins: Mapping[str, frozenset[str]] = {}

    def layouts(self) -> dict[str, LocalParts]:
        given = super().layouts()
        traced = self._convert({name: given.pop(name) for name in self._slots})
        self._origins = traced.origins
        return traced.layouts | given

    def names_in(self, tensors: Iterable[Tensor]) -> set[str]:
        local = super().names_in(tensors)
        return {name for name, origins in self._origins.items() if origins and origins <= local}


def _slots_of(models: Sequence[nn.Module]) -> Iterator[tuple[str, _Slot]]:
    """Yield every plain tensor that the modules hold, under a name that no checkpoint has."""
    for chunk, model in enumerate(models):
        for path, module in model.named_modules():
            for holder in (module._parameters, module._buffers, vars(module)):
                for key, value in holder.items():
                    plain = isinstance(value, Tensor) and is_plain_memory(value)
                    if plain and value.layout == torch.strided:
                        yield f"{path}.{key} of chunk {chunk}", _Slot(holder, key)


def _whole(tensor: Tensor, number: int) -> LocalParts:
    shape = tuple(tensor.shape)
    parts = (Part(Box.whole(shape), number, 0, dense_strides(shape)),)
    return LocalParts(tensor.dtype, shape, parts if tensor.numel() else ())


def _groups(mapping: Any) -> list[Any]:
    """List the process groups over which a mapping gathers."""
    groups = [mapping.tp_group, mapping.ep_group if mapping.is_expert else None]
    return [group for group in groups if group is not None and group.size() > 1]


def _agreed(reasons: dict[str, str], kinds: Mapping[str, list[Any]]) -> dict[str, str]:
    """Add the kinds that another rank cannot trace, since it needs this one for their gathers."""
    agreed: dict[str, str] = {}
    for experts in (False, True):
        alike = {
            k: own[0].mapping for k, own in kinds.items() if own[0].mapping.is_expert == experts
        }
        found = {kind: reasons[kind] for kind in alike.keys() & reasons.keys()}
        for group in _groups(next(iter(alike.values()))) if alike else ():
            everyone: list[Any] = [None] * group.size()
            dist.all_gather_object(everyone, found, group=group)
            found = {kind: why for theirs in everyone for kind, why in theirs.items()}
        agreed |= found
    return agreed


@contextmanager
def _one_stage() -> Iterator[None]:
    """Keep the mappings from sending this stage's weights to the others."""
    mappings = sys.modules[_MAPPINGS].MegatronParamMapping
    own, mappings.pp_size = mappings.pp_size, 1
    try:
        yield
    finally:
        mappings.pp_size = own


class _NoCollectives(TorchFunctionMode):
    """Answers an all-gather of placeholders with what this rank holds, and refuses the others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty_like and isinstance(args[0], SourcePlaceholder) and not kwargs:
            return args[0].held_elsewhere()
        if func is dist.all_gather and not kwargs.get("async_op"):
            gathered, own = args
            rooms = (isinstance(each, SourcePlaceholder) and each.is_room for each in gathered)
            if isinstance(own, SourcePlaceholder) and all(rooms):
                gathered[dist.get_rank(kwargs.get("group"))] = own.clone()
                return None
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise UnsupportedReshard(f"It calls {func.__name__}.")
        return func(*args, **kwargs)

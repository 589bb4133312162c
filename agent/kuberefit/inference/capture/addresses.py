"""Keeps a model's tensors at their addresses while a loader or a post-load step runs.

Such code may assign where it could have copied, while CUDA graphs point to the old tensor. So the
new values go into the old memory. Where they cannot, the install has failed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.errors import InstallFailed
from kuberefit.inference.capture import messages
from kuberefit.inference.capture.slots import REGISTRIES, TensorSlot, fits, layout_of, slots_in
from kuberefit.inference.capture.trace import is_plain, plain_parts

_CONTAINERS = (dict, list, tuple)


class _Noted(NamedTuple):
    """A slot as it was. `memory` stays where the tensor lay, whatever becomes of the tensor."""

    slot: TensorSlot
    memory: Tensor
    layout: tuple[object, ...]


class Addresses:
    """Notes where a model's tensors lie, and keeps that memory alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        with torch._C.DisableTorchFunction():
            self._noted = [
                _Noted(slot, slot.tensor.data, layout_of(slot.tensor))
                for slot in _reachable(model)
                if not slot.tensor.is_meta
            ]

    def restore(self) -> None:
        """Put back each tensor that has moved, with its new values. Raises if one cannot be."""
        with torch._C.DisableTorchFunction():
            lost = _put_back(self._noted, {slot.name: slot for slot in _reachable(self._model)})
        if lost:
            raise InstallFailed(
                f"Loading has moved {messages.counted(lost, 'tensor')} that cannot be put back: "
                f"{messages.listing(lost)}. A CUDA graph would go on reading the old memory. The "
                "loader must copy into each, or assign it one tensor of the same shape and dtype."
            )

    def abandon(self) -> None:
        """Put the old tensors back in their slots, with whatever values they have."""
        with torch._C.DisableTorchFunction():
            for slot, memory, layout in self._noted:
                if layout_of(slot.tensor) != layout:
                    slot.tensor.data = memory
                if not isinstance(slot.holder, list) or slot.key < len(slot.holder):
                    slot.holder[slot.key] = slot.tensor


@contextmanager
def addresses_kept(model: nn.Module) -> Iterator[None]:
    """On leaving, do what `Addresses.restore` does. After an error, the old tensors are back."""
    addresses = Addresses(model)
    try:
        yield
        addresses.restore()
    except BaseException:
        addresses.abandon()
        raise


def _reachable(model: nn.Module) -> Iterator[TensorSlot]:
    """Yield the plain tensors in modules, in their lists and dicts, and inside other tensors."""
    modules = list(model.named_modules(remove_duplicate=False))
    for slot in slots_in(modules):
        # These come first, so that a tensor's attributes are put back before it is.
        for key, value in vars(slot.tensor).items():
            if isinstance(value, Tensor) and is_plain(value):
                yield TensorSlot(f"{slot.name}.{key}", vars(slot.tensor), key, value, False)
        if is_plain(slot.tensor):
            yield slot
        else:
            for number, part in enumerate(filter(is_plain, plain_parts(slot.tensor))):
                yield TensorSlot(f"{slot.name}[{number}]", {}, number, part, slot.parameter)
    for path, module in modules:
        for name in (state := vars(module)).keys() - REGISTRIES:
            if type(holder := state[name]) in _CONTAINERS and holder:
                yield from _contained(f"{path}.{name}" if path else name, holder)


def _contained(name: str, holder: Any) -> Iterator[TensorSlot]:
    entries = holder.items() if type(holder) is dict else enumerate(holder)
    for key, value in entries:
        if isinstance(value, Tensor) and is_plain(value):
            settable = {} if type(holder) is tuple else holder
            yield TensorSlot(f"{name}[{key!r}]", settable, key, value, False)
        elif value is not None and type(holder) is not dict:
            return  # A long list of something else is not worth the walk.


def _put_back(before: list[_Noted], after: dict[str, TensorSlot]) -> list[str]:
    """Return the names of the tensors whose old memory cannot have their new values."""
    users = Counter(noted.layout[0] for noted in before)
    lost: list[str] = []
    # Each with its new values, if they fit.
    moved: list[tuple[_Noted, TensorSlot, Tensor | None]] = []
    for noted in before:
        now = after.get(noted.slot.name)
        if not noted.memory.numel():
            if now and now.tensor is not noted.slot.tensor and fits(now.tensor, noted.memory):
                _restore(noted, now)
        elif now is None:
            # Only a cache may be dropped.
            lost += [noted.slot.name] * noted.slot.parameter
        elif layout_of(now.tensor) != noted.layout:
            resized = layout_of(noted.memory) != noted.layout
            if resized or now.tensor.is_meta or not fits(now.tensor, noted.memory):
                lost.append(now.name)
                moved.append((noted, now, None))
            else:
                # One tensor may have been given another's memory, or a view of its own.
                shared = now.tensor.untyped_storage()._cdata in users
                moved.append((noted, now, now.tensor.data.clone() if shared else now.tensor.data))
    parameters = {noted.layout[0] for noted in before if noted.slot.parameter}
    for noted, now, values in moved:
        _restore(noted, now)
        # A view of a parameter shows the parameter's values.
        if values is not None and (noted.slot.parameter or noted.layout[0] not in parameters):
            once = tuple(slice(None if stride else 1) for stride in noted.memory.stride())
            with torch.inference_mode():
                noted.memory[once].copy_(values[once])
    for noted, now, values in moved:
        if values is not None and users[noted.layout[0]] > 1 and _differ(noted.memory, values):
            lost.append(now.name)
    return lost


def _restore(noted: _Noted, now: TensorSlot) -> None:
    # A tuple, or a tensor that wraps others, cannot be given the old one back.
    if not len(now.holder):
        now.tensor.data = noted.memory
        return
    original = noted.slot.tensor
    original.data = noted.memory
    # A quantised weight may have its scales as attributes.
    vars(original).update(vars(now.tensor))
    now.holder[now.key] = original


def _differ(first: Tensor, second: Tensor) -> bool:
    both = (first, second.to(first.device))
    dense = (tensor.clone(memory_format=torch.contiguous_format) for tensor in both)
    return not torch.equal(*(tensor.view(-1).view(torch.uint8) for tensor in dense))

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


class Noted(NamedTuple):
    """A slot as it was. `memory` stays where the tensor lay, whatever becomes of the tensor."""

    slot: TensorSlot
    memory: Tensor
    layout: tuple[object, ...]

    @classmethod
    def of(cls, slot: TensorSlot) -> "Noted":
        return cls(slot, slot.tensor.data, layout_of(slot.tensor))


class Places:
    """Remembers which of a model's attributes hold tensors, since finding them takes longest.

    It keeps no tensor alive, and searches again once the model has a new module or attribute.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.search()

    def search(self) -> None:
        modules = list(self.model.named_modules(remove_duplicate=False))
        self._slots = [(s.name, s.holder, s.key, s.parameter) for s in slots_in(modules)]
        self._holders: list[dict[str, Any]] = [
            holder for _, m in modules for holder in (m._parameters, m._buffers, vars(m))
        ]
        self._modules = list(self.model.modules())
        self._size = sum(map(len, self._holders))
        self._unset = [(h, key) for h in self._holders for key, value in h.items() if value is None]
        self._containers = [
            (f"{path}.{key}" if path else key, vars(module), key)
            for path, module in modules
            for key, value in vars(module).items()
            if type(value) in _CONTAINERS and key not in REGISTRIES and _may_hold_tensors(value)
        ]

    def refresh(self) -> None:
        filled = any(key in holder and holder[key] is not None for holder, key in self._unset)
        added = sum(map(len, self._holders)) != self._size
        if filled or added or list(self.model.modules()) != self._modules:
            self.search()

    def __iter__(self) -> Iterator[TensorSlot]:
        """Yield the plain tensors in modules, in their lists and dicts, and in other tensors."""
        for name, holder, key, parameter in self._slots:
            if key not in holder or not isinstance(tensor := holder[key], Tensor):
                continue
            # These come first, so that a tensor's attributes are put back before it is.
            for attribute, value in vars(tensor).items():
                if isinstance(value, Tensor) and is_plain(value):
                    yield TensorSlot(f"{name}.{attribute}", vars(tensor), attribute, value, False)
            if is_plain(tensor):
                yield TensorSlot(name, holder, key, tensor, parameter)
            else:
                for number, part in enumerate(filter(is_plain, plain_parts(tensor))):
                    yield TensorSlot(f"{name}[{number}]", {}, number, part, parameter)
        for name, state, key in self._containers:
            if type(container := state.get(key)) in _CONTAINERS:
                yield from _contained(name, container)


class Addresses:
    """Notes where a model's tensors lie, and keeps that memory alive."""

    def __init__(self, model: nn.Module | Places) -> None:
        self._places = places = model if isinstance(model, Places) else Places(model)
        places.refresh()
        with torch._C.DisableTorchFunction():
            self._noted = [Noted.of(slot) for slot in places if not slot.tensor.is_meta]

    def restore(self) -> None:
        """Put back each tensor that has moved, with its new values. Raises if one cannot be."""
        with torch._C.DisableTorchFunction():
            if self._unmoved():
                return
            self._places.search()
            lost = put_back(self._noted, {slot.name: slot for slot in self._places})
        if lost:
            raise InstallFailed(
                f"Loading has moved {messages.counted(lost, 'tensor')} that cannot be put back: "
                f"{messages.listing(lost)}. A CUDA graph would go on reading the old memory. The "
                "loader must copy into each, or assign it one tensor of the same shape and dtype."
            )

    def _unmoved(self) -> bool:
        now = [
            (slot.name, layout_of(slot.tensor)) for slot in self._places if not slot.tensor.is_meta
        ]
        return now == [(noted.slot.name, noted.layout) for noted in self._noted]

    def abandon(self) -> None:
        """Put the old tensors back in their slots, with whatever values they have."""
        with torch._C.DisableTorchFunction():
            for slot, memory, layout in self._noted:
                if layout_of(slot.tensor) != layout:
                    slot.tensor.data = memory
                if not isinstance(slot.holder, list) or slot.key < len(slot.holder):
                    slot.holder[slot.key] = slot.tensor


@contextmanager
def addresses_kept(model: nn.Module | Places) -> Iterator[None]:
    """On leaving, do what `Addresses.restore` does. After an error, the old tensors are back."""
    addresses = Addresses(model)
    try:
        yield
        addresses.restore()
    except BaseException:
        addresses.abandon()
        raise


def _may_hold_tensors(container: Any) -> bool:
    values = container.values() if type(container) is dict else container[:1]
    return not container or any(value is None or isinstance(value, Tensor) for value in values)


def _contained(name: str, holder: Any) -> Iterator[TensorSlot]:
    entries = holder.items() if type(holder) is dict else enumerate(holder)
    for key, value in entries:
        if isinstance(value, Tensor) and is_plain(value):
            settable = {} if type(holder) is tuple else holder
            yield TensorSlot(f"{name}[{key!r}]", settable, key, value, False)
        elif value is not None and type(holder) is not dict:
            return  # A long list of something else is not worth the walk.


def put_back(before: list[Noted], after: dict[str, TensorSlot]) -> list[str]:
    """Return the names of the tensors whose old memory cannot have their new values."""
    users = Counter(noted.layout[0] for noted in before)
    lost: list[str] = []
    # Each with its new values, if they fit.
    moved: list[tuple[Noted, TensorSlot, Tensor | None]] = []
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


def _restore(noted: Noted, now: TensorSlot) -> None:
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

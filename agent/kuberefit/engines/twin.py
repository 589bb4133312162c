"""Makes a twin: a second set of a model's modules, to capture the loader while the model serves.

An engine repacks its parameters after loading, and its loader sets attributes as it goes. The twin
has the parameters as the loader expects them, and takes those attributes in the model's place.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The parameters that a module had before it was loaded. Their data does not matter.
Blueprint = Callable[[nn.Module], Mapping[str, Tensor]]
# The module that a loader is to find in the place of this one, which is mostly the same.
Substitute = Callable[[nn.Module], nn.Module]


class TensorForm(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorForm":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def parameters_of(model: nn.Module, quant_method: type) -> list[str]:
    """Name the parameters of the modules whose quantisation method is of that class."""
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if isinstance(getattr(module, "quant_method", None), quant_method)
        for name in own_parameters(module)
    ]


def stand_in(like: Tensor, data: Tensor) -> Tensor:
    """Make a parameter with `data`, and with the class and the loader attributes of `like`."""
    parameter: Tensor = Tensor._make_subclass(type(like), data, False)
    vars(parameter).update(vars(like))
    return parameter


def blank(like: Tensor) -> Tensor:
    data = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
    return stand_in(like, data)


def make_twin(
    model: nn.Module,
    blueprint: Blueprint,
    *,
    in_place: bool,
    substitute: Substitute = lambda module: module,
) -> nn.Module:
    """Make a twin. Its parameters lie on the model's memory if `in_place` and they fit there."""
    found = _substitutes(model, substitute)
    modules = list(dict.fromkeys(found.values()))
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    twins |= {id(module): twins[id(other)] for module, other in found.items()}
    parameters: dict[int, dict[str, Tensor]] = {}
    for module in modules:
        live = own_parameters(module)
        parameters[id(module)] = own = {}
        for name, like in blueprint(module).items():
            if name not in live:
                own[name] = blank(like)
            else:
                made = _upon(live[name], like) if in_place else blank(like)
                own[name] = twins.setdefault(id(live[name]), made)  # Tied parameters stay tied.
    for module in modules:
        state = {key: _redirect(value, twins) for key, value in vars(module).items()}
        absent = {name: None for name, value in module._parameters.items() if value is None}
        own = parameters[id(module)]
        # Engines wrap load_weights in closures that would reach the live model.
        for name in ["load_weights", *own]:
            state.pop(name, None)
        vars(twins[id(module)]).update(state, _parameters=absent | own)
        for parameter in own.values():
            vars(parameter).update(_redirect(vars(parameter), twins))
    twin: nn.Module = twins[id(model)]
    return twin


@contextmanager
def substituted(model: nn.Module, substitute: Substitute) -> Iterator[None]:
    """Put the substitutes into the model itself for a while, as they are in its twin."""
    found = _substitutes(model, substitute)
    places = [
        (parent._modules, name, child)
        for parent in set(found.values())
        for name, child in parent._modules.items()
        if child is not None and found[child] is not child
    ]
    for children, name, child in places:
        children[name] = found[child]
    try:
        yield
    finally:
        for children, name, child in places:
            children[name] = child


def _substitutes(model: nn.Module, substitute: Substitute) -> dict[nn.Module, nn.Module]:
    """Map each module to its substitute, looking for children only inside the substitutes."""
    found: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> None:
        if module not in found:
            found[module] = substitute(module)
            for child in found[module].children():
                visit(child)

    visit(model)
    return found


def _upon(live: Tensor, like: Tensor) -> Tensor:
    storage = live.untyped_storage()
    offset, misaligned = divmod(int(live.storage_offset()) * live.itemsize, like.itemsize)
    span = 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
    if misaligned or (like.numel() and (offset + span) * like.itemsize > storage.nbytes()):
        return blank(like)
    data = torch.empty(0, dtype=like.dtype, device=live.device)
    return stand_in(like, data.set_(storage, offset, like.shape, like.stride()))


def _redirect(value: Any, twins: Mapping[int, Any]) -> Any:
    """Return `value`, with the twin's parts wherever it refers to the model's."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if type(value) is dict:
        return {key: _redirect(item, twins) for key, item in value.copy().items()}
    if type(value) in (list, set, tuple):
        return type(value)(_redirect(item, twins) for item in tuple(value))
    return value

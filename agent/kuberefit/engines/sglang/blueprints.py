"""Records how each module was before SGLang first loaded it, which SGLang itself forgets.

A post-load step replaces parameters, and sets flags so as not to repack twice. To load a module
again as at a cold start, it needs its first parameters, their first values and its first flags.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kuberefit.engines.twin import blank, own_parameters
from kuberefit.inference.capture.trace import is_plain

Step = Callable[[nn.Module], None]

ATTRIBUTE = "_kuberefit_blueprint"
_SAMPLES = 64
_FLAGS = (bool, int, float, str)


@dataclass
class Blueprint:
    parameters: dict[str, Tensor]
    # The bytes of the one value that fills a new parameter. Its padding keeps that value.
    fills: dict[str, bytes]
    # For each of `_holders`, what the step has changed, as it was. None if it has added it.
    flags: list[dict[str, tuple[object] | None]] | None = None


def record(model: nn.Module) -> None:
    """Give each module its blueprint. Call it before the first load."""
    for module in model.modules():
        own = own_parameters(module)
        blanks = {name: blank(like) for name, like in own.items()}
        setattr(module, ATTRIBUTE, Blueprint(blanks, {n: _fill_of(p) for n, p in own.items()}))
    wrap_steps(model, _note_flags)


def of(module: nn.Module) -> Blueprint | None:
    found: Blueprint | None = vars(module).get(ATTRIBUTE)
    return found


def wrap_steps(model: nn.Module, wrapper: Callable[[Step, nn.Module], None]) -> None:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    for method in {id(each): each for each in methods if each is not None}.values():
        step = method.process_weights_after_loading
        method.process_weights_after_loading = partial(wrapper, step)


def fill(module: nn.Module, name: str, data: Tensor) -> None:
    value = blueprint.fills.get(name, b"") if (blueprint := of(module)) else b""
    if any(value):
        data.copy_(torch.frombuffer(bytearray(value), dtype=data.dtype)[0].to(data.device))
    else:
        data.zero_()


@contextmanager
def unprocessed(module: nn.Module) -> Iterator[None]:
    """Undo the flags that the module's post-load step has set, for it to run again within."""
    flags = (blueprint.flags if (blueprint := of(module)) else None) or ()
    removed = []
    for holder, changed in zip(_holders(module), flags, strict=False):
        for key, old in changed.items():
            if old is not None:
                holder[key] = old[0]
            elif key in holder:
                removed.append((holder, key, holder.pop(key)))
    try:
        yield
    finally:
        for holder, key, value in removed:
            holder.setdefault(key, value)


def _note_flags(step: Step, module: nn.Module) -> None:
    blueprint, before = of(module), [dict(holder) for holder in _holders(module)]
    step(module)
    if blueprint is not None and blueprint.flags is None:
        blueprint.flags = [
            {
                key: (old[key],) if key in old else None
                for key, value in new.items()
                if isinstance(value, _FLAGS) and value is not old.get(key)
            }
            for old, new in zip(before, _holders(module), strict=True)
        ]


def _holders(module: nn.Module) -> list[dict[str, Any]]:
    parts = module, getattr(module, "quant_method", None), getattr(module, "scheme", None)
    return [getattr(part, "__dict__", {}) for part in parts]


def _fill_of(parameter: Tensor) -> bytes:
    """Return the value that a new parameter is full of, or b"" if it was left uninitialised."""
    if not is_plain(parameter) or parameter.is_meta or not parameter.is_contiguous():
        return b""
    flat = parameter.data.view(-1).view(torch.uint8).view(-1, parameter.itemsize)
    samples = flat[:: len(flat) // _SAMPLES + 1].cpu()
    return bytes(samples[:1].flatten().tolist()) if (samples == samples[:1]).all() else b""

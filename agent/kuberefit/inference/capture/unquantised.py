"""Rewords the refusal of an unquantised version by an engine that loads codes and scales.

Each format has tensors of other names and shapes, so a loader fails on such a version in its own
way, and none of those errors says what to do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kuberefit.errors import IncompleteRefit, UnsupportedReshard
from kuberefit.inference.capture.casts import SentTooNarrow, is_quantised
from kuberefit.inference.capture.names import matches
from kuberefit.tiles.catalog import Catalog

Parameters = Callable[[nn.Module], Mapping[str, Tensor | None]]


def _own(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def codes_not_sent(
    catalog: Catalog, model: nn.Module, frozen: Sequence[str], blueprint: Parameters = _own
) -> list[str]:
    """Name the model's parameters that hold codes, if the version has none at all.

    `blueprint` gives a module's parameters as its loader has them.
    """
    # A cast by `dtype=` makes no codes.
    uncast = (spec for name, spec in catalog.tensors.items() if name not in catalog.cast_from)
    if catalog.adapter or any(_is_codes(getattr(torch, dtype), shape) for dtype, shape in uncast):
        return []
    codes = (
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for key, parameter in blueprint(module).items()
        if parameter is not None and _is_codes(parameter.dtype, parameter.shape)
    )
    return [name for name in codes if not matches(name, frozen)]


@contextmanager
def advising_to_quantise(
    catalog: Catalog,
    model: nn.Module,
    frozen: Sequence[str],
    advice: Callable[[], str],
    blueprint: Parameters = _own,
) -> Iterator[None]:
    """Put `advice` first in a capture's refusal, where that is for want of codes."""
    try:
        yield
    except SentTooNarrow:
        raise
    except (IncompleteRefit, UnsupportedReshard) as error:
        held = codes_not_sent(catalog, model, frozen, blueprint)
        # A loader that makes the codes by itself may just lack some other tensor.
        related = any(mark in str(error) for mark in (*held, "scale"))
        if not held or (isinstance(error, IncompleteRefit) and not related):
            raise
        raise UnsupportedReshard(
            f"The engine is quantised, and this version is not. {advice()} The engine holds codes "
            f"in {held[0]}, for example.\nWith this version as it is: {error}"
        ) from error


def _is_codes(dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return len(shape) > 1 and is_quantised(dtype)

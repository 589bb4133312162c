"""Rewords the refusal of an unquantised version by an engine that loads codes and scales.

Each format has tensors of other names and shapes, so a loader fails on such a version in its own
way, and none of those errors says what to do. No version is refused here that a capture accepts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kuberefit.errors import IncompleteRefit, UnsupportedReshard
from kuberefit.inference.capture.casts import SentTooNarrow, is_quantised
from kuberefit.inference.capture.names import matches
from kuberefit.tiles.catalog import Catalog


@contextmanager
def advising_to_quantise(
    catalog: Catalog,
    model: nn.Module,
    frozen: Sequence[str],
    advice: Callable[[], str],
    blueprint: Callable[[nn.Module], Mapping[str, Tensor | None]] = lambda each: each._parameters,
) -> Iterator[None]:
    """Wrap a capture. `blueprint` gives a module's parameters as its loader has them."""
    try:
        yield
    except SentTooNarrow:
        raise
    except (IncompleteRefit, UnsupportedReshard) as error:
        if catalog.adapter or _has_codes(catalog):
            raise
        codes = (
            f"{path}.{key}".lstrip(".")
            for path, module in model.named_modules()
            for key, parameter in blueprint(module).items()
            if parameter is not None and _is_codes(parameter.dtype, parameter.ndim)
        )
        held = [name for name in codes if not matches(name, frozen)]
        # A loader that makes the codes by itself may just lack some other tensor.
        unrelated = isinstance(error, IncompleteRefit) and not any(
            mark in str(error) for mark in (*held, "scale")
        )
        if unrelated or not held:
            raise
        raise UnsupportedReshard(
            f"The engine is quantised, and this version is not. {advice()} The engine holds codes "
            f"in {held[0]}, for example.\nWith this version as it is: {error}"
        ) from error


def _has_codes(catalog: Catalog) -> bool:
    """Tell whether the trainer has quantised any tensor. A cast by `dtype=` makes no codes."""
    uncast = (spec for name, spec in catalog.tensors.items() if name not in catalog.cast_from)
    return any(_is_codes(getattr(torch, dtype), len(shape)) for dtype, shape in uncast)


def _is_codes(dtype: torch.dtype, dims: int) -> bool:
    return dims > 1 and is_quantised(dtype)

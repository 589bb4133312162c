"""transformers 5 holds some tensors, such as experts, under other names than its checkpoints."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.trainers import wrappers
from kuberefit.trainers.layout import Layout, Values
from kuberefit.trainers.reading import Reading
from kuberefit.trainers.tracing import Convert, trace

Load = Callable[[Iterable[tuple[str, Tensor]]], None]


def converter(model: nn.Module) -> Convert | None:
    """From the model's names to those that `save_pretrained` writes."""
    if "PreTrainedModel" not in wrappers.lineage(model):
        return None
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return None  # Before transformers 5, the names are the checkpoint's already.
    return partial(revert_weight_conversion, model)


def loader(model: nn.Module) -> Load | None:
    """For a transformers model as the engine: takes its checkpoint's names as well as its own.

    None where the two are the same, or the conversion does more than move elements.
    """
    convert = converter(model)
    if convert is None:
        return None

    def targets() -> tuple[dict[str, Layout], dict[str, Layout], Mapping[int, Tensor]]:
        # Capture gives up on a loader that asks for addresses.
        reading = Reading(wrappers.state(model).items(), lambda _, tensor: id(tensor))
        own = wrappers.plain_names(reading.layouts())
        return own, trace(convert, own).layouts, reading.locals

    def load(weights: Iterable[tuple[str, Tensor]]) -> None:
        own, saved, tensors = targets()
        load_into(own | saved, tensors, weights)

    try:
        own, saved, _ = targets()
    except UnsupportedReshard:
        return None
    return load if saved != own and only_moves(saved) else None


def only_moves(layouts: Mapping[str, Layout]) -> bool:
    parts = (part for layout in layouts.values() for part in layout.parts)
    return all(isinstance(part.local, int) and not part.casts for part in parts)


@torch.no_grad()
def load_into(
    layouts: Mapping[str, Layout],
    tensors: Mapping[int, Tensor],
    weights: Iterable[tuple[str, Tensor]],
) -> None:
    """Fill local tensors from full ones: publishing, in reverse."""
    values = Values(tensors)
    for name, weight in weights:
        if (layout := layouts.get(name)) and layout.parts:
            if weight.shape != layout.shape:
                raise UnsupportedReshard(
                    f"{name} is published as {list(weight.shape)}, "
                    f"but the engine needs {list(layout.shape)}."
                )
            whole = Box.whole(layout.shape)
            for part in layout.parts:
                values[part].copy_(weight if part.box == whole else weight[part.box.within(whole)])

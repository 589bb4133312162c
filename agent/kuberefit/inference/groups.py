"""Finds which processes hold the parts of one model, for a Receiver that is not told.

Ranks that hold parts must switch versions together, and so be one replica. Data-parallel copies
need not. A DTensor's mesh says which ranks are which. With plain tensors only the loader gives a
sign, and then the user has to say.
"""

import math
import os
import re
import secrets
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.casts import is_quantised
from kuberefit.inference.capture.coverage import without_drafts
from kuberefit.inference.capture.opaque import Opaque
from kuberefit.inference.capture.recipe import Recipe
from kuberefit.inference.capture.slots import slots
from kuberefit.tiles.catalog import Catalog

# The most that a rank holds of what it shares: the larger half of three. Cutting off a
# vocabulary's padding leaves more than this.
_LARGEST_SHARE = 2 / 3
_NUMBER = re.compile(r"\d+")


class Group(NamedTuple):
    """A rank's place in its replica."""

    name: str | None
    rank: int
    world_size: int


def group_of(model: nn.Module, name: str | None, rank: int | None) -> Group:
    """Return the ranks over which the model's DTensors are sharded, or this rank alone.

    It runs no collective. `name` and `rank` are kept if they are given.
    """
    shardings = {
        (tensor.device_mesh, tuple(not each.is_replicate() for each in tensor.placements))
        for tensor in _dtensors(model)
    }
    sets = [_peers(*sharding) for sharding in shardings]
    ranks = sorted(max(sets, key=len, default=()))
    if not all(own.issubset(ranks) for own in sets):
        # The meshes cross, as those of attention and experts may, so peers have further peers.
        ranks = list(range(dist.get_world_size()))
    if len(ranks) < 2:
        return Group(name, rank or 0, 1)
    own = ranks.index(dist.get_rank()) if rank is None else rank
    return Group(name or _shared_name(ranks), own, len(ranks))


def _dtensors(model: nn.Module) -> list[Any]:
    return [slot.tensor for slot in slots(model) if hasattr(slot.tensor, "device_mesh")]


def _peers(mesh: Any, sharded: tuple[bool, ...]) -> set[int]:
    if (here := mesh.get_coordinate()) is None:
        return set()
    line = tuple(slice(None) if cut else at for cut, at in zip(sharded, here, strict=True))
    return set(mesh.mesh[line].flatten().tolist())


def _shared_name(ranks: list[int]) -> str:
    """Return a name that these ranks have in common with no other launch's."""
    store = dist.distributed_c10d._get_default_store()
    token = store.compare_set("kuberefit/engine", "", secrets.token_hex(4))
    return f"mesh-{token.decode()}-{ranks[0]}"


def refuse_parts(model: nn.Module, catalog: Catalog, recipe: Recipe, group: Group) -> None:
    """Raise if other processes than the group's seem to hold the rest of this model."""
    processes = _processes()
    if processes <= group.world_size:
        return
    sign = _missing_layer(model, catalog, recipe)
    if not sign and group.world_size == 1:
        opaque = isinstance(recipe, Opaque)
        sign = _small_model(model, catalog) if opaque else _shard(catalog, recipe)
    if sign:
        raise UnsupportedReshard(
            f"This is one of {processes} processes, and it {sign}. Ranks that hold parts of one "
            "model must switch versions together, so pass group=, rank= and world_size= to "
            "Receiver. If this rank serves alone, pass world_size=1."
        )


def _processes() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    launched = os.environ.get("WORLD_SIZE", "")
    return int(launched) if launched.isdecimal() else 1


def _missing_layer(model: nn.Module, catalog: Catalog, recipe: Recipe) -> str:
    """Look for a layer or an expert that the loader skips, though it takes others like it."""
    unused = without_drafts(model, catalog, recipe.unused)
    taken = {_NUMBER.sub("#", name) for name in recipe.needs.keys() - set(recipe.unused)}
    return next((f"does not take {n}" for n in unused if _NUMBER.sub("#", n) in taken), "")


def _shard(catalog: Catalog, recipe: Recipe) -> str:
    for name, boxes in recipe.needs.items():
        whole = math.prod(catalog.tensors[name].shape)
        if 0 < sum(box.volume for box in boxes) <= whole * _LARGEST_SHARE:
            return f"takes only a part of {name}"
    unused = sum(catalog.tensors[name].nbytes for name in recipe.unused)
    if recipe.needed_bytes <= (recipe.needed_bytes + unused) * _LARGEST_SHARE and unused:
        return f"does not take {recipe.unused[0]}"
    return ""


def _small_model(model: nn.Module, catalog: Catalog) -> str:
    """Go by the model's size, where values steer the loader and so its reads are not known."""
    own = {id(slot.tensor): slot.tensor for slot in slots(model)}.values()
    # A code can hold as few as 4 bits of a weight.
    held = sum(t.nbytes * 2 if is_quantised(t.dtype) else t.numel() for t in own)
    published = sum(math.prod(spec.shape) for spec in catalog.tensors.values())
    return "holds only a part of the model" if held <= published * _LARGEST_SHARE else ""

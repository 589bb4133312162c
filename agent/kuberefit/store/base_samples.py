"""Samples the base that an adapter's config names, so engines can tell whether they have it."""

import json
import math
from collections.abc import Collection, Mapping

import numpy as np

from kuberefit.store.checkpoints import BadModel
from kuberefit.store.headers import Stored
from kuberefit.store.opening import open_checkpoint
from kuberefit.store.origin import local_folder
from kuberefit.tiles import samples
from kuberefit.tiles.catalog import Sample

_BITS = {"bfloat16": "<u2", "float16": "<f2", "float32": "<f4"}


def base_of(adapter: str, names: Collection[str]) -> dict[str, Sample]:
    """Sample the base of the adapter with that configuration and those tensors.

    There are no samples unless the base is on this machine, in a folder or in the hub's cache.
    """
    settings = json.loads(adapter or "{}")
    base, commit = (str(settings.get(key) or "") for key in ("base_model_name_or_path", "revision"))
    folder = local_folder(base, commit or None)
    if folder is None or samples.changes_the_base(settings.get("init_lora_weights")):
        return {}
    try:
        tensors = open_checkpoint(str(folder)).tensors
    except BadModel:  # The cache may have only its config, or its files may be pickles.
        return {}
    own = {name.removeprefix("base_model.model.").replace("base_layer.", "") for name in names}
    layers = {name.rpartition(".lora_")[0] for name in own}
    frozen = sorted(name for name in tensors.keys() - own if _is_plain(name, tensors))
    adapted = [name for name in frozen if name.removesuffix(".weight") in layers]
    norms = [name for name in frozen if name.endswith("norm.weight")]
    return {name: _sample(tensors[name]) for name in samples.choose(adapted, norms)}


def _is_plain(name: str, tensors: Mapping[str, Stored]) -> bool:
    spec = tensors[name].spec
    return spec.dtype in _BITS and 0 not in spec.shape and f"{name}.absmax" not in tensors


def _sample(stored: Stored) -> Sample:
    dtype, shape = stored.spec
    wanted = np.array(samples.positions(shape))
    values = np.memmap(stored.path, _BITS[dtype], "r", stored.offset, math.prod(shape))[wanted]
    if dtype == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    finite = np.isfinite(values)
    return Sample(shape, tuple(wanted[finite].tolist()), tuple(values[finite].tolist()))

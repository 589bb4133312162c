"""Reads a quantised checkpoint's config, its headers, and the scales that calibration has fixed.

No weight is read. Of a hub's files only those ranges are fetched, all from one commit.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from kuberefit.errors import RefitError
from kuberefit.store import checkpoints
from kuberefit.store.checkpoints import CONFIG, INDEX, SIDE_FILES, WEIGHTS, BadModel
from kuberefit.store.headers import Stored, parse_header
from kuberefit.tiles.catalog import TensorSpec
from kuberefit.trainer.formats.schemes import MODELOPT_FILE, Settings

_UNTRAINED = re.compile(
    r"(^|\.)((input|input_global|weight_global|output|prob_output|prob|kv|[qkv])_scale"
    r"|weight_scale_2|[qkv]_zero_point)$"
)
# A larger tensor with such a name is a model's own parameter.
MAX_SCALE_BYTES = 4096
# Tensors that lie closer than this are read in one request.
NEAR_BYTES = 64 << 10
READERS = 8


class Checkpoint(NamedTuple):
    """What a trainer needs of the checkpoint that the engines were started on."""

    name: str
    config: Settings
    quantization: Settings
    specs: dict[str, TensorSpec]
    untrained: dict[str, Tensor]
    files: dict[str, bytes]


def quantization_of(model: str) -> Settings | None:
    """Return the quantisation of a folder or a hub name, or None if it has none."""
    return _quantization(checkpoints.folder_with(model, [CONFIG, MODELOPT_FILE]))


def read_checkpoint(model: str, with_files: bool) -> Checkpoint:
    """Read a folder or a hub name. `with_files` adds its tokenizer and the like, for an export."""
    sides = [*SIDE_FILES, "*.py"] if with_files else []
    folder = checkpoints.folder_with(model, [CONFIG, MODELOPT_FILE, INDEX, *sides])
    if (quantization := _quantization(folder)) is None:
        raise BadModel(
            f"{model} has no quantization_config. Give quantize= the quantised checkpoint that "
            "the engines were started on, or such a config."
        )
    indexed = (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file()
    names = checkpoints.weight_map(folder / INDEX).values() if indexed else [WEIGHTS]
    specs: dict[str, TensorSpec] = {}
    untrained: dict[str, Tensor] = {}
    with ThreadPoolExecutor(READERS) as pool:
        for header, scales in pool.map(
            lambda n: _read(model, folder, n), sorted({*map(str, names)})
        ):
            specs.update((name, stored.spec) for name, stored in header.items())
            untrained |= scales
    files = checkpoints.side_files(folder) if with_files else {}
    config = checkpoints.read_json(folder / CONFIG)
    return Checkpoint(model, config, quantization, specs, untrained, files)


def _quantization(folder: Path) -> Settings | None:
    config = checkpoints.read_json(folder / CONFIG)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and isinstance(found := part.get("quantization_config"), dict):
            return found
    path = folder / MODELOPT_FILE
    return checkpoints.read_json(path) if path.is_file() else None


def _read(model: str, folder: Path, name: str) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    path = folder / name
    try:
        file, size = _open(model, folder, name)
        with file:
            header = parse_header(file, size, path)
            return header, _untrained(file, header)
    except RefitError:
        raise
    except Exception as error:  # The hub's client raises errors of many types.
        raise BadModel(f"Cannot read {name} of {model}: {checkpoints.summary(error)}") from None


def _open(model: str, folder: Path, name: str) -> tuple[BinaryIO, int]:
    if os.path.isdir(model) or (folder / name).exists():
        size = checkpoints.size_of(folder / name)
        return (folder / name).open("rb"), size
    from huggingface_hub import HfFileSystem

    # The folder of a hub name is called by its commit.
    path = f"{model.partition('@')[0]}/{name}"
    file = HfFileSystem().open(path, "rb", revision=folder.name, cache_type="none")
    return file, file.size


def _untrained(file: BinaryIO, header: dict[str, Stored]) -> dict[str, Tensor]:
    ranges: list[dict[str, Stored]] = []
    end = -NEAR_BYTES
    for name, stored in header.items():
        if 0 < stored.spec.nbytes <= MAX_SCALE_BYTES and _UNTRAINED.search(name):
            if stored.offset - end >= NEAR_BYTES:
                ranges.append({})
            ranges[-1][name], end = stored, stored.offset + stored.spec.nbytes
    tensors = {}
    for near in ranges:
        first, last = next(iter(near.values())), next(reversed(near.values()))
        file.seek(first.offset)
        data = file.read(last.offset + last.spec.nbytes - first.offset)
        for name, (spec, _, offset) in near.items():
            own = bytearray(data[offset - first.offset : offset - first.offset + spec.nbytes])
            tensors[name] = torch.frombuffer(own, dtype=getattr(torch, spec.dtype)).view(spec.shape)
    return tensors

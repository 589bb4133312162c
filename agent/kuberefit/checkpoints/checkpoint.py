"""Finds all of a checkpoint's tensors, and refuses one that is not complete."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from kuberefit.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    WEIGHTS,
    BadModel,
    folder_with,
    read_json,
    weight_map,
)
from kuberefit.checkpoints.safetensors import Stored, read_header
from kuberefit.wire.words import some

_ONE_OF_SEVERAL = re.compile(r".*-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors")


class Checkpoint(NamedTuple):
    """`adapter` and `config` are as in a Catalog."""

    tensors: dict[str, Stored]
    adapter: str
    config: str


def open_checkpoint(model: str) -> Checkpoint:
    """`model` is a folder, a hub name, a safetensors file or an index."""
    path = Path(model) if os.path.isfile(model) else _main_file(model)
    if _ONE_OF_SEVERAL.fullmatch(path.name):
        raise BadModel(f"{path} is one of several files, and needs their index, {INDEX}.")
    tensors = _read_indexed(path) if path.suffix == ".json" else read_header(path)
    if not tensors:
        raise BadModel(f"{path} has no tensors.")
    if path.name == ADAPTER_WEIGHTS:
        return Checkpoint(tensors, _text_of(path.with_name(ADAPTER_CONFIG)), "")
    config = path.with_name(CONFIG)
    return Checkpoint(tensors, "", _text_of(config) if config.exists() else "")


def _main_file(model: str) -> Path:
    folder = folder_with(model, [CONFIG, WEIGHTS, INDEX, ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    found = [name for name in (INDEX, WEIGHTS, ADAPTER_WEIGHTS) if os.path.lexists(folder / name)]
    if INDEX in found:
        shards = set(_shards(folder / INDEX).values())
        folder = folder_with(model, shards)
        if WEIGHTS in shards and WEIGHTS in found:
            found.remove(WEIGHTS)
        elif WEIGHTS in found and not any((folder / name).exists() for name in shards):
            found.remove(INDEX)  # A save into one file deletes the old shards, but not their index.
    found = found or sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    if not found:
        raise BadModel(f"{model} has no safetensors files.")
    if len(found) > 1 and not _ONE_OF_SEVERAL.fullmatch(found[0]):
        raise BadModel(f"{folder} has several checkpoints: {some(found)}. Name one of those files.")
    return folder / found[0]


def _shards(index: Path) -> dict[str, str]:
    files = weight_map(index)
    for name, file in files.items():
        if not (isinstance(file, str) and re.fullmatch(r"[^/\0]+\.safetensors", file)):
            raise BadModel(
                f"{index} puts {name!r:.200} in {file!r:.200}, which is not the name of a "
                "safetensors file beside it."
            )
    return files


def _read_indexed(index: Path) -> dict[str, Stored]:
    listed, tensors = _shards(index), {}
    for file in sorted(set(listed.values())):
        for name, stored in read_header(index.with_name(file)).items():
            if listed.get(name) != file:
                raise BadModel(f"{file} has {name!r:.200}, but {index} does not put it there.")
            tensors[name] = stored
    if absent := listed.keys() - tensors.keys():
        name = min(absent)
        raise BadModel(f"{index} puts {name!r:.200} in {listed[name]}, which does not have it.")
    return tensors


def _text_of(path: Path) -> str:
    """As a trainer would send the same settings."""
    return json.dumps(read_json(path), sort_keys=True)

"""Finds the tensors that `from_pretrained` or PEFT would load from what the user has named."""

import glob
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kuberefit.net.protocol import some
from kuberefit.store.checkpoints import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    SIDE_FILES,
    WEIGHTS,
    BadModel,
    folder_with,
    read_json,
    side_files,
    weight_map,
)
from kuberefit.store.headers import CONSOLIDATE, Stored, read_header

_ONE_OF_SEVERAL = re.compile(r".*-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors")
_DCP_PART = re.compile(r"shard-\d+-model-\d+-of-\d+")
# As vLLM and SGLang, DeepSeek's converter, and Megatron's descendants name one rank's file.
_PART = re.compile(r"model-rank-\d+-part-\d+|model\d+-mp(?!1$)\d+|(.*[-_.])?[tm]p[-_]rank[-_]\d.*")
# These are parts only if there is a second rank. TensorRT-LLM and Meta use them.
_NUMBERED = re.compile(r"(rank|consolidated\.0)(\d+)")
_IN_FOLDER = re.compile(r"((?!\.\./)[\w.+@=, -]{1,255}/)*[^/\0\ud800-\udfff]{1,243}\.safetensors")
# The files of checkpoints that only torch can read.
_PICKLED = ("*.bin", "*.pt", "*.pth", "*.distcp")


class Checkpoint(NamedTuple):
    """A checkpoint's tensors, by name. The other fields are as in a Catalog."""

    tensors: dict[str, Stored]
    adapter: str
    config: str
    files: dict[str, bytes]


def open_checkpoint(model: str) -> Checkpoint:
    """Read the headers of `model`: a folder, a hub name, a safetensors file or an index."""
    path = Path(model) if os.path.isfile(model) else _main_file(model)
    _refuse_part(path)
    tensors = _read_indexed(path) if path.suffix == ".json" else read_header(path)
    if not tensors:
        raise BadModel(f"{path} has no tensors.")
    _refuse_placeholders(path, tensors)
    files, config = side_files(path.parent), path.with_name(CONFIG)
    if path.name == ADAPTER_WEIGHTS:
        return Checkpoint(tensors, _text_of(path.with_name(ADAPTER_CONFIG)), "", files)
    return Checkpoint(tensors, "", _text_of(config) if os.path.lexists(config) else "", files)


def _main_file(model: str) -> Path:
    main = INDEX, WEIGHTS, ADAPTER_WEIGHTS
    folder = folder_with(model, [*main, CONFIG, ADAPTER_CONFIG, *SIDE_FILES, "*.py"])
    found = [name for name in main if os.path.lexists(folder / name)]
    if INDEX in found:
        shards = set(_shards(folder / INDEX).values())
        # The hub's branch may have moved since, and the shards must be those of this index.
        folder_with(model, map(glob.escape, shards), commit=folder.name)
        if WEIGHTS in shards and WEIGHTS in found:
            found.remove(WEIGHTS)
        elif WEIGHTS in found and not any(os.path.exists(folder / name) for name in shards):
            found.remove(INDEX)  # A save into one file deletes the old shards, but not their index.
    found = found or sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    if not found:
        raise BadModel(f"{model} has no safetensors files.{_pointer(folder)}")
    if len(found) > 1:
        _refuse_part(folder / found[0])
        raise BadModel(f"{folder} has several checkpoints: {some(found)}. Name one of those files.")
    return folder / found[0]


def _pointer(folder: Path) -> str:
    """Say what can be pushed in place of a folder that has no checkpoint of its own."""
    inner = {path.parent for path in folder.glob("[!.]*/[!.]*.safetensors")}
    if inner:
        last_first = sorted(inner, key=lambda path: (len(path.name), path.name), reverse=True)
        return f" Push one of the folders in it: {some(last_first)}."
    if pickled := [path.name for each in _PICKLED for path in folder.glob(each)]:
        return (
            f" Only torch can read {min(pickled)}. Load the checkpoint, and then publish the model "
            "or write it again with save_pretrained."
        )
    return ""


def _refuse_part(path: Path) -> None:
    if _DCP_PART.fullmatch(path.stem):
        raise BadModel(f"{path} has only one rank's parts of the tensors. {CONSOLIDATE}")
    numbered = _NUMBERED.fullmatch(path.stem)
    of_several = numbered and (int(numbered[2]) or path.with_stem(f"{numbered[1]}1").exists())
    if of_several or _PART.fullmatch(path.stem):
        raise BadModel(
            f"By its name, {path} has only one rank's parts of the tensors. Push the checkpoint "
            f"that it was cut from. If it does hold the whole model, rename it {WEIGHTS}."
        )
    if _ONE_OF_SEVERAL.fullmatch(path.name):
        raise BadModel(f"{path} is one of several files, and needs their index, {INDEX}.")


def _refuse_placeholders(path: Path, tensors: dict[str, Stored]) -> None:
    """Raise for what a ZeRO-3 or an FSDP1 rank holds while its parameters are not gathered."""
    empty = [name for name, each in tensors.items() if each.spec.shape == (0,)]
    flat = [name for name in tensors if name.endswith("_flat_param")]
    if names := flat or (empty if 2 * len(empty) > len(tensors) else []):
        raise BadModel(
            f"{path} was saved while its tensors were in parts across the ranks, as "
            f"{names[0]!r:.200} shows. Save the gathered model, or publish from the trainer."
        )


def _shards(index: Path) -> dict[str, str]:
    files = weight_map(index)
    for name, file in files.items():
        if not (isinstance(file, str) and _IN_FOLDER.fullmatch(file)):
            raise BadModel(
                f"{index} puts {name!a:.200} in {file!a:.200}, which is not the name of a "
                "safetensors file in its folder."
            )
    return files


def _read_indexed(index: Path) -> dict[str, Stored]:
    """Take all that the index's files hold, as loaders do, whichever tensors it lists."""
    listed = _shards(index)
    tensors: dict[str, Stored] = {}
    for file in sorted(set(listed.values())):
        for name, stored in read_header(index.parent / file).items():
            # Of two copies, transformers takes the later, and other loaders the one in the index.
            if name in tensors and listed.get(name) != file and not _equal(tensors[name], stored):
                raise BadModel(
                    f"{tensors[name].path} and {file} have different copies of {name!r:.200}. "
                    f"Remove the stale one, or put the tensor in {file} in {index.name}."
                )
            tensors[name] = stored
    return tensors


def _equal(one: Stored, other: Stored) -> bool:
    first, second = (
        np.memmap(each.path, mode="r")[each.offset :][: each.spec.nbytes] for each in (one, other)
    )
    return one.spec == other.spec and first.data == second.data


def _text_of(path: Path) -> str:
    """Serialise a JSON file as a trainer would send the same settings."""
    return json.dumps(read_json(path), sort_keys=True)

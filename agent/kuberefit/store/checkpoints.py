"""Reads and writes safetensors checkpoints as transformers and PEFT do, without torch.

The safetensors library tells no offsets, and tiles are served from where they lie in the file.
"""

import json
import os
import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kuberefit.errors import RefitError
from kuberefit.net.protocol import some
from kuberefit.tiles.catalog import ITEM_SIZES, TensorSpec

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# torch's name for each of the format's dtypes.
DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
# The format counts these one by one, and torch in pairs.
_PAIRED = "F4"
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_ONE_OF_SEVERAL = re.compile(r".*-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors")


class BadModel(RefitError):
    """The model that the user named cannot be read."""


def summary(error: Exception) -> str:
    """Shorten an error to one line, since transformers and the hub write paragraphs."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def folder_with(model: str, names: Iterable[str]) -> Path:
    """Return the model's folder. For a hub name, download those of `names` that it has."""
    if os.path.isdir(model):
        return Path(model)
    if model.startswith((".", "/")) or model.count("/") > 1:
        raise BadModel(f"{model} is not a folder.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(names)))
    except Exception as error:
        raise BadModel(f"{model} is not a folder, and the hub says: {summary(error)}") from None


def read_config(model: str) -> dict[str, Any]:
    path = Path(model) if os.path.isfile(model) else folder_with(model, [CONFIG]) / CONFIG
    if not path.is_file():
        raise BadModel(f"{model} has no {CONFIG}.")
    return read_json(path)


def read_index(model: str) -> list[str]:
    """List the names in the checkpoint's index, or none if it has no index."""
    folder = Path(model).parent if os.path.isfile(model) else folder_with(model, [INDEX])
    return list(weight_map(folder / INDEX)) if (folder / INDEX).is_file() else []


def weight_map(index: Path) -> dict[str, str]:
    """Map each tensor's name to the name of its file."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise BadModel(f"{index} has no weight_map.")
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadModel(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise BadModel(f"{path} must hold a JSON object.")
    return content


class Stored(NamedTuple):
    """A tensor, and where its bytes begin."""

    spec: TensorSpec
    path: Path
    offset: int


def read_header(path: Path) -> dict[str, Stored]:
    """List a file's tensors in the order of their bytes. Raises unless they fill it exactly."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > min(size - _LENGTH_BYTES, MAX_HEADER_BYTES):
                raise ValueError("it has no whole header, like a Git LFS pointer or a cut copy")
            entries = json.loads(file.read(length))
        entries.pop(_METADATA, None)
        tensors, end = {}, 0
        for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
            spec = _spec(name, entry)
            if entry["data_offsets"] != [end, end + spec.nbytes]:
                raise ValueError(f"the offsets of {name!r:.200} do not fit its shape and its place")
            tensors[name] = Stored(spec, path, _LENGTH_BYTES + length + end)
            end += spec.nbytes
    except OSError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadModel(f"{path} is not a sound safetensors file: {error}.") from None
    except (AttributeError, KeyError, TypeError):
        raise BadModel(
            f"{path} is not a sound safetensors file: its header is malformed."
        ) from None
    if size != (expected := _LENGTH_BYTES + length + end):
        raise BadModel(f"{path} has {size} bytes, where its header calls for {expected}.")
    return tensors


def _spec(name: str, entry: Mapping[str, Any]) -> TensorSpec:
    code, shape = entry["dtype"], list(entry["shape"])
    if code not in DTYPES:
        raise ValueError(f"{name!r:.200} has the dtype {code!r:.40}, which torch does not have")
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape of {name!r:.200} is not one of whole numbers")
    if code == _PAIRED and shape:
        shape[-1] //= 2
    return TensorSpec(DTYPES[code], tuple(shape))


def make_header(path: Path, tensors: Mapping[str, TensorSpec]) -> tuple[bytes, dict[str, Stored]]:
    """Lay out a file. The widest dtypes go first, so that every tensor is aligned."""
    entries: dict[str, object] = {_METADATA: {"format": "pt"}}
    starts, end = {}, 0
    for name, spec in sorted(tensors.items(), key=lambda each: -ITEM_SIZES[each[1].dtype]):
        if spec.dtype not in _CODES or name == _METADATA:
            raise BadModel(f"A safetensors file cannot hold {name!r:.200}, which is {spec}.")
        code, shape = _CODES[spec.dtype], list(spec.shape)
        if code == _PAIRED and shape:
            shape[-1] *= 2
        starts[name], end = end, end + spec.nbytes
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {n: Stored(spec, path, len(header) + starts[n]) for n, spec in tensors.items()}


class Checkpoint(NamedTuple):
    """A checkpoint's tensors, by name. `adapter` and `config` are as in a Catalog."""

    tensors: dict[str, Stored]
    adapter: str
    config: str


def open_checkpoint(model: str) -> Checkpoint:
    """Read the headers of `model`: a folder, a hub name, a safetensors file or an index."""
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
    """Serialise a JSON file as a trainer would send the same settings."""
    return json.dumps(read_json(path), sort_keys=True)

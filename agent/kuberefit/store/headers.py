"""Reads and writes the headers of safetensors files, without torch.

The safetensors library tells no offsets, and tiles are served from where they lie in the file.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kuberefit.net.protocol import MAX_DIMS, MAX_NAME_LENGTH, MAX_TENSOR_BYTES, MAX_TENSORS
from kuberefit.store.checkpoints import BadModel, size_of
from kuberefit.tiles.catalog import ITEM_SIZES, TensorSpec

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
_SURROGATE = re.compile("[\ud800-\udfff]")
CONSOLIDATE = (
    "Such files do not say how large the whole tensors are. Save with "
    "HuggingFaceStorageWriter(save_distributed=True, enable_consolidation=True), or load the "
    "checkpoint in the trainer and publish from there."
)


class Stored(NamedTuple):
    """A tensor, and where its bytes begin."""

    spec: TensorSpec
    path: Path
    offset: int


def read_header(path: Path) -> dict[str, Stored]:
    """List a file's tensors in the order of their bytes. Raises unless they fill it exactly."""
    try:
        size = size_of(path)
        with path.open("rb") as file:
            return parse_header(file, size, path)
    except OSError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}.") from None


def parse_header(file: BinaryIO, size: int, path: Path) -> dict[str, Stored]:
    """Do as `read_header` for an open file of that size, which may be a remote one."""
    try:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > min(size - _LENGTH_BYTES, MAX_HEADER_BYTES):
            raise ValueError("it has no whole header, like a Git LFS pointer or a cut copy")
        entries = json.loads(file.read(length))
        _require_wholes(path, entries.pop(_METADATA, None) or {})
        if len(entries) > MAX_TENSORS:
            raise ValueError(f"it has over {MAX_TENSORS} tensors")
        tensors, end = {}, 0
        for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
            spec = _spec(name, entry)
            if entry["data_offsets"] != [end, end + spec.nbytes]:
                raise ValueError(f"the offsets of {name!r:.200} do not fit its shape and its place")
            tensors[name] = Stored(spec, path, _LENGTH_BYTES + length + end)
            end += spec.nbytes
    except (ValueError, RecursionError) as error:
        raise BadModel(f"{path} is not a sound safetensors file: {error}.") from None
    except (AttributeError, KeyError, TypeError):
        raise BadModel(
            f"{path} is not a sound safetensors file: its header is malformed."
        ) from None
    if size != (expected := _LENGTH_BYTES + length + end):
        raise BadModel(f"{path} has {size} bytes, where its header calls for {expected}.")
    return tensors


def _require_wholes(path: Path, metadata: Mapping[str, str]) -> None:
    """Raise if torch.distributed.checkpoint has noted that a tensor begins within a larger one."""
    for name, part in json.loads(metadata.get("DCP_SHARDING_INFO", "{}")).items():
        if any(part["saved_offsets"]):
            raise BadModel(f"{path} has only one rank's part of {name!r:.200}. {CONSOLIDATE}")


def _spec(name: str, entry: Mapping[str, Any]) -> TensorSpec:
    code, shape = entry["dtype"], list(entry["shape"])
    if code not in DTYPES:
        raise ValueError(f"{name!r:.200} has the dtype {code!r:.40}, which torch does not have")
    if len(name) > MAX_NAME_LENGTH or _SURROGATE.search(name):
        raise ValueError(f"{name!a:.200} is not Unicode of at most {MAX_NAME_LENGTH} characters")
    if len(shape) > MAX_DIMS:
        raise ValueError(f"{name!r:.200} has over {MAX_DIMS} dims")
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape of {name!r:.200} is not one of whole numbers")
    if math.prod(size or 1 for size in shape) * ITEM_SIZES[DTYPES[code]] >= MAX_TENSOR_BYTES:
        raise ValueError(f"the shape of {name!r:.200} calls for 1 TiB or more")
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

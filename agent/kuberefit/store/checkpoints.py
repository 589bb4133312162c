"""Finds and reads the small files of a model's folder, as transformers and PEFT save it.

The folder is a user's, so every read has a limit, and every failure names its file.
"""

import json
import os
import re
import stat
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kuberefit.errors import RefitError
from kuberefit.tiles.catalog import FILE_NAME

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# What models, tokenizers and processors save beside the config and the weights.
SIDE_FILES = (
    *("generation_config.json", "*processor_config.json", "hf_quant_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "*.spm", "*.tiktoken"),
    *("tokenizer.model*", "tiktoken.model", "spiece.model", "sentencepiece*.model", "spm*.model"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
MAX_CONFIG_BYTES, MAX_INDEX_BYTES = 16 << 20, 128 << 20
# For all of them together. The largest tokenizers take half of that.
MAX_SIDE_BYTES = 96 << 20
# What checkpoints call the tensors that have a row for each token.
TOKEN_TABLE = re.compile(
    r"((^|\.)(embed_tokens|lm_head|wte|word_embeddings|output_layer|tok_embeddings|embed_in"
    r"|embed_out)|^output)\.(weight|bias)$"
)
_RELATIVE_IMPORT = re.compile(rb"^\s*from \.(\w+) import", re.MULTILINE)


class BadModel(RefitError):
    """The model that the user named cannot be read."""


def summary(error: Exception) -> str:
    """Shorten an error to one line, since transformers and the hub write paragraphs."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def folder_with(model: str, patterns: Iterable[str], commit: str | None = None) -> Path:
    """Return the model's folder. For a hub name, download the files that match `patterns`.

    A hub name may end in @ and a branch, a tag or a commit. Its folder is called by its commit,
    which later calls can ask for.
    """
    if os.path.isdir(model):
        return Path(model)
    name, _, revision = model.partition("@")
    if name.startswith((".", "/")) or name.count("/") > 1:
        raise BadModel(f"{model} is not a folder.")
    from huggingface_hub import snapshot_download

    try:
        wanted = commit or revision or None
        return Path(snapshot_download(name, revision=wanted, allow_patterns=list(patterns)))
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
    files = read_json(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict):
        raise BadModel(f"{index} has no weight_map.")
    return files


def side_files(folder: Path) -> dict[str, bytes]:
    """Read the generation config, the tokenizer and the processor, and any code that they name."""
    matching = {path for each in SIDE_FILES for path in folder.glob(each) if path.is_file()}
    # Any other is a stray copy, such as "tokenizer (1).json", which no library would read.
    found = sorted(p for p in matching if FILE_NAME.fullmatch(p.relative_to(folder).as_posix()))
    configs = [folder / CONFIG, *(path for path in found if path.name.endswith("_config.json"))]
    found += [folder / f"{name}.py" for path in configs for name in _modules_named_by(path)]
    files: dict[str, bytes] = {}
    room = MAX_SIDE_BYTES
    while found:
        name = (path := found.pop(0)).relative_to(folder).as_posix()
        if name not in files and os.path.isfile(path):
            files[name] = read_bytes(path, room)
            room -= len(files[name])
            imported = _RELATIVE_IMPORT.findall(files[name]) if path.suffix == ".py" else []
            found += [folder / f"{module.decode()}.py" for module in imported]
    return files


def _modules_named_by(config: Path) -> list[str]:
    """List the modules beside a config from which transformers would import the model's classes."""
    classes = read_json(config).get("auto_map") if config.is_file() else None
    return re.findall(r'"(\w+)\.\w+"', json.dumps(classes))


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path, limit))
    except (ValueError, RecursionError) as error:
        raise BadModel(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise BadModel(f"{path} must hold a JSON object.")
    return content


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := size_of(path)) > limit:
            raise BadModel(f"{path} has {size} bytes, and the limit for it is {limit}.")
        return path.read_bytes()
    except OSError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}.") from None


def size_of(path: Path) -> int:
    """Return a file's size. Raise for a pipe or a device, whose reading might never end."""
    if not stat.S_ISREG((info := path.stat()).st_mode):
        raise BadModel(f"{path} is not a file.")
    return info.st_size

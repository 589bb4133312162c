"""The files of a model that a user names: in a folder, or on the hub."""

import json
import os
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kuberefit.errors import RefitError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class BadModel(RefitError):
    """The model that the user named cannot be read."""


def summary(error: Exception) -> str:
    """transformers and the hub explain themselves in paragraphs."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def folder_with(model: str, names: Iterable[str]) -> Path:
    """For a hub name, the folder into which those of the files that it has are downloaded."""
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
    """The names in the checkpoint. Empty where it has no index."""
    folder = Path(model).parent if os.path.isfile(model) else folder_with(model, [INDEX])
    return list(weight_map(folder / INDEX)) if (folder / INDEX).is_file() else []


def weight_map(index: Path) -> dict[str, str]:
    """By a tensor's name, that of its file."""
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

"""config.json and the safetensors index, from a folder or from the hub."""

import json
import os
import textwrap
from pathlib import Path
from typing import Any

from kuberefit.errors import RefitError

INDEX = "model.safetensors.index.json"


class BadModel(RefitError):
    """The model that the user named cannot be read."""


def summary(error: Exception) -> str:
    """transformers and the hub explain themselves in paragraphs."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def read_config(model: str) -> dict[str, Any]:
    path = Path(model) if os.path.isfile(model) else _find(model, "config.json")
    if path is None:
        raise BadModel(f"{model} has no config.json.")
    return _read(path)


def read_index(model: str) -> list[str]:
    """The names in the checkpoint. Empty where it has no index."""
    path = _find(str(Path(model).parent) if os.path.isfile(model) else model, INDEX)
    if path is None:
        return []
    names = _read(path).get("weight_map")
    if not isinstance(names, dict):
        raise BadModel(f"{path} has no weight_map.")
    return list(names)


def _find(model: str, name: str) -> Path | None:
    if os.path.isdir(model):
        return path if (path := Path(model, name)).is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:
        if name == INDEX:
            return None
        raise BadModel(f"{model} is not a folder, and the hub says: {summary(error)}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadModel(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise BadModel(f"{path} must hold a JSON object.")
    return content

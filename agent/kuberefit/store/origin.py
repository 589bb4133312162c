"""Finds the folder from which a model was loaded, and how a trainer can publish in its format."""

import json
import os
from pathlib import Path

from kuberefit.store.checkpoints import CONFIG, BadModel, read_json


def local_folder(model: str, commit: str | None = None) -> Path | None:
    """Return the folder of that name, or a hub name's in the cache. It makes no request."""
    if os.path.isdir(model):
        return Path(model)
    if not model:
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(model, CONFIG, revision=commit)
    except ValueError:  # It is no hub name either.
        return None
    return Path(path).parent if isinstance(path, str) else None


def quantize_advice(config: object) -> str:
    """Name the argument of Publisher for a quantised engine that has this transformers config."""
    name = str(getattr(config, "name_or_path", None) or "")
    settings = getattr(config, "quantization_config", None)
    folder = local_folder(name)
    if name and (_is_quantised(folder) if folder else settings):
        where = (
            ", or the path at which the trainer has that checkpoint" if os.path.isdir(name) else ""
        )
        return f"Pass the Publisher quantize={json.dumps(name)}{where}."
    # The engine was given its format apart from its checkpoint, as by --hf-overrides.
    if isinstance(settings, dict) and settings:
        return f"Pass the Publisher quantize={settings!r}."
    return "Pass the Publisher quantize=, with the engine's checkpoint or its quantization_config."


def _is_quantised(folder: Path) -> bool:
    try:
        config = read_json(folder / CONFIG)
    except BadModel:
        return False
    parts = (config, config.get("text_config"))
    stated = any(isinstance(part, dict) and part.get("quantization_config") for part in parts)
    return stated or (folder / "hf_quant_config.json").is_file()

"""Finds the folder from which a model was loaded."""

import os
from pathlib import Path

from kuberefit.store.checkpoints import CONFIG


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

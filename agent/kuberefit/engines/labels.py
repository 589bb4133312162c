"""Puts an adapter's version into the label of that adapter's completions, as in "7;math=3".

An engine has one label, and cuts a completion into spans wherever that label changes. So between
the engine's own processes the label carries the versions of all adapters, and the process that
answers a request keeps only the one that the request has used. This module imports little.
"""

import json
from collections.abc import Mapping
from functools import lru_cache

_MARK = "|kuberefit-adapters="


def with_adapters(label: str, versions: Mapping[str, int]) -> str:
    """Make the label for inside the engine, from the model's label and its adapters' versions."""
    model = for_request(label, None)
    return f"{model}{_MARK}{json.dumps(versions, sort_keys=True)}" if versions else model


def for_request(label: str, adapter: str | None) -> str:
    """Return what a request for that adapter, or for none, is told of such a label."""
    model, versions = _parse(label)
    return f"{model};{adapter}={versions[adapter]}" if adapter in versions else model


@lru_cache(maxsize=16)
def _parse(label: str) -> tuple[str, dict[str | None, int]]:
    model, marked, versions = label.partition(_MARK)
    return model, json.loads(versions) if marked else {}

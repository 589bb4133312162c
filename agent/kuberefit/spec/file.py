"""Reads the RefitJob out of a YAML file, which may have other resources beside it."""

from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from kuberefit.errors import RefitError
from kuberefit.spec.schema import admit
from kuberefit.spec.steering import Steering

MAX_FILE_BYTES = 1 << 20


class _YamlLoader(Composer, yaml.CSafeLoader):
    """libyaml's parser takes tabs where kubectl does. Its composer would crash on deep nesting."""

    def __init__(self, content: bytes) -> None:
        yaml.CSafeLoader.__init__(self, content)
        Composer.__init__(self)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Only the last of two equal keys would count, and an edit be dropped in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise RefitError(f"line {key.start_mark.line + 1} sets {key.value} again")
                seen.add(key.value)
        return node


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RefitError(str(error.strerror)) from None


def parse(content: bytes) -> Steering:
    if len(content) > MAX_FILE_BYTES:
        raise RefitError("it has over 1 MiB")
    try:
        documents = [each for each in yaml.load_all(content, _YamlLoader) if isinstance(each, dict)]
    except RefitError:
        raise
    except Exception as error:  # A value with a wrong tag can raise anything.
        raise RefitError(f"it is not valid YAML: {' '.join(str(error).split()):.300}") from None
    # `kubectl get` writes a list.
    listed = [
        item for each in documents if isinstance(each.get("items"), list) for item in each["items"]
    ]
    jobs = [
        each
        for each in documents + listed
        if isinstance(each, dict) and each.get("kind") == "RefitJob"
    ]
    if len(jobs) != 1:
        raise RefitError(f"it must have one document with kind: RefitJob, and has {len(jobs)}")
    return Steering.parse(admit(jobs[0]))

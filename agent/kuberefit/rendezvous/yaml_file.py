"""Reads a file of YAML, within limits that keep a small file from costing much time or memory."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.composer import Composer

from kuberefit.errors import RefitError

MAX_FILE_BYTES = 1 << 20
# These count what aliases stand for, each time that they are used.
MAX_VALUES = 50_000
MAX_DEPTH = 64
# Python takes quadratic time over a long number, and then refuses to print it.
MAX_NUMBER_LENGTH = 64
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


class _Extent(NamedTuple):
    """How large a value is with its aliases written out."""

    values: int
    characters: int
    depth: int


class _Loader(Composer, yaml.CSafeLoader):
    """Parses with libyaml, which takes tabs as kubectl does. Its composer crashes on deep nests."""

    def __init__(self, content: bytes) -> None:
        yaml.CSafeLoader.__init__(self, content)
        Composer.__init__(self)
        self._extents: dict[yaml.Node, _Extent] = {}
        # Of the whole file so far, and of the place that is being read.
        self._values = self._characters = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        line, values, characters = event.start_mark.line + 1, self._values, self._characters
        self._depth += 1
        self._check(line, self._depth)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if (extent := self._extents.get(node)) is None:
                raise RefitError(f"line {line} has an alias within what it names")
            self._values += extent.values
            self._characters += extent.characters
        else:
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            depth = 1 + max((self._extents[each].depth for each in _children(node)), default=0)
            extent = _Extent(self._values - values, self._characters - characters, depth)
            self._extents[node] = extent
        self._check(line, self._depth + extent.depth)
        if node.tag in _NUMBERS and len(node.value) > MAX_NUMBER_LENGTH:
            raise RefitError(f"line {line} has a number of over {MAX_NUMBER_LENGTH} characters")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a key that is set twice, since one of the two would be dropped in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise RefitError(f"line {key.start_mark.line + 1} sets {key.value:.100} again")
                seen.add(key.value)
        return node

    def _check(self, line: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RefitError(f"line {line} is nested over {MAX_DEPTH} deep")
        if self._values > MAX_VALUES or self._characters > MAX_FILE_BYTES:
            raise RefitError(
                f"by line {line} it has over {MAX_VALUES} values or 1 MiB, with its aliases "
                "written out"
            )


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def read(path: Path) -> bytes:
    """Return the file's bytes, or as many of them as show that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RefitError(str(error.strerror)) from None


def load(content: bytes) -> list[Any]:
    """Return the file's documents, or raise a RefitError that says what is wrong with it."""
    if len(content) > MAX_FILE_BYTES:
        raise RefitError("it has over 1 MiB")
    try:
        return list(yaml.load_all(content, _Loader))
    except RefitError:
        raise
    except Exception as error:  # A value with a wrong tag can raise anything.
        raise RefitError(f"it is not valid YAML: {' '.join(str(error).split()):.300}") from None

"""What a store needs of a folder or a bucket: named files that are written whole or not at all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import xxhash
from google.protobuf.message import DecodeError, Message

from kuberefit.errors import RefitError
from kuberefit.net.protocol import M

# A record or a tiling. A model of 10 TB needs half of that.
MAX_DESCRIPTION_BYTES = 1 << 30
CHECKSUM_BYTES = 16
# Large files are read and written in pieces of this size.
PIECE_BYTES = 8 << 20

Piece = bytes | memoryview


class BadStore(RefitError):
    """A store's folder or bucket cannot be used."""


class Away(BadStore):
    """A bucket does not answer, or refuses. That says nothing of what it holds."""


class NoRoom(BadStore):
    """A disk is full."""


class Conflict(BadStore):
    """A file is not as a conditional write requires."""


class Damaged(BadStore):
    """A file is missing, or does not hold what was written to it. It is called `name` there."""

    def __init__(self, objects: Objects, name: str, fault: str) -> None:
        super().__init__(f"{objects.where(name)} is damaged: {fault}.")
        self.name = name


class Missing(Damaged):
    def __init__(self, objects: Objects, name: str) -> None:
        super().__init__(objects, name, "it is missing")


class Unreadable(Damaged):
    """One file cannot be read now, which says nothing of what it holds."""

    def __init__(self, objects: Objects, name: str, error: OSError) -> None:
        BadStore.__init__(self, f"Cannot read {objects.where(name)} now: {error.strerror}.")
        self.name = name


class Stamp(NamedTuple):
    """What changes when somebody writes to a file. The tag is empty where it is not known."""

    nbytes: int
    tag: str = ""

    def matches(self, found: Stamp) -> bool:
        return self.nbytes == found.nbytes and self.tag in ("", found.tag)


class Tagged(NamedTuple):
    """A small file's bytes, with what `Objects.swap` needs to replace just that version of it."""

    data: bytes
    tag: str


class Objects(ABC):
    """Reads and writes a store's files by their names, which have slashes. Any thread may call it.

    Reads raise Damaged or Away, and writes another BadStore.
    """

    url: str
    # Whether it is a folder, where a look costs nothing and locks keep processes apart.
    is_local: bool

    def where(self, name: str) -> str:
        return f"{self.url}/{name}"

    @abstractmethod
    def files_in(self, folder: str) -> dict[str, Stamp]:
        """List the files by their full names. A folder that is not there has none."""

    @abstractmethod
    def folders_in(self, folder: str) -> list[str]:
        """List the folders by their own names."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """Read a whole file. One that has over `limit` bytes is damaged."""

    @abstractmethod
    def read_into(self, name: str, offset: int, memory: memoryview) -> None: ...

    @abstractmethod
    def read_tagged(self, name: str, limit: int, known: Tagged | None = None) -> Tagged | None:
        """Read a small file that can change, with a short timeout. Return None if it is absent."""

    @abstractmethod
    def write(self, name: str, pieces: Iterable[Piece], at_most: int = 0) -> Stamp:
        """Write a file. `at_most` bounds its size, if it may have thousands of pieces."""

    @abstractmethod
    def swap(self, name: str, data: bytes, tag: str | None) -> str:
        """Replace the version that has this tag, or with None make the file. Return the new tag."""

    @abstractmethod
    def delete(self, names: list[str]) -> None: ...

    def delete_folder(self, folder: str) -> None:  # noqa: B027
        """Delete a folder if it is empty, where folders exist apart from their files."""

    def probe(self) -> str:
        """Say why `swap` cannot be trusted, or return "". Some servers ignore its condition."""
        return ""

    def keep_locked(self) -> None:  # noqa: B027
        """Take the writer's lock again where there is one, if somebody has removed it."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keep the writer from deleting anything meanwhile, where locks can."""
        yield

    @contextmanager
    def pruning(self) -> Iterator[bool]:
        """Keep readers out, or give False if one is reading. The writer does not wait for it."""
        yield True

    def write_message(self, name: str, message: Message) -> Stamp:
        if len(data := sealed(message)) > MAX_DESCRIPTION_BYTES:
            raise BadStore(f"{self.where(name)} would take over {MAX_DESCRIPTION_BYTES} bytes.")
        return self.write(name, [data])

    def read_message(self, name: str, kind: type[M]) -> M:
        return self.unsealed(name, self.read(name, MAX_DESCRIPTION_BYTES), kind)

    def unsealed(self, name: str, data: bytes, kind: type[M]) -> M:
        body = memoryview(data)[CHECKSUM_BYTES:]
        if data[:CHECKSUM_BYTES] != xxhash.xxh3_128_digest(body):
            raise Damaged(self, name, "it does not match its checksum")
        try:
            return kind.FromString(bytes(body))
        except DecodeError:
            raise Damaged(self, name, "it is not what its name says") from None


def sealed(message: Message) -> bytes:
    data = message.SerializeToString(deterministic=True)
    return xxhash.xxh3_128_digest(data) + data

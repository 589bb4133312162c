"""A store's folder, and how a file gets into it whole or not at all.

docs/store-format.md describes what lies there. The files hold weights, so other users get no access
to them. The group does only in a folder with the setgid bit, as a pod's fsGroup gives its volume.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import xxhash
from google.protobuf.message import Message

from kuberefit.errors import RefitError
from kuberefit.net.protocol import DEFAULT_NAME, release

FORMAT = 1
MARKER = "kuberefit-store.json"
# Of a file that is still being written.
PARTIAL = ".partial"
_CHECKSUM_BYTES = 16


class BadStore(RefitError):
    """A store's folder cannot be used."""


class Damaged(BadStore):
    """A file is missing, or does not hold what was written to it."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"{path} is damaged: {fault}.")


class Folder:
    """Finds the files of one store. Making one raises unless this release can read it."""

    def __init__(self, path: Path) -> None:
        self.path, marker = path, path / MARKER
        try:
            found = json.loads(marker.read_bytes())["format"]
        except OSError as error:
            raise BadStore(f"{path} is not a store. {marker}: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError):
            raise Damaged(marker, 'it should hold {"format": NUMBER}') from None
        if found != FORMAT:
            raise BadStore(
                f"{path} is a store of format {found!r:.20}, and kuberefit {release()} reads "
                f"only format {FORMAT}. Use the release that wrote it, or a later one."
            )

    @classmethod
    @contextmanager
    def owned(cls, path: Path) -> Iterator["Folder"]:
        """Lock the store for the one process that writes to it, and make it if there is none."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            with open(path / "writer.lock", "ab", opener=_open_privately) as lock:
                if not _try_lock(lock):
                    raise BadStore(f"Another store is running on {path}.")
                if not (path / MARKER).exists() and not (path / "sets").exists():
                    with replacing(path / MARKER) as file:
                        file.write(json.dumps({"format": FORMAT}).encode() + b"\n")
                folder = cls(path)
                # A folder that existed may have files that are open to all.
                for name in ("writer.lock", MARKER, "sets"):
                    with suppress(FileNotFoundError, PermissionError):
                        mode = stat.S_IMODE((path / name).stat().st_mode)
                        (path / name).chmod(mode & ~_withheld_bits(path))
                yield folder
        except OSError as error:
            raise BadStore(f"Cannot keep a store in {path}: {error.strerror}.") from None

    def of_set(self, weight_set: str) -> Path:
        """Return a set's folder. Its name is a user's text, so only the hash goes into a path."""
        name = xxhash.xxh3_128_hexdigest(weight_set.encode()) if weight_set else DEFAULT_NAME
        return self.path / "sets" / name

    def of_every_set(self) -> list[Path]:
        return sorted(self.path.glob("sets/*/"))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keep the writer, in another process, from deleting or overwriting anything meanwhile."""
        with (self.path / MARKER).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    @contextmanager
    def pruning(self) -> Iterator[bool]:
        """Keep readers out, or give False if one is reading. The writer does not wait for it."""
        with (self.path / MARKER).open("r+b") as file:
            yield _try_lock(file)


def _withheld_bits(folder: Path) -> int:
    return 0o007 if folder.stat().st_mode & stat.S_ISGID else 0o077


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666 & ~_withheld_bits(Path(path).parent))


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a private file that takes its name only once all of it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # Or it would keep its mode.
        with open(partial, "wb", opener=_open_privately) as file:
            yield file
            flush(file)
        partial.replace(path)
        flush_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """Open a file for reading. Whatever keeps it from being read counts as damage."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Damaged(path, str(error.strerror).lower()) from None


def write_message(path: Path, message: Message) -> None:
    data = message.SerializeToString()
    with replacing(path) as file:
        file.write(xxhash.xxh3_128_digest(data) + data)


def read_message(path: Path) -> bytes:
    with opened(path) as file:
        checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    if xxhash.xxh3_128_digest(data) != checksum:
        raise Damaged(path, "it does not match its checksum")
    return data


def is_intact(path: Path) -> bool:
    """Whether a message's file matches its checksum."""
    try:
        read_message(path)
    except Damaged:
        return False
    return True


def require_size(path: Path, nbytes: int) -> None:
    with opened(path) as file:
        if file.seek(0, os.SEEK_END) < nbytes:
            raise Damaged(path, "it is cut short")


def checksum_of(path: Path) -> bytes:
    checksum = xxhash.xxh3_128()
    with opened(path) as file:
        while piece := file.read(1 << 20):
            checksum.update(piece)
    return checksum.digest()

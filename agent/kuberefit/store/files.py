"""A store's folder, and how a file gets into it whole or not at all.

docs/store-format.md describes what lies there. The files hold weights, so other users get no access
to them. The group does only in a folder with the setgid bit, as a pod's fsGroup gives its volume.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash
from google.protobuf.message import Message

from kuberefit.errors import RefitError
from kuberefit.net.protocol import DEFAULT_NAME, MAX_NAME_LENGTH, release

FORMAT = 1
MARKER = "kuberefit-store.json"
LOCK = "writer.lock"
# Holds the name of the job whose versions these are.
OWNER = "job"
# Of a file that is still being written.
PARTIAL = ".partial"
# A record or a tiling. A model of 10 TB needs half of that.
MAX_DESCRIPTION_BYTES = 1 << 30
_CHECKSUM_BYTES = 16
_MARKER_BYTES = 4096

# A numbered file's path is a str. pathlib interns each name, and Python 3.12 never frees those.
AnyPath = str | Path


class BadStore(RefitError):
    """A store's folder cannot be used."""


class Damaged(BadStore):
    """A file is missing, or does not hold what was written to it."""

    def __init__(self, path: AnyPath, fault: str) -> None:
        super().__init__(f"{path} is damaged: {fault}.")


class Unreadable(Damaged):
    """A file cannot be read now, which says nothing of what it holds."""

    def __init__(self, path: AnyPath, error: OSError) -> None:
        BadStore.__init__(self, f"Cannot read {path} now: {error.strerror}.")


class Folder:
    """Finds the files of one store. Making one raises unless this release can read it."""

    def __init__(self, path: Path) -> None:
        self.path, marker = path, path / MARKER
        try:
            with marker.open("rb") as file:
                found = json.loads(file.read(_MARKER_BYTES))["format"]
        except OSError as error:
            raise BadStore(f"{path} is not a store. {marker}: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Damaged(marker, 'it should hold {"format": NUMBER}') from None
        if found != FORMAT:
            raise BadStore(
                f"{path} is a store of format {found!r:.20}, and kuberefit {release()} reads "
                f"only format {FORMAT}. Use the release that wrote it, or a later one."
            )

    @staticmethod
    @contextmanager
    def owned(path: Path) -> Iterator["OwnedFolder"]:
        """Lock the store for the one process that writes to it, and make it if there is none."""
        with ExitStack() as locks:
            try:
                folder = OwnedFolder(path, locks)
            except OSError as error:
                raise BadStore(f"Cannot keep a store in {path}: {error.strerror}.") from None
            yield folder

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


class OwnedFolder(Folder):
    """Holds a store's folder for its one writer. `locks` keeps the lock's file open."""

    def __init__(self, path: Path, locks: ExitStack) -> None:
        self.path, self._locks = path, locks
        self._lock()
        if not (path / MARKER).exists() and not (path / "sets").exists():
            self._write_marker()
        super().__init__(path)
        # A folder that existed may have files that are open to all.
        for name in (LOCK, MARKER, "sets"):
            with suppress(FileNotFoundError, PermissionError):
                mode = stat.S_IMODE((path / name).stat().st_mode)
                (path / name).chmod(mode & ~_withheld_bits(path))

    def restore(self) -> None:
        """Make the folder a store again, if somebody has emptied or removed it."""
        if not (self.path / LOCK).exists():
            self._lock()
        if not (self.path / MARKER).exists():
            self._write_marker()

    def owner(self) -> str:
        """Read the name of the job that the folder belongs to, or "" if it has none yet."""
        if not (self.path / OWNER).exists():
            return ""
        with opened(self.path / OWNER) as file:
            return file.read(MAX_NAME_LENGTH).decode("utf-8-sig", "replace").strip()

    def adopt(self, job: str) -> None:
        if job and not (self.path / OWNER).exists():
            with replacing(self.path / OWNER) as file:
                file.write(f"{job}\n".encode())

    @contextmanager
    def pruning(self) -> Iterator[bool]:
        """Keep readers out, or give False if one is reading. The writer does not wait for it."""
        with (self.path / MARKER).open("r+b") as file:
            yield _try_lock(file)

    def _lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            lock = stack.enter_context(open(self.path / LOCK, "ab", opener=_open_privately))
            if not _try_lock(lock):
                raise BadStore(f"Another store is running on {self.path}.")
            self._locks.push(stack.pop_all())

    def _write_marker(self) -> None:
        with replacing(self.path / MARKER) as file:
            file.write(json.dumps({"format": FORMAT}).encode() + b"\n")


def _folder_of(path: AnyPath) -> str:
    return os.path.dirname(path) or os.curdir


def _withheld_bits(folder: AnyPath) -> int:
    return 0o007 if os.stat(folder).st_mode & stat.S_ISGID else 0o077


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666 & ~_withheld_bits(_folder_of(path)))


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def replacing(path: AnyPath) -> Iterator[BinaryIO]:
    """Open a private file that takes its name only once all of it is on the disk."""
    partial = f"{path}{PARTIAL}"
    try:
        remove(partial)  # Or it would keep its mode.
        with open(partial, "wb", opener=_open_privately) as file:
            yield file
            flush(file)
        os.replace(partial, path)
        flush_folder(_folder_of(path))
    finally:
        remove(partial)


def remove(path: AnyPath) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def flush_folder(path: AnyPath) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def opened(path: AnyPath) -> Iterator[BufferedReader]:
    """Open a file for reading. One that is not there is damaged, and any other error may pass."""
    try:
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Damaged(path, "it is not a file")
            yield file
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise Damaged(path, str(error.strerror).lower()) from None
    except OSError as error:
        raise Unreadable(path, error) from None


class Stamp(NamedTuple):
    """What changes when somebody writes to a file."""

    nbytes: int
    modified: int

    @classmethod
    def of(cls, file: "AnyPath | os.DirEntry[str]") -> "Stamp":
        info = os.stat(file)
        return cls(info.st_size, info.st_mtime_ns)


def stamps_in(folder: Path) -> dict[str, Stamp]:
    """List a folder's files by name. A folder that is not there has none."""
    stamps = {}
    try:
        with suppress(FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    stamps[entry.name] = Stamp.of(entry)
    except OSError as error:
        raise Unreadable(folder, error) from None
    return stamps


def write_message(path: AnyPath, message: Message) -> None:
    data = message.SerializeToString()
    if len(data) + _CHECKSUM_BYTES > MAX_DESCRIPTION_BYTES:
        raise BadStore(f"{path} would take over {MAX_DESCRIPTION_BYTES} bytes.")
    with replacing(path) as file:
        file.write(xxhash.xxh3_128_digest(data) + data)


def read_message(path: AnyPath) -> bytes:
    """Return a record's or a tiling's message. Memory is taken for it only once it is verified."""
    with opened(path) as file:
        if Stamp.of(path).nbytes > MAX_DESCRIPTION_BYTES:
            raise Damaged(path, f"it has over {MAX_DESCRIPTION_BYTES} bytes")
        if file.read(_CHECKSUM_BYTES) != _checksum_of_rest(file):
            raise Damaged(path, "it does not match its checksum")
        file.seek(_CHECKSUM_BYTES)
        return file.read()


def checksum_of(path: AnyPath) -> bytes:
    with opened(path) as file:
        return _checksum_of_rest(file)


def _checksum_of_rest(file: BufferedReader) -> bytes:
    checksum = xxhash.xxh3_128()
    while piece := file.read(1 << 20):
        checksum.update(piece)
    return checksum.digest()

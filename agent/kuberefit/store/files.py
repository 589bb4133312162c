"""A store in a folder, and how a file gets into it whole or not at all.

The files hold weights, so other users get no access to them. The group does only in a folder with
the setgid bit, as a pod's fsGroup gives its volume. A file's path is a str, since pathlib interns
each name, and Python 3.12 never frees those.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import xxhash

from kuberefit.net.protocol import M
from kuberefit.store.objects import (
    CHECKSUM_BYTES,
    MAX_DESCRIPTION_BYTES,
    PIECE_BYTES,
    BadStore,
    Conflict,
    Damaged,
    Missing,
    NoRoom,
    Objects,
    Piece,
    Stamp,
    Tagged,
    Unreadable,
)

MARKER = "kuberefit-store.json"
LOCK = "writer.lock"
# Of a file that is still being written.
PARTIAL = ".partial"

AnyPath = str | Path


class Folder(Objects):
    """Keeps a store's files in a folder, which other machines may share."""

    is_local = True

    def __init__(self, path: AnyPath) -> None:
        self.url = str(Path(path))
        self._locks = ExitStack()

    def lock(self) -> None:
        """Make the folder, and hold it for the one process that writes. It may be called again."""
        path = Path(self.url)
        try:
            path.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                lock = stack.enter_context(open(path / LOCK, "ab", opener=_open_privately))
                if not _try_lock(lock):
                    raise BadStore(f"Another store is running on {path}.")
                self._locks.push(stack.pop_all())
            # A folder that existed may have files that are open to all.
            for name in (LOCK, MARKER, "sets"):
                with suppress(FileNotFoundError, PermissionError):
                    mode = stat.S_IMODE((path / name).stat().st_mode)
                    (path / name).chmod(mode & ~_withheld_bits(path))
        except OSError as error:
            raise BadStore(f"Cannot keep a store in {path}: {error.strerror}.") from None

    def keep_locked(self) -> None:
        if not os.path.exists(self.where(LOCK)):
            self.lock()

    def unlock(self) -> None:
        self._locks.close()

    def files_in(self, folder: str) -> dict[str, Stamp]:
        found = {}
        for entry in self._entries(folder):
            with suppress(FileNotFoundError):
                found[f"{folder}/{entry.name}"] = _stamp(entry.stat())
        return found

    def folders_in(self, folder: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(folder) if entry.is_dir())

    def read(self, name: str, limit: int) -> bytes:
        with self._opened(name) as file:
            if (nbytes := os.fstat(file.fileno()).st_size) > limit:
                raise Damaged(self, name, f"it has over {limit} bytes")
            return file.read(nbytes)

    def read_message(self, name: str, kind: type[M]) -> M:
        """Take memory for a large file only once it has matched its checksum."""
        with self._opened(name) as file:
            if PIECE_BYTES < os.fstat(file.fileno()).st_size <= MAX_DESCRIPTION_BYTES:
                stated, checksum = file.read(CHECKSUM_BYTES), xxhash.xxh3_128()
                while piece := file.read(1 << 20):
                    checksum.update(piece)
                if stated != checksum.digest():
                    raise Damaged(self, name, "it does not match its checksum")
        return super().read_message(name, kind)

    def read_into(self, name: str, offset: int, memory: memoryview) -> None:
        # With no mapping, in which a truncated file or a bad block would kill the process.
        with self._opened(name) as file:
            file.seek(offset)
            if file.readinto(memory) < len(memory):
                raise Damaged(self, name, "it is cut short")

    def read_tagged(self, name: str, limit: int, known: Tagged | None = None) -> Tagged | None:
        try:
            data = self.read(name, limit)
        except Missing:
            return None
        return Tagged(data, xxhash.xxh3_128_hexdigest(data))

    def write(self, name: str, pieces: Iterable[Piece], at_most: int = 0) -> Stamp:
        path = self.where(name)
        with self._writing():
            self._make_folder(os.path.dirname(path))
            with replacing(path) as file:
                file.writelines(pieces)
            return _stamp(os.stat(path))

    def swap(self, name: str, data: bytes, tag: str | None) -> str:
        """Compare and replace a file. The writer's lock is what makes that one step."""
        found = self.read_tagged(name, 1 << 30)
        if tag != (found.tag if found else None):
            raise Conflict(f"{self.where(name)} has changed.")
        self.write(name, [data])
        return xxhash.xxh3_128_hexdigest(data)

    def delete(self, names: list[str]) -> None:
        with self._writing():
            for name in names:
                remove(self.where(name))

    def delete_folder(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.where(folder))

    @contextmanager
    def reading(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self._reading(MARKER):
                file = stack.enter_context(open(self.where(MARKER), "rb"))
                fcntl.flock(file, fcntl.LOCK_SH)
            yield

    @contextmanager
    def pruning(self) -> Iterator[bool]:
        with self._writing(), open(self.where(MARKER), "r+b") as file:
            yield _try_lock(file)

    def _entries(self, folder: str) -> list["os.DirEntry[str]"]:
        try:
            with os.scandir(self.where(folder)) as entries:
                return list(entries)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise Unreadable(self, folder, error) from None

    def _make_folder(self, path: str) -> None:
        """Make it with the mode of the store's own, but never the store's folder itself."""
        if path != self.url and not os.path.isdir(path):
            self._make_folder(parent := os.path.dirname(path))
            with suppress(FileExistsError):
                os.mkdir(path)
                withheld = _withheld_bits(parent)
                os.chmod(path, 0o777 & ~withheld | os.stat(path).st_mode & stat.S_ISGID)
            flush_folder(parent)

    @contextmanager
    def _opened(self, name: str) -> Iterator[BufferedReader]:
        with self._reading(name), open(self.where(name), "rb", opener=_open_at_once) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Damaged(self, name, "it is not a file")
            yield file

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise Missing(self, name) from None
        except (IsADirectoryError, NotADirectoryError) as error:
            raise Damaged(self, name, str(error.strerror).lower()) from None
        except OSError as error:
            raise Unreadable(self, name, error) from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else BadStore
            raise kind(f"Cannot write to {self.url}: {error.strerror}.") from None


def _stamp(info: os.stat_result) -> Stamp:
    return Stamp(info.st_size, str(info.st_mtime_ns))


def _folder_of(path: AnyPath) -> str:
    return os.path.dirname(path) or os.curdir


def _withheld_bits(folder: AnyPath) -> int:
    return 0o007 if os.stat(folder).st_mode & stat.S_ISGID else 0o077


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666 & ~_withheld_bits(_folder_of(path)))


def _open_at_once(path: str, flags: int) -> int:
    """Open also a named pipe without waiting for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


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
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        flush_folder(_folder_of(path))
    finally:
        remove(partial)


def remove(path: AnyPath) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def flush_folder(path: AnyPath) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

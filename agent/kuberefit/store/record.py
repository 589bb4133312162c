"""One stored revision, and the names of its files."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE
from kuberefit.store.tiling import Cut
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.store_pb2 import StoredRecord
from kuberefit.wire import codec
from kuberefit.wire.protocol import Key


class FileKind(StrEnum):
    """What a numbered file holds."""

    RECORD = "record"
    # The record of a revision that is no longer kept, but whose changes later ones build on.
    DROPPED = "dropped"
    WHOLE = "whole"
    CHANGES = "changes"


def numbered(folder: Path, number: int, kind: FileKind) -> Path:
    return folder / f"{number:08d}.{kind}"


def tiling_file(folder: Path, manifest: str) -> Path:
    return folder / f"{manifest}.tiling"


@dataclass(eq=False)
class Record:
    """Records are numbered as they are written. Those of one chain have consecutive numbers."""

    folder: Path
    number: int
    message: StoredRecord
    cut: Cut
    kind: FileKind = FileKind.RECORD

    @property
    def commit(self) -> Commit:
        return self.message.commit

    @property
    def key(self) -> Key:
        return self.commit.run_id, self.commit.version

    @property
    def path(self) -> Path:
        return numbered(self.folder, self.number, self.kind)

    @property
    def begins_chain(self) -> bool:
        return not self.message.HasField("changes")

    @property
    def whole_file(self) -> Path:
        return numbered(self.folder, self.message.whole, FileKind.WHOLE)

    @property
    def changes_file(self) -> Path:
        return numbered(self.folder, self.number, FileKind.CHANGES)

    @cached_property
    def digests(self) -> Ints:
        return codec.decode_ints(self.message.digests, len(self.cut.numbers))

    @cached_property
    def patch_sizes(self) -> Ints:
        return codec.decode_ints(self.message.changes.sizes, len(self.cut.numbers))

    @cached_property
    def starts(self) -> Ints:
        """Where things lie in the changes' file, which has all patches and then all whole tiles.

        The first row is for patches, and the second for whole tiles. Each has a column for each
        tile, and one more for where the last ends.
        """
        sizes, tile_sizes = self.patch_sizes, self.cut.tiling.places.sizes
        lengths = np.stack([np.maximum(sizes, 0), np.where(sizes == WHOLE, tile_sizes, 0)])
        return np.cumsum(np.pad(lengths, ((0, 0), (1, 0)))).reshape(2, -1)

    @property
    def changes_bytes(self) -> int:
        return 0 if self.begins_chain else int(self.starts[-1, -1])

"""Whom to ask for a version, and the layouts that say what it consists of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kuberefit.errors import TransferFailed, VersionGone
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import Document
from kuberefit.net.mover import Mover, at_once
from kuberefit.net.tileset import tile_numbers, trainer_ranks
from kuberefit.tiles.layout import Assembly, assemble
from kuberefit.v1.documents_pb2 import Sealed
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.rendezvous_pb2 import Holding


class Lookup(Protocol):
    """What the data path needs of the rendezvous."""

    def find_holders(self, commit: Commit) -> list[Holding]: ...

    def fetch(self, names: Iterable[str]) -> list[Sealed]: ...


@dataclass(frozen=True, eq=False)
class VersionIndex:
    """All tiles of the versions that have one manifest. It keeps their documents for peers."""

    manifest: Document
    layouts: list[Document]
    assembly: Assembly

    def numbers(self, rows: Ints) -> Ints:
        """What peers call these rows of the assembly's tiles."""
        ranks = self.assembly.ranks(rows)
        return tile_numbers(ranks, rows - self.assembly.starts[ranks])

    def rows(self, tiles: Ints) -> Ints:
        """The inverse of numbers()."""
        ranks = trainer_ranks(tiles)
        rows: Ints = self.assembly.starts[ranks] + tiles - tile_numbers(ranks, 0 * tiles)
        return rows

    def name_of(self, tile: int) -> str:
        row = int(self.rows(np.array(tile)))
        name, box = next(self.assembly.tiles[row : row + 1].boxes(self.assembly.catalog))
        return f"{name}{box}"


class Holders:
    """Remembers a run's trainers, so that a warm refit asks the rendezvous nothing."""

    def __init__(self, mover: Mover, lookup: Lookup) -> None:
        self._mover, self._lookup = mover, lookup
        self._trainers: tuple[str, list[Holding]] = "", []

    def each_list(self, commit: Commit) -> Iterator[list[Holding]]:
        """The trainers as last seen. For a caller that goes on, all holders as they are now."""
        run_id, trainers = self._trainers
        if run_id == commit.run_id:
            yield trainers
        holdings = self._lookup.find_holders(commit)
        self._trainers = commit.run_id, [h for h in holdings if h.HasField("trainer_rank")]
        yield holdings

    def index(self, commit: Commit) -> VersionIndex:
        """Raises IncompleteRefit unless the version's shards cover every tensor."""
        library = self._mover.library
        brought = [] if library.get(commit.manifest) else self._lookup.fetch([commit.manifest])
        manifest = next(iter(library.admit(brought)), None) or library.get(commit.manifest)
        if manifest is None:
            raise VersionGone(f"Nobody holds version {commit.version} any more.")
        layouts = self._documents(commit, list(manifest.body.manifest.layouts))
        catalogs = self._documents(commit, [layout.body.layout.catalog for layout in layouts])
        assembly = assemble([layout.layout for layout in layouts])
        del catalogs  # The library holds documents weakly. From here on the layouts hold these.
        return VersionIndex(manifest, layouts, assembly)

    def _documents(self, commit: Commit, names: list[str]) -> list[Document]:
        """One for each trainer rank: from that rank, or else from a replica."""
        found = {name: self._mover.library.get(name) for name in names}
        errors: list[str] = []

        def ask(question: tuple[Holding, list[str]]) -> None:
            try:
                found.update((each.id, each) for each in self._mover.documents(*question))
            except TransferFailed as error:
                errors.append(f" Cannot read from {question[0].label}: {error}")

        lists = self.each_list(commit)
        with suppress(StopIteration):
            while None in found.values():
                holdings = next(lists)
                trainers = [h for h in holdings if h.HasField("trainer_rank") and not h.in_rank]
                makers = {names[h.trainer_rank]: h for h in trainers if h.trainer_rank < len(names)}
                at_once(ask, [(h, [name]) for name, h in makers.items() if found[name] is None])
                for replica in (h for h in holdings if not h.HasField("trainer_rank")):
                    if missing := [name for name, document in found.items() if document is None]:
                        ask((replica, missing))
        documents = [document for name in names if (document := found[name])]
        if len(documents) < len(names):
            rank = next(rank for rank, name in enumerate(names) if found[name] is None)
            raise TransferFailed(
                f"Nobody holds trainer rank {rank}'s layout of version {commit.version}."
                + "".join(errors[-1:])
            )
        return documents

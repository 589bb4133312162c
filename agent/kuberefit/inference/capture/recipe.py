"""Recipes: what an engine rank needs of a version, and how it installs that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kuberefit.errors import IncompleteRefit, InstallFailed, UnsupportedReshard
from kuberefit.inference.capture import refusals, slots
from kuberefit.inference.capture.addresses import addresses_kept
from kuberefit.inference.capture.dryrun import DryRun, Loading
from kuberefit.inference.capture.trace import MARK, bytes_of, installing
from kuberefit.inference.capture.weights import Load, TensorPool, Weights
from kuberefit.inference.layouts.maps import Mapped
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import Box, BoxIndex, subtract
from kuberefit.tiles.tiling import Tiling

# Writes the values of a box of a source into a tensor of that box's shape.
Fetch = Callable[[str, Box, Tensor], None]


@dataclass(frozen=True)
class ProofFetch:
    """A Fetch that knows the tiles' digests in its version, and in the last that was proved."""

    fetch: Fetch
    tiles: Tiling
    digests: Ints
    proved: Ints | None

    def __call__(self, name: str, box: Box, into: Tensor) -> None:
        self.fetch(name, box, into)

    def unchanged(self, names: frozenset[str]) -> bool:
        if self.proved is None:
            return False
        changed = self.tiles.boxes.tensor[self.digests != self.proved].tolist()
        return names.isdisjoint(map(self.tiles.catalog.names.__getitem__, changed))


# A cached copy, as (destination, source).
Copy = tuple[Tensor | Mapped, Tensor]


class CachedCopies(Protocol):
    """Says where the values of some sources go."""

    # Disjoint boxes for each source, under the names in `Catalog.tensors`.
    needs: dict[str, list[Box]]

    def copies(self, name: str, box: Box, data: Tensor) -> Sequence[Copy]:
        """Return the cached copies from `data`, which is `box` of a source."""


class Route(CachedCopies, Protocol):
    """One way to install a version. Its copies never change, so a rank binds them once."""

    def prove(self, fetch: Fetch) -> None:
        """Raise if these values make no whole refit. It writes nothing, so the model may serve."""

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        """Call `copy`, which does all the cached copies, and do whatever else the loader does."""


class Installable(Route, Protocol):
    """What an engine rank uses of a recipe. An engine's plugin wraps its own steps around one."""

    # The distinct source bytes that the loader reads.
    needed_bytes: int
    # The published names that the loader ignored.
    unused: tuple[str, ...]
    # Those of them that some other rank must have a place for.
    unplaced: tuple[str, ...]

    def stale(self) -> bool:
        """Whether the model has changed so that it must be captured again."""

    def spot_check_stale(self) -> bool:
        """Do what stale() does for one part of a large model. Each call takes the next part."""

    def check(self) -> None:
        """Raise if the model cannot take a version now. It comes just before each install."""


class Routed(Installable, ABC):
    """A recipe that has other routes than itself, and learns which modules may take them.

    Modules are named by the `owner` of their Mapped destinations. No route needs more than it does.
    """

    # What the status says of the bytes that the last install has fetched, if the recipe knows more
    # than that the loader took them.
    why_fetched = ""

    @abstractmethod
    def route(self, intact: bool) -> Route:
        """Return the next install's route. `intact` says that the rank believes it holds a version.

        It is asked while the engine serves or sleeps, and again in the pause.
        """

    @abstractmethod
    def to_verify(self) -> CachedCopies | None:
        """Return Mapped copies for the modules that the engine's own steps have just written.

        It is asked after each install. The copies are not done, but compared with the live bytes.
        """

    @abstractmethod
    def verified(self, matched: set[Hashable], differing: set[Hashable]) -> None:
        """Hear which of those modules hold the version, as seen through their maps."""

    @abstractmethod
    def damaged(self, owners: set[Hashable]) -> None:
        """Hear, during a route's `copy`, of modules that have changed where no copy writes.

        The route must put them through the engine's own steps before its install returns.
        """


class Recipe(Installable, ABC):
    """Installs a version as a loader was seen to do in a dry run."""

    # The sources that go through the real loader.
    replayed: frozenset[str]
    # The names whose tensors the loader may change, and then ask for again.
    _mutated: Collection[str]
    unplaced: tuple[str, ...] = ()
    # What the real loader does that its capture did not show, once an install has found that.
    disproved = ""
    # The parameters of which the loader writes nothing, as far as that is known.
    unwritten: frozenset[str] = frozenset()
    # Why prove() could not tell whether the loader writes everything. install() then finds out.
    unproved = ""

    def __init__(self, run: DryRun) -> None:
        self._loading: Loading = run.loading
        self._inference = any(tensor.is_inference() for tensor in run.tensors)
        self.on_disproved: Callable[[str], object] = lambda reason: None
        self._sharded = slots.parameter_groups(run.loading.model)
        # None for a loader that may resize a tensor's storage, which a pool's does not allow.
        self._pool: TensorPool | None = TensorPool()

    @property
    def read(self) -> list[str]:
        """The sources that the loader reads. Any other in `needs` is only compared with one."""
        return [name for name in self.needs if name not in self._loading.equal]

    @abstractmethod
    def _finish(self, fetch: Fetch) -> None: ...

    def prove(self, fetch: Fetch) -> None:
        refusals.prove(self._loading, self.needs, fetch)

    def check(self) -> None:
        self._loading.check()

    def install(self, copy: Callable[[], None], fetch: Fetch) -> None:
        for group in self._sharded:
            group.reshard()
        copy()
        self._finish(fetch)

    def replay(self, fetch: Fetch, load: Load) -> None:
        """Do the whole install through `load`, which must read what the captured loader does.

        It is for an engine that swaps its parameters while it loads, and was captured on a twin.
        """
        self._call(load, lambda name: self._assemble(name, fetch))

    def _assemble(self, name: str, fetch: Fetch) -> Tensor:
        """Build a full tensor for the loader to keep. Only the parts that it reads take memory."""
        return self._assemble_in(self._pool, name, fetch)

    def _assemble_in(
        self, pool: TensorPool | None, name: str, fetch: Fetch, marks: int | None = 0
    ) -> Tensor:
        """Do that from `pool`. Outside those parts, `marks` elements show if they are read.

        With None all of them do, which takes the memory of the whole tensor.
        """
        source = self._loading.resolve(name)
        dtype, shape = self._loading.catalog.tensors[source]
        boxes = tuple(self.needs.get(source, ()))
        with torch.inference_mode(False):
            if pool is None:
                full = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            else:
                full = pool.empty(name, shape, getattr(torch, dtype), written=boxes)
        if marks is None:
            bytes_of(full.untyped_storage()).fill_(MARK)
        elif marks and full.numel():
            scattered = np.random.default_rng(0).integers(full.numel(), size=marks)
            bytes_of(full.untyped_storage()).numpy().reshape(full.numel(), -1)[scattered] = MARK
        for box in boxes:
            fetch(source, box, full if box.shape == shape else full[box.within(Box.whole(shape))])
        return full

    def _load(self, make: Callable[[str], Tensor], names: Sequence[str] | None = None) -> None:
        """Run the real loader on the live model, with `names` or else with all."""
        inference = self._inference or torch.is_inference_mode_enabled()
        with torch.inference_mode(inference), torch.no_grad(), addresses_kept(self._loading.model):
            self._call(self._loading.load, make, names)

    def _call(
        self, load: Load, make: Callable[[str], Tensor], names: Sequence[str] | None = None
    ) -> None:
        names = self._loading.names if names is None else names
        try:
            with installing():
                load(Weights(names, make, self._loading.paired, self._mutated))
        except (IncompleteRefit, UnsupportedReshard) as error:
            # To callers, these two mean that nothing was written.
            raise InstallFailed(f"The model may hold a part of the version. {error}") from error


class Blocks:
    """Disjoint boxes for each source, each with the tensor that holds its values."""

    def __init__(self, by_name: Mapping[str, Sequence[tuple[Box, Tensor]]]) -> None:
        self._by_name = by_name
        # A model with very many names has one block for most.
        several = ((name, own) for name, own in by_name.items() if len(own) > 1)
        self._indexes = {name: BoxIndex([box for box, _ in own]) for name, own in several}

    def copies(self, recipe: CachedCopies) -> list[Copy]:
        """Return all the recipe's cached copies. Raises unless the blocks cover what it needs."""
        pairs: list[Copy] = []
        for name, needs in recipe.needs.items():
            for need in needs:
                self._check_covered(name, need)
            own = self._by_name.get(name, ())
            pairs += [pair for box, data in own for pair in recipe.copies(name, box, data)]
        return pairs

    def fetch(self, name: str, box: Box, into: Tensor) -> None:
        for block, data in self._meeting(name, box):
            if block == box:
                into.copy_(data)
            elif (common := box.intersect(block)) is not None:
                into[common.within(box)].copy_(data[common.within(block)])

    def _meeting(self, name: str, box: Box) -> Sequence[tuple[Box, Tensor]]:
        """Return at least the blocks that meet the box."""
        own, index = self._by_name.get(name, ()), self._indexes.get(name)
        return [own[number] for number in index.meeting(box)] if index else own

    def _check_covered(self, name: str, need: Box) -> None:
        if need in (staged := [box for box, _ in self._meeting(name, need)]):
            return
        if sum(common.volume for box in staged if (common := need.intersect(box))) < need.volume:
            raise IncompleteRefit(f"{name}{subtract([need], staged)[0]} was not staged.")

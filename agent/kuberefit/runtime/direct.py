"""Direct mode: tiles land in the live parameters, or pass through a small scratch buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from kuberefit import accelerators
from kuberefit.buffers.memory import Buffer
from kuberefit.buffers.tensors import as_tensor, blocks_in
from kuberefit.capture import Recipe
from kuberefit.errors import TransferFailed
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.planning.packing import ALIGNMENT
from kuberefit.planning.plan import plan
from kuberefit.runtime.hub import region_of
from kuberefit.runtime.pull import Abandoned, Pull
from kuberefit.runtime.stager import Order
from kuberefit.runtime.version import open_version
from kuberefit.transport.base import Region, Transfer
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.wire.codec import MAX_TILE_BYTES

SCRATCH_BYTES = 4 * MAX_TILE_BYTES

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Wave:
    """Tiles that are pulled together: as many as the scratch buffer has room for."""

    tiles: Ints
    addresses: Ints
    # What to copy once each tile is verified. Nothing, for one that has landed in place.
    copies: list[Pairs]


class Direct:
    def __init__(self, devices: Callable[[], set[torch.device]]) -> None:
        self._devices = devices
        self._scratch: Buffer | None = None
        self._order: Order | None = None
        self._recipe: Recipe | None = None
        self._waves: list[Wave] = []
        self._regions: set[Region] = set()
        self._abandoned: list[Transfer] = []

    def prepare(self, order: Order, recipe: Recipe) -> None:
        known = self._order and self._order.plan is order.plan and self._recipe is recipe
        self._order = order
        if known:
            return
        self._recipe = None
        self._scratch = self._scratch or Buffer(SCRATCH_BYTES)
        regions = {region_of(self._scratch)}

        def route(name: str, box: Box, data: torch.Tensor) -> Pairs | int:
            pairs = recipe.copies(name, box, data)
            if len(pairs) != 1 or not _lands_as_it_is(*pairs[0], data):
                return pairs
            storage = pairs[0][0].untyped_storage()
            regions.add(Region(storage.data_ptr(), storage.nbytes(), owner=storage))
            return pairs[0][0].data_ptr()

        self._waves = list(self._cut_waves(order.plan.tiles, route))
        for region in regions - self._regions:
            order.hub.switch.register(region)
        for region in self._regions - regions:
            order.hub.switch.deregister(region)
        self._regions, self._recipe = regions, recipe

    def check_quiet(self) -> None:
        self._abandoned = [transfer for transfer in self._abandoned if not transfer.settled]
        if self._abandoned:
            raise TransferFailed(
                "A read that was given up may still land in the parameters, so no refit can start "
                "until its holder answers or dies."
            )

    def install(self, check: Callable[[], None]) -> Refit:
        order, recipe = self._order, self._recipe
        assert order and recipe
        pull = Pull(order.hub, order.version, order.transport, check)

        def run(wave: Wave) -> None:
            nonlocal pull

            def verified(rows: Ints) -> None:
                if pairs := [pair for row in rows.tolist() for pair in wave.copies[row]]:
                    accelerators.copy_all(pairs)

            try:
                pull.tiles(wave.tiles, wave.addresses, verified)
            except Abandoned:
                raise
            except TransferFailed:
                # The holders were looked up when the version was announced, maybe long ago.
                figures, version = (
                    pull.figures,
                    open_version(order.hub, order.version.commit, order.version),
                )
                pull = Pull(order.hub, version, order.transport, check)
                pull.figures = figures
                pull.tiles(wave.tiles, wave.addresses, verified)

        def read(name: str, box: Box) -> torch.Tensor:
            catalog = order.version.assembly.catalog
            whole = torch.empty(
                box.shape, dtype=getattr(torch, catalog.tensors[name].dtype), device="cpu"
            )

            def route(name: str, tile: Box, data: torch.Tensor) -> Pairs:
                common = tile.intersect(box)
                return (
                    []
                    if common is None
                    else [(whole[common.within(box)], data[common.within(tile)])]
                )

            tiles = plan(order.version.assembly, BoxTable.of(catalog, [(name, box)])).tiles
            for wave in self._cut_waves(tiles, route):
                run(wave)
            return whole

        try:
            for wave in self._waves:
                run(wave)
            recipe.finish(read)
        except Abandoned as error:
            self._abandoned += error.transfers
            raise TransferFailed(error) from None
        return pull.figures

    def _cut_waves(
        self, tiles: Ints, route: Callable[[str, Box, torch.Tensor], Pairs | int]
    ) -> Iterator[Wave]:
        """`route` gives the copies out of a tile in scratch, or an address for it to land at."""
        assert self._order and self._scratch
        version, scratch = self._order.version, self._scratch
        memory = as_tensor(scratch, self._devices())
        members: list[tuple[int, int, Pairs]] = []
        used = 0
        for tile, size in zip(tiles.tolist(), version.sizes[tiles].tolist(), strict=True):
            if used + size > scratch.nbytes:
                yield _wave(members)
                members, used = [], 0
            box = version.assembly.tiles[tile : tile + 1]
            way = route(*blocks_in(memory, version.assembly.catalog, box, np.array([used]))[0])
            if isinstance(way, int):
                members.append((tile, way, []))
            elif way:
                members.append((tile, scratch.address + used, way))
                used += size + -size % ALIGNMENT
        if members:
            yield _wave(members)


def _wave(members: list[tuple[int, int, Pairs]]) -> Wave:
    tiles, addresses, copies = zip(*members, strict=True)
    return Wave(np.array(tiles), np.array(addresses), list(copies))


def _lands_as_it_is(destination: torch.Tensor, source: torch.Tensor, tile: torch.Tensor) -> bool:
    """Digests are made on the host, so only host parameters can be verified where they are."""
    return (
        destination.is_cpu
        and destination.dtype == source.dtype
        and destination.nbytes == source.nbytes == tile.nbytes
        and destination.is_contiguous()
        and source.is_contiguous()
    )

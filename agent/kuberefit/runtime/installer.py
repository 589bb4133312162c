"""An engine rank's work on its model: capture, bind to what is staged, install."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from kuberefit import accelerators
from kuberefit.buffers.digests import digests
from kuberefit.buffers.memory import Buffer
from kuberefit.buffers.tensors import as_tensor, blocks_in
from kuberefit.capture import Recipe
from kuberefit.errors import InstallFailed
from kuberefit.geometry.box import Box, subtract
from kuberefit.geometry.catalog import Catalog, Ints
from kuberefit.geometry.table import BoxTable
from kuberefit.rendezvous.directory.explain import some
from kuberefit.runtime.direct import Direct
from kuberefit.runtime.stager import Order
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.wire import codec
from kuberefit.wire.protocol import copy, require

log = logging.getLogger(__name__)

MODES = ("staged", "direct", "device")
# Checking staged bytes again would lengthen every pause by half. So it is done only when they have
# waited for their install this much longer than their first tile waited for their last.
FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Bound:
    buffer: Buffer
    install: Callable[[], None]
    # In device mode, the copies that bring the blocks to the device ahead of the pause.
    upload: list[tuple[torch.Tensor, torch.Tensor]]
    tile_addresses: Ints
    tile_sizes: Ints


class Installer:
    """Its methods are never called at the same time."""

    def __init__(
        self,
        capture: Callable[[Catalog], Recipe],
        mode: str,
        devices: Callable[[], set[torch.device]],
    ) -> None:
        self._capture, self._mode, self._devices = capture, mode, devices
        self._catalog = Catalog({})
        self.recipe: Recipe | None = None
        self._bound: Bound | None = None
        self._fresh_until = 0.0
        self._direct = Direct(devices) if mode == "direct" else None

    def capture(self, request: pb.Capture) -> pb.Needs:
        self.recipe = self._bound = None
        catalog = self._catalog = codec.decode_catalog(request.catalog)
        recipe = self._capture(catalog)
        if recipe.unused:
            log.info("The loader ignores %d tensors: %s", len(recipe.unused), some(recipe.unused))
        needs = ((name, box) for name, boxes in recipe.needs.items() for box in boxes)
        boxes = codec.encode_boxes(BoxTable.of(catalog, needs))
        self.recipe = recipe
        return pb.Needs(boxes=boxes)

    def prepare(self, staged: pb.Staged, attachment: object) -> None:
        """All that can be done before the pause."""
        assert self.recipe is not None
        if self._direct and isinstance(attachment, Order):
            self._direct.prepare(attachment, self.recipe)
            return
        if isinstance(attachment, Buffer):
            self._bound = None
            self._bound = self._bind(self.recipe, staged, attachment)
        require(self._bound, "a staged version has no buffer")
        if self._bound and self._bound.upload:
            accelerators.copy_all(self._bound.upload)
        self._fresh_until = time.monotonic() + FRESH_SECONDS + staged.pull.stages.get("pull", 0)

    def intact(self, staged: pb.Staged) -> bool:
        """Whether the staged tiles still match their digests."""
        bound = self._bound
        if bound is None or bound.upload or time.monotonic() < self._fresh_until:
            return True
        found = digests(bound.tile_addresses, bound.tile_sizes)
        return codec.encode_ints(found) == staged.digests

    def release(self) -> None:
        self._bound = None

    def check(self, staged: pb.Staged) -> None:
        """Raises if an install must not start."""
        if self._direct:
            self._direct.check_quiet()
        elif self._bound is None or self._bound.buffer.stamp != staged.stamp:
            raise InstallFailed(
                f"Version {staged.commit.version} is no longer in the staging buffer."
            )

    def install(self, staged: pb.Staged, in_time: Callable[[], None]) -> Refit:
        assert self.recipe is not None
        refit, began = copy(staged.pull), time.perf_counter()
        devices = self._devices()
        accelerators.synchronize(devices)
        if self._direct:
            refit.MergeFrom(self._direct.install(in_time))
        elif self._bound:
            self._bound.install()
        accelerators.synchronize(devices)
        self.check(staged)
        refit.commit.CopyFrom(staged.commit)
        refit.needed_bytes = self.recipe.needed_bytes
        refit.pause_seconds = time.perf_counter() - began
        refit.stages["pull" if self._direct else "install"] = refit.pause_seconds
        refit.seconds = sum(refit.stages.values())
        return refit

    def _bind(self, recipe: Recipe, staged: pb.Staged, buffer: Buffer) -> Bound:
        catalog, devices = self._catalog, self._devices()
        boxes = codec.decode_boxes(staged.blocks, catalog)
        offsets, sizes = codec.decode_ints(staged.offsets, len(boxes)), boxes.nbytes(catalog)
        tile_offsets = codec.decode_ints(staged.tile_offsets)
        tile_sizes = codec.decode_ints(staged.tile_sizes, len(tile_offsets))
        require(
            buffer.contains(offsets, sizes) and buffer.contains(tile_offsets, tile_sizes),
            "a block lies outside its buffer",
        )
        buffer.populate()
        blocks = blocks_in(as_tensor(buffer, devices), catalog, boxes, offsets)
        upload = []
        if self._mode == "device":
            device = max(
                devices, key=lambda device: device.type != "cpu", default=torch.device("cpu")
            )
            padded = sizes + -sizes % 64
            mirror = accelerators.allocate(int(padded.sum()), device)
            host, blocks = blocks, blocks_in(mirror, catalog, boxes, np.cumsum(padded) - padded)
            upload = [(there[2], here[2]) for there, here in zip(blocks, host, strict=True)]
        install = recipe.bind(_disjoint(blocks, boxes))
        return Bound(buffer, install, upload, buffer.address + tile_offsets, tile_sizes)


def _disjoint(
    blocks: list[tuple[str, Box, torch.Tensor]], boxes: BoxTable
) -> dict[str, list[tuple[Box, torch.Tensor]]]:
    """Where trainer shards partly overlap, the earlier block gives the common part."""
    earlier = defaultdict(list)
    for mine, theirs in zip(*(rows.tolist() for rows in boxes.overlaps(boxes)), strict=True):
        if theirs < mine:
            earlier[mine].append(blocks[theirs][1])
    by_name: dict[str, list[tuple[Box, torch.Tensor]]] = defaultdict(list)
    for number, (name, box, tensor) in enumerate(blocks):
        parts = subtract([box], earlier.get(number, ()))
        by_name[name] += [(p, tensor if p == box else tensor[p.within(box)]) for p in parts]
    return dict(by_name)

"""An engine rank's work on its model: capture, bind to what the agent hands over, install."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from kuberefit import accelerators
from kuberefit.agent.loop import Agent
from kuberefit.capture import Installable
from kuberefit.errors import InstallFailed
from kuberefit.geometry.catalog import Catalog
from kuberefit.geometry.table import BoxTable
from kuberefit.memory.host import HostArena
from kuberefit.rank.direct import DirectInstall, DirectReader, Limits
from kuberefit.rank.in_place import Delivery, Written
from kuberefit.rank.staged import StagedInstall, StagingDamaged
from kuberefit.rank.tiles import OwnTiles
from kuberefit.transfer.patch_log import PatchLog, Step
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.wire import codec
from kuberefit.wire.pipe import Arenas
from kuberefit.wire.protocol import require
from kuberefit.wire.words import some

log = logging.getLogger(__name__)

MODES = ("staged", "direct", "device")


class Installer:
    """Its methods are never called at the same time."""

    def __init__(
        self,
        capture: Callable[[Catalog], Installable],
        mode: str,
        devices: Callable[[], set[torch.device]],
    ) -> None:
        self._capture, self._mode, self._devices = capture, mode, devices
        self._catalog = Catalog({})
        self.recipe: Installable | None = None
        self._tiles: OwnTiles | None = None
        self._bound: StagedInstall | DirectInstall | None = None
        self._reader: DirectReader | None = None
        # The last delivery whose values were found to make a whole refit.
        self._proved: Delivery | None = None
        # Those of the last handover. An arena that stays mapped costs no page faults next time.
        self._arenas: Arenas = {}

    def capture(self, request: pb.Capture) -> pb.Needs:
        self.forget_recipe()
        catalog = self._catalog = codec.decode_catalog(request.catalog)
        recipe = self._capture(catalog)
        if recipe.unused:
            log.info("The loader ignores %d tensors: %s", len(recipe.unused), some(recipe.unused))
        needs = ((name, box) for name, boxes in recipe.needs.items() for box in boxes)
        boxes = codec.encode_boxes(BoxTable.of(catalog, needs))
        self.recipe = recipe
        return pb.Needs(boxes=boxes)

    def prepare(self, handover: pb.Handover, arenas: Arenas, agent: Agent | None) -> Delivery:
        """All that can be done before the pause. `agent` is the embedded one, if there is one."""
        arena = arenas.get(handover.arena)
        if handover.HasField("tiles"):
            self._unbind()
            self._tiles = OwnTiles.decode(handover.tiles, self._catalog)
        elif isinstance(self._bound, StagedInstall) and self._bound.arena is not arena:
            self._unbind()
        require(self._tiles, "a version was handed over with no tiles")
        assert self._tiles and self.recipe
        if self._bound is None and self._mode == "direct":
            assert agent is not None
            self._reader = self._reader or DirectReader(agent)
            self._bound = DirectInstall(self.recipe, self._tiles, self._reader, self._devices())
        elif self._bound is None:
            require(isinstance(arena, HostArena), "a version was handed over with no arena")
            assert isinstance(arena, HostArena)
            self._bound = StagedInstall(
                self.recipe, self._tiles, arena, self._devices(), self._mirror()
            )
        count = len(self._tiles.boxes)
        steps = [Step.decode(changes, count, arenas) for changes in handover.changes]
        for step in steps:
            if step.arena and step.arena.id not in self._arenas:
                step.arena.populate()
        self._arenas = arenas
        delivery = Delivery(handover, codec.decode_ints(handover.digests, count), PatchLog(steps))
        self._bound.prepare(delivery)
        return delivery

    def prove_early(self, delivery: Delivery) -> None:
        """Outside the pause, if the values are at hand. Else check() does it."""
        if isinstance(self._bound, StagedInstall):
            with suppress(StagingDamaged):
                self._bound.prove(delivery)
                self._proved = delivery

    def check(self, delivery: Delivery, holds: Commit, refit: Refit, limits: Limits) -> None:
        """Raises if an install must not start. Its pulls, and the install's, go into `refit`."""
        if self._bound is None:
            version = delivery.handover.commit.version
            raise InstallFailed(f"The model changed as the install of version {version} began.")
        if self._reader:
            self._reader.begin(refit, limits)
        self._bound.check(delivery, holds)
        if self._proved is not delivery:
            self._bound.prove(delivery)
            self._proved = delivery

    def install(self, delivery: Delivery, holds: Commit, refit: Refit) -> None:
        """After check(). Adds its figures to `refit`."""
        assert self.recipe and self._bound
        began, pulled, written = time.perf_counter(), refit.stages["pull"], Written()
        devices = self._devices()
        accelerators.synchronize(devices)
        self._bound.install(delivery, holds, written)
        accelerators.synchronize(devices)
        written.record(refit)
        refit.needed_bytes = self.recipe.needed_bytes
        refit.stages["install"] += time.perf_counter() - began - (refit.stages["pull"] - pulled)

    def forget_recipe(self) -> None:
        self._unbind()
        self.recipe = self._tiles = None

    def close(self) -> None:
        self.forget_recipe()
        self._reader, self._arenas = None, {}

    def _unbind(self) -> None:
        bound, self._bound, self._proved = self._bound, None, None
        if bound:
            bound.close()

    def _mirror(self) -> torch.device | None:
        if self._mode != "device":
            return None
        return max(self._devices(), key=lambda d: d.type != "cpu", default=torch.device("cpu"))

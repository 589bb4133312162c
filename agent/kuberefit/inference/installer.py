"""Captures an engine rank's loader, binds it to what the agent hands over, and installs versions.

A handover goes through receive(), prefetch(), prepare() and prove_early() while the engine serves,
and through check() and install() in the pause. Only install() writes to the model, so whatever can
refuse a version belongs before it.

A binding holds raw addresses in the parameters and in staging. It is therefore dropped whenever the
recipe, the tiles or the arena is replaced.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING

import torch

from kuberefit.agent.pipe import Arenas
from kuberefit.errors import InstallFailed, TransferFailed
from kuberefit.inference.capture import bases
from kuberefit.inference.capture.recipe import Installable, Route, Routed
from kuberefit.inference.device_staging import DeviceStaging
from kuberefit.inference.direct import DirectInstall, Scratch
from kuberefit.inference.in_place import InstalledBytes, StagedVersion
from kuberefit.inference.install import Install
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.inference.staged import StagedInstall, StagingDamaged
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import (
    decode_catalog,
    decode_flags,
    decode_ints,
    decode_step,
    decode_tiling,
    encode_boxes,
    encode_flags,
)
from kuberefit.net.protocol import require, some
from kuberefit.net.timing import Limits
from kuberefit.tiles import accelerators, pinning
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.device import DeviceArena, can_hold_tiles
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.patch_log import PatchLog
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.v1.rendezvous_pb2 import Span
from kuberefit.v1.transport_pb2 import Contact

if TYPE_CHECKING:
    from kuberefit.inference.reader import TileReader

log = logging.getLogger(__name__)

# An engine that sleeps between installs goes back and forth between two routes.
KEPT_BINDINGS = 2


class Mode(StrEnum):
    """Where a version waits for the pause."""

    STAGED = "staged"
    DIRECT = "direct"
    DEVICE = "device"

    @classmethod
    def named(cls, name: object) -> Mode:
        if name not in list(cls):
            raise ValueError(f"mode must be one of {', '.join(cls)}, not {name!r}.")
        return cls(str(name))


class Installer:
    """Takes each handover from its arrival to its install, in any of the modes.

    Its methods are never called at the same time, but for prefetch() and repair(). `reader`
    gives the rank's own, and `name` is the one under which it would serve tiles.
    """

    def __init__(
        self,
        capture: Callable[[Catalog], Installable],
        devices: Callable[[], set[torch.device]],
        reader: Callable[[], TileReader],
        name: str,
    ) -> None:
        self._capture, self.devices = capture, devices
        self._make_reader, self._name = reader, name
        self._catalog = Catalog({})
        self.recipe: Installable | None = None
        # Whether check_model() raised when it was last called.
        self.model_refused = False
        # Compares the model with the base of the adapter that was last written into it, if any.
        self.check_base: Callable[[], None] | None = None
        self._tiles: Tiling | None = None
        self._tiles_id = ""
        # The routes that were last asked for, each bound to the tiles. The next install's is last.
        self._bindings: list[tuple[Route, Install]] = []
        self._recorded: LiveDigests = {}
        self._reader: TileReader | None = None
        # Direct mode has the first, and device mode the second unless the model is on no GPU.
        self._scratch: Scratch | None = None
        self._staging: DeviceStaging | None = None
        # Where the version lies whole. Direct mode has none.
        self._arena: HostArena | DeviceArena | None = None
        # The last handover whose values were found to make a whole refit.
        self._proved: StagedVersion | None = None
        # Those of the last handover. An arena that stays mapped costs no page faults next time.
        self._arenas: Arenas = {}

    @property
    def mover(self) -> Contact | None:
        """Where it serves its tiles, if it stages them on its GPU."""
        return self._reader.mover.contact if self._reader and self._staging else None

    @property
    def map_bytes(self) -> int:
        """The memory that the bound routes take for layout maps, with their tables and digests."""
        return sum(bound.in_place.live.map_bytes for _, bound in self._bindings)

    @property
    def patch_only(self) -> pb.PatchOnly | None:
        """What the agent is to hear after an install from its staging."""
        if self._staging or not isinstance(bound := self._bound, StagedInstall):
            return None
        return pb.PatchOnly(tiles=self._tiles_id, flags=encode_flags(bound.patch_only))

    @property
    def _bound(self) -> Install | None:
        return self._bindings[-1][1] if self._bindings else None

    @property
    def unplaced(self) -> list[Span]:
        """The runs of the catalog's tensors for which the model has no place."""
        return _spans(self._catalog, self.recipe.unplaced if self.recipe else ())

    def capture(self, request: pb.Capture, mode: Mode) -> pb.Needs:
        self.forget_recipe()
        catalog = self._catalog = decode_catalog(request.catalog)
        recipe = self._capture(catalog)
        if recipe.unused:
            log.info("The loader ignores %d tensors: %s", len(recipe.unused), some(recipe.unused))
        needs = ((name, box) for name, boxes in recipe.needs.items() for box in boxes)
        boxes = encode_boxes(BoxTable.of(catalog, needs))
        self._allocate_buffers(mode)
        self.recipe = recipe
        return pb.Needs(boxes=boxes, on_gpu=bool(accelerators.gpus(self.devices())))

    def try_capture(self, request: pb.Capture) -> list[Span]:
        """Raise what a capture would, or return what it leaves unplaced. Keep nothing of it."""
        catalog = decode_catalog(request.catalog)
        return _spans(catalog, self._capture(catalog).unplaced)

    # A handover goes through these in order, while the engine serves

    def receive(self, handover: pb.Handover, arenas: Arenas) -> StagedVersion:
        if handover.HasField("tiles"):
            self._unbind()
            self._tiles = self._arena = None
            tiles, self._tiles_id = decode_tiling(handover.tiles, self._catalog), handover.tiles.id
            self._tiles = self._staging.arrange(tiles) if self._staging else tiles
        require(self._tiles is not None, "a version was handed over with no tiles")
        assert self._tiles is not None
        arena = self._arena_of(self._tiles, arenas.get(handover.arena))
        if arena is not self._arena:
            self._unbind()
        self._arena, count = arena, len(self._tiles)
        steps = [decode_step(changes, count, arenas) for changes in handover.changes]
        for step in steps:
            if step.arena and step.arena.id not in self._arenas:
                step.arena.populate()
        self._arenas = arenas
        digests, behind = decode_ints(handover.digests, count), decode_flags(handover.behind, count)
        require(steps or not behind.any(), "staging is behind by no patches")
        return StagedVersion(handover, digests, PatchLog(steps), behind)

    def prefetch(self, staged: StagedVersion, limits: Limits) -> None:
        """Pull to the GPU, or pin staging. This is slow, so it leaves the model to others."""
        tiles, arena, staging, reader = self._tiles, self._arena, self._staging, self._reader
        if reader:
            reader.get_ready(staged.handover)
        if staging:
            staging.fill(staged, limits)
        elif tiles is not None and isinstance(arena, HostArena) and self._bound is None:
            gpu = next(iter(accelerators.gpus(self.devices())), None)
            pinning.unpin_all_but(arena, tiles.offsets, tiles.sizes)
            pinning.pin(arena, tiles.offsets, tiles.sizes, gpu, paced=True)

    def prepare(self, staged: StagedVersion, holds: Commit) -> None:
        self._bind(holds).in_place.send_ahead(staged, holds)

    def prove_early(self, staged: StagedVersion) -> None:
        """Check that the values make a whole refit, if they are at hand. Else check() does.

        The engine must be awake, since this also reads its live tensors.
        """
        if self._bound:
            self._bound.in_place.live.survey()
        if isinstance(self._bound, StagedInstall):
            with suppress(StagingDamaged):
                self._bound.prove(staged, paused=False)
                self._proved = staged

    def check_model(self) -> None:
        """Raise if the model cannot take a version as it is now, as on an adapter's other base."""
        self.model_refused = True
        if self.recipe:
            self.recipe.check()
        self.model_refused = False

    # In the pause

    def check(self, staged: StagedVersion, holds: Commit, refit: Refit, limits: Limits) -> None:
        """Raise if an install must not start. Its pulls, and the install's, go into `refit`."""
        if self._bound is None:
            version = staged.handover.commit.version
            raise InstallFailed(f"The model changed as the install of version {version} began.")
        self.check_model()
        bound = self._bind(holds)
        if self._reader and self._scratch:
            self._reader.begin(staged.handover, refit, limits)
        bound.check(staged, holds)
        if self._proved is not staged:
            bound.prove(staged)
            self._proved = staged

    def install(self, staged: StagedVersion, holds: Commit, refit: Refit) -> None:
        """Write the version into the model, after check(), and add the figures to `refit`."""
        assert self.recipe and self._bound
        began, pulled, written = time.perf_counter(), refit.stages["pull"], InstalledBytes()
        devices = self.devices()
        accelerators.synchronize(devices)
        try:
            self._bound.install(staged, holds, written, self._note_damage)
        finally:
            self.check_base = self.recipe.check if self._catalog.adapter else None
            if not self._catalog.adapter:
                bases.note_install()
        # The passes have waited for their own work. What the engine has queued may be left.
        accelerators.synchronize(gpu.device for gpu in accelerators.gpus(devices) if gpu.is_busy())
        routed = self.recipe if isinstance(self.recipe, Routed) else None
        written.record(refit, routed.why_fetched if routed else "")
        if routed:
            self._verify(routed, self._bound, staged)
        refit.needed_bytes = self.recipe.needed_bytes
        refit.stages["install"] += time.perf_counter() - began - (refit.stages["pull"] - pulled)

    def repair(self, numbers: Ints, staged: StagedVersion, refit: Refit, limits: Limits) -> bool:
        """Pull damaged tiles again. Return False if they are the agent's to repair."""
        if staging := self._staging:
            staging.repair(numbers, staged, refit, limits)
        return staging is not None

    def forget_recipe(self) -> None:
        self._unbind()
        self.recipe = self._tiles = None
        self.model_refused, self._recorded = False, {}

    def close(self) -> None:
        self.forget_recipe()
        self.check_base = None
        if self._staging:
            self._staging.close()
            self._staging = None
        if self._reader and self._scratch and self._reader.mover.listening:
            self._reader.mover.deregister(self._scratch.arena.regions)
        self._reader, self._scratch, self._arena, self._arenas = None, None, None, {}

    def _allocate_buffers(self, mode: Mode) -> None:
        """Allocate direct mode's scratch, or device mode's staging, where the model is now."""
        devices = set() if mode is Mode.STAGED else self.devices()
        usable = (gpu.device for gpu in accelerators.gpus(devices) if can_hold_tiles(gpu.device))
        device = next(usable, accelerators.CPU)
        if self._staging and self._staging.device != device:
            self._staging.close()
            self._staging = None
        if mode is Mode.DIRECT and not (self._scratch and self._scratch.device == device):
            self._reader = self._reader or self._make_reader()
            if self._scratch:
                self._reader.mover.deregister(self._scratch.arena.regions)
                self._scratch = None
            self._scratch = Scratch.on(device, devices)
            self._reader.mover.register(self._scratch.arena.regions)
        elif mode is Mode.DEVICE and device != accelerators.CPU and not self._staging:
            self._reader = self._reader or self._make_reader()
            self._staging = DeviceStaging(device, self._reader, self._name)

    def _arena_of(self, tiles: Tiling, handed: object) -> HostArena | DeviceArena | None:
        if self._staging or self._scratch:
            return self._staging.arena if self._staging else None
        require(isinstance(handed, HostArena), "a version was handed over with no arena")
        assert isinstance(handed, HostArena)
        if handed is not self._arena:
            require(handed.contains(tiles.offsets, tiles.sizes), "a tile lies outside its arena")
        return handed

    def _bind(self, holds: Commit) -> Install:
        """Ask the recipe for the next install's route, and bind that unless it is bound."""
        recipe, tiles = self.recipe, self._tiles
        assert recipe and tiles is not None
        route = recipe.route(intact=bool(holds.run_id)) if isinstance(recipe, Routed) else recipe
        bound = next((bound for known, bound in self._bindings if known is route), None)
        if bound is None and self._arena:
            bound = StagedInstall(route, tiles, self._arena, self._recorded, self.devices())
        elif bound is None:
            assert self._reader and self._scratch
            bound = DirectInstall(route, tiles, self._reader, self._scratch, self._recorded)
        if bound is not self._bound:
            self._proved = None
            self._bindings = [each for each in self._bindings if each[1] is not bound]
            self._bindings.append((route, bound))
        if len(self._bindings) > KEPT_BINDINGS:
            self._bindings.pop(0)[1].close()
        return bound

    def _note_damage(self, owners: set[Hashable]) -> None:
        if owners and isinstance(self.recipe, Routed):
            self.recipe.damaged(owners)

    def _verify(self, recipe: Routed, bound: Install, staged: StagedVersion) -> None:
        """Tell the recipe which modules its maps are right for. The install stands either way."""
        if (cached := recipe.to_verify()) is None:
            return
        try:
            verdict = bound.verify(cached, staged)
        except (TransferFailed, accelerators.NoRoom, torch.OutOfMemoryError) as error:
            log.warning(
                "The layout maps could not be verified, so the next pause is long. %s", error
            )
        else:
            recipe.verified(verdict.matched, verdict.differing)

    def _unbind(self) -> None:
        bindings, self._bindings, self._proved = self._bindings, [], None
        for _, bound in bindings:
            bound.close()


def _spans(catalog: Catalog, names: Iterable[str]) -> list[Span]:
    spans: list[Span] = []
    for number in sorted(catalog.index[name] for name in names):
        if not spans or spans[-1].stop != number:
            spans.append(Span(start=number, first=catalog.names[number]))
        spans[-1].stop = number + 1
    return spans

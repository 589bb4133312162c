"""Patches live parameters in place, and counts the bytes that are written whole instead.

A patch gives the right tile only if the parameter still holds the last version, and the engine may
have changed it since. So each patched tile is checked against the commit's digest. One that differs
is *mended*, which means that it is copied whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import compress
from typing import NamedTuple

import numpy as np

from kuberefit.inference.capture.recipe import Copy
from kuberefit.inference.layouts.maps import memory_of
from kuberefit.inference.live import LiveTiles, TileWrites
from kuberefit.inference.mapped_pass import LiveDigests
from kuberefit.kernels import WHOLE, Installed
from kuberefit.kernels.device import passes_on
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.arena import THREADS, Arena, Mask, Places
from kuberefit.tiles.patch_log import PatchLog, Step
from kuberefit.v1.fleet_pb2 import Commit, Refit
from kuberefit.v1.sidecar_pb2 import Handover

# A tile that had to be mended this many times in a row is probably one that the engine rewrites
# after each load. It is then copied whole at once, but for one install in every RETRY_INSTALLS.
MAX_MENDS = 2
RETRY_INSTALLS = 16


class WhyWhole(StrEnum):
    """Why bytes were written whole. Users read these in the status."""

    NOTHING_HELD = "the engine held no version of this run"
    OUT_OF_REACH = "no patches lead from the version that the engine held"
    NO_DELTA = "the trainer has delta=False"
    NO_PATCH = "too much changed for patches to pay, or the trainer keeps no snapshot"
    MENDED = "the parameters had changed since the last install"
    CONVERTED = "the loader casts the weights, or takes only parts of their tiles"
    NO_KERNELS = "kuberefit's kernels do not run on the parameters' device"
    LOADED = "the loader computes on the weights, or the engine repacks them"


@dataclass
class InstalledBytes:
    """How many bytes one install wrote in each way."""

    patched: int = 0
    whole: Counter[WhyWhole] = field(default_factory=Counter)

    def record(self, refit: Refit, why_fetched: str) -> None:
        refit.patched_bytes, refit.rewritten_bytes = self.patched, self.whole.total()
        if refit.rewritten_bytes:
            reasons: list[str] = [self.whole.most_common(1)[0][0]]
            # A module that takes the engine's own path is named, however few its bytes are.
            if why_fetched and self.whole[WhyWhole.LOADED]:
                reasons = [*(each for each in reasons if each != WhyWhole.LOADED), why_fetched]
            refit.rewrite_reason = "; ".join(reasons)


class StagedVersion(NamedTuple):
    """A Handover, decoded. Its columns have a number for each of the rank's tiles."""

    handover: Handover
    digests: Ints
    log: PatchLog
    # The tiles to which staging may still owe the log's last step.
    behind: Mask

    def steps_from(self, holds: Commit) -> list[Step] | WhyWhole:
        commit = self.handover.commit
        if self.handover.no_delta:
            return WhyWhole.NO_DELTA
        if holds.run_id != commit.run_id:
            return WhyWhole.NOTHING_HELD
        steps = self.log.between(holds.version, commit.version)
        return WhyWhole.OUT_OF_REACH if steps is None else steps


class InPlace:
    """Patches the live parameters, for the cached copies that the install pass can do."""

    def __init__(
        self, copies: Sequence[Copy], starts: Ints, places: Places, recorded: LiveDigests
    ) -> None:
        self.live = LiveTiles(copies, starts, places, recorded)
        self._places = places.take(self.live.rows)
        # For each entry of `live`, how many installs in a row have had to mend it.
        self._mends = np.zeros(len(self.live.rows), np.int64)
        self._installs = 0
        # The bytes of the other copies, which torch does whole at each install.
        self._left: Counter[WhyWhole] = Counter()
        for to, source in compress(copies, ~self.live.taken):
            has_kernels = (memory := memory_of(to)).is_cpu or passes_on(memory.device)
            self._left[WhyWhole.CONVERTED if has_kernels else WhyWhole.NO_KERNELS] += source.nbytes

    @property
    def always_copied(self) -> Ints:
        """The rows of the tiles that are copied whole even if they have patches."""
        return self.live.rows[self._mends >= MAX_MENDS]

    def to_patch(self, staged: StagedVersion, holds: Commit) -> Mask:
        """Return the entries that the next install tries to patch. It writes the others whole."""
        worth_trying = (self._mends < MAX_MENDS) | ((self._installs + 1) % RETRY_INSTALLS == 0)
        tried: Mask = self._has_patch(staged.steps_from(holds)) & worth_trying
        return tried

    def _has_patch(self, steps: list[Step] | WhyWhole) -> Mask:
        has_patch = np.full(len(self.live.rows), not isinstance(steps, WhyWhole))
        for step in () if isinstance(steps, WhyWhole) else steps:
            has_patch &= step.sizes[self.live.rows] != WHOLE
        return has_patch

    def send_ahead(self, staged: StagedVersion, holds: Commit) -> None:
        self.live.send_ahead(*self._order(staged, holds, None), THREADS)

    def _order(
        self, staged: StagedVersion, holds: Commit, staging: Arena | None
    ) -> tuple[TileWrites, object]:
        """Say what is to become of each entry, with a name for its patches."""
        found, rows = staged.steps_from(holds), self.live.rows
        steps = [] if isinstance(found, WhyWhole) else found
        patches, tried = [step.patches.take(rows) for step in steps], self.to_patch(staged, holds)
        return TileWrites(
            patches, tried, staged.digests[rows], staging, self._places.offsets
        ), steps

    def install(
        self,
        staged: StagedVersion,
        holds: Commit,
        staging: Arena | None,
        written: InstalledBytes,
        catch_up: Callable[[Ints], bool] = lambda rows: False,
    ) -> Ints:
        """Write the entries, and return those that are still wrong and so must be pulled.

        `catch_up` brings tiles in staging to the version, and says whether any was behind.
        """
        steps, (order, name) = staged.steps_from(holds), self._order(staged, holds, staging)
        has_patch, tried = self._has_patch(steps), order.to_patch
        missing = steps if isinstance(steps, WhyWhole) else WhyWhole.NO_PATCH
        self._installs += 1
        catch_up(self.live.rows[~tried])
        outcomes = self.live.update(order, name, THREADS)
        wrong = np.flatnonzero(outcomes == Installed.WRONG)
        if catch_up(self.live.rows[wrong]):
            whole = order.take(wrong)._replace(steps=[], to_patch=np.zeros(len(wrong), bool))
            outcomes[wrong] = self.live.install(wrong, whole, THREADS)

        patched, sizes = outcomes == Installed.PATCHED, self._places.sizes
        # A tile that damaged staging could not mend is counted when the install is repeated.
        mended = tried & (outcomes != Installed.WRONG) if staging else tried
        self._mends = np.where(patched, 0, self._mends + mended)
        written.patched += int(sizes[patched].sum())
        written.whole[missing] += int(sizes[~has_patch].sum())
        written.whole[WhyWhole.MENDED] += int(sizes[has_patch & ~patched].sum())
        written.whole.update(self._left)
        return np.flatnonzero(outcomes == Installed.WRONG)

"""Turns a rank's shards into those of a quantised checkpoint, at each publish."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import torch

from kuberefit.trainer.formats.checkpoint import Checkpoint, read_checkpoint
from kuberefit.trainer.formats.contents import Contents
from kuberefit.trainer.formats.exchange import Peers
from kuberefit.trainer.formats.plan import Plan
from kuberefit.trainer.formats.schemes import Format
from kuberefit.trainer.sources.source import LocalShards


class ConfigObject(Protocol):
    """One of transformers' quantisation configs."""

    def to_dict(self) -> dict[str, Any]: ...


NamedFormat = str | os.PathLike[str] | Mapping[str, Any] | ConfigObject


class Quantizer:
    """Keeps its plan for as long as the shards keep their geometry. One thread at a time calls it.

    With `files`, its catalog also has the checkpoint's small files. With `fuse`, it leaves to the
    publish pass the scales that this can find as it reads.
    """

    def __init__(
        self,
        named: NamedFormat,
        *,
        files: bool = False,
        require_finite: bool = True,
        fuse: bool = True,
    ) -> None:
        self._checkpoint: Checkpoint | None = None
        if isinstance(named, str | os.PathLike):
            self._checkpoint = read_checkpoint(os.fspath(named), files)
            named = self._checkpoint.quantization
        elif not (isinstance(named, Mapping) or hasattr(named, "to_dict")):
            raise TypeError(
                "quantize must be a checkpoint's folder or hub name, a quantization_config or a "
                f"function, not {named!r:.80}."
            )
        self._format = Format(named if isinstance(named, Mapping) else named.to_dict())
        self._require_finite, self._fuse = require_finite, fuse
        self._peers: Peers | None = None
        self._alone = True
        self._plan: Plan | None = None
        # The place of the trainer's last shards, and that of what was made of them.
        self._places: tuple[object, object] = None, None

    def join(self, launch: str, rank: int, world_size: int) -> None:
        """Say which rank this is. Only ranks that have agreed on a launch can exchange anything."""
        self._alone = world_size == 1
        self._peers = Peers(launch, rank, world_size) if launch and not self._alone else None

    def read(self, source: Callable[[], LocalShards], version: int, seconds: float) -> LocalShards:
        """Read and quantise the weights. Ranks that share blocks wait `seconds` for each other."""
        together = self._peers.publishing(version, seconds) if self._peers else nullcontext()
        with together:
            shards = source()
            # The buffers outlive this call, and the next may not be in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                plan = self._plan_for(shards)
                plan.update(shards, self._peers)
        plan.check(version, self._require_finite)
        return LocalShards(plan.contents.catalog, self._places[1], partial(plan.pieces, shards))

    def _plan_for(self, shards: LocalShards) -> Plan:
        plan = self._plan
        contents = plan.contents if plan and plan.contents.source is shards.catalog else None
        if plan and contents and shards.place is self._places[0]:
            return plan
        if not (plan and contents and plan.fits(shards.pieces)):
            self._plan = plan = None  # Its buffers go before the new ones come.
            contents = contents or Contents(shards.catalog, self._format, self._checkpoint)
            self._plan = plan = Plan(contents, shards.pieces, self._alone, self._fuse)
        self._places = shards.place, object()
        return plan

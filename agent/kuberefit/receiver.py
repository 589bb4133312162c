"""The inference side of a refit, for any PyTorch module."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Self, overload

import torch

from kuberefit.capture import Recipe, capture
from kuberefit.geometry.catalog import Catalog
from kuberefit.rank.engine import EngineRank
from kuberefit.report import Report


class Receiver:
    """Takes versions into one engine rank's model. Make one on every rank.

    `load` takes an iterable of (name, tensor). It defaults to `model.load_weights`, else to
    `load_state_dict`. docs/loaders.md describes the other arguments.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        load: Callable[[Any], object] | None = None,
        rendezvous: str | None = None,
        mode: str = "staged",
        group: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        frozen: Iterable[str] = (),
        transport: str = "auto",
        self_check: bool = False,
    ) -> None:
        patterns = (frozen,) if isinstance(frozen, str) else tuple(frozen)

        @cache
        def devices() -> set[torch.device]:
            return {parameter.device for parameter in model.parameters() if not parameter.is_meta}

        def recipe(catalog: Catalog) -> Recipe:
            devices.cache_clear()
            return capture(model, load, catalog, frozen=patterns, self_check=self_check)

        self._rank = EngineRank(
            recipe,
            rendezvous=rendezvous,
            mode=mode,
            group=group,
            rank=rank,
            world_size=world_size,
            transport=transport,
            devices=devices,
        )

    @property
    def version(self) -> int | None:
        """What the model holds, or None if that is unknown."""
        return self._rank.version

    @overload
    def update(self, version: int, timeout: float | None = None) -> Report: ...

    @overload
    def update(self, version: None = None, timeout: float | None = None) -> Report | None: ...

    def update(self, version: int | None = None, timeout: float | None = None) -> Report | None:
        """Call this where no forward pass is running, and on every rank of the group alike.

        With a version, wait for it and install it. With none, install the target if the whole
        group has it ready, else return None at once. The default timeout is the RefitJob's, else
        300 seconds.
        """
        refit = self._rank.update(version, timeout)
        return None if refit is None else Report._of(refit)

    def close(self) -> None:
        self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

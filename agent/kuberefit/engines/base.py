"""What the plugins share: one rank of a stock engine, as a receiver."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from kuberefit.engines.model import EngineModel
from kuberefit.engines.recipe import EngineRecipe
from kuberefit.engines.twin import own_parameters
from kuberefit.errors import RefitError
from kuberefit.geometry.catalog import Catalog
from kuberefit.rank.engine import EngineRank


class Order(NamedTuple):
    """What to install. With no version, the target if the whole replica has it staged."""

    version: int | None = None
    timeout: float | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Order":
        version, timeout = fields.get("version"), fields.get("timeout")
        if (
            fields.keys() - set(cls._fields)
            or type(version) not in (int, type(None))
            or type(timeout) not in (int, float, type(None))
        ):
            raise RefitError(
                f'An update is like {{"version": 7}} or {{"version": 7, "timeout": 60}}, '
                f"not {fields!r:.200}."
            )
        return cls(version, timeout)


def parameters_of(model: nn.Module, quant_method: type) -> list[str]:
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if isinstance(getattr(module, "quant_method", None), quant_method)
        for name in own_parameters(module)
    ]


class Engine(EngineModel):
    """A model that takes versions from its pod's agent, unless it is asleep."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._rank: EngineRank | None = None
        self._asleep = self._closing = False
        self._awakened = threading.Condition()

    def connect(self, *, group: str, rank: int, world_size: int, control: str) -> None:
        devices = {p.device for p in self.model.parameters() if not p.is_meta}
        self._rank = EngineRank(
            self.capture,
            group=group,
            rank=rank,
            world_size=world_size,
            control=control if rank == 0 else "",
            devices=lambda: devices,
        )

    def capture(self, catalog: Catalog) -> EngineRecipe:
        # A sleeping engine has unmapped the buffers that its loader may look at.
        with self._awakened:
            self._awakened.wait_for(lambda: self._closing or not self._asleep)
            if self._closing:
                raise RefitError("The engine is shutting down.")
            return EngineRecipe(self, catalog)

    def update(self, order: Order) -> None:
        if self._rank is None:
            raise RefitError("The engine is not connected to a kuberefit agent.")
        if self._asleep:
            raise RefitError("The engine's weights are asleep. Wake them before an install.")
        self._rank.update(order.version, order.timeout)

    @property
    def connected(self) -> bool:
        return self._rank is not None

    @property
    def version(self) -> int | None:
        return None if self._rank is None else self._rank.version

    def forget(self) -> None:
        """The model no longer holds its version, and may be given the same one again."""
        # Sleep has done this already, and a capture that waits for its end holds the rank's lock.
        if self._rank is not None and not self._asleep:
            self._rank.invalidate(recapture=False)

    def sleep(self) -> None:
        self.forget()
        with self._awakened:
            self._asleep = True

    def wake(self) -> None:
        with self._awakened:
            self._asleep = False
            self._awakened.notify_all()

    def close(self) -> None:
        rank, self._rank = self._rank, None
        if rank is not None:
            with self._awakened:
                self._closing = True
                self._awakened.notify_all()
            rank.close()
            self._closing = False

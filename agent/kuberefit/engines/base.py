"""What the plugins share: one rank of a stock engine, as a receiver."""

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
        self._asleep = False

    def connect(self, *, group: str, rank: int, world_size: int, control: str) -> None:
        devices = {p.device for p in self.model.parameters() if not p.is_meta}
        self._rank = EngineRank(
            self.capture,
            mode=None,
            group=group,
            rank=rank,
            world_size=world_size,
            control=control if rank == 0 else "",
            devices=lambda: devices,
            asleep=lambda: self._asleep,
        )

    def capture(self, catalog: Catalog) -> EngineRecipe:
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
        if self._rank is not None:
            self._rank.invalidate()

    def sleep(self) -> None:
        """Returns once no capture looks at the memory that the engine is about to unmap."""
        self._asleep = True
        self.forget()

    def wake(self) -> None:
        self._asleep = False
        if self._rank is not None:
            self._rank.wake()

    def close(self) -> None:
        rank, self._rank = self._rank, None
        if rank is not None:
            rank.close()

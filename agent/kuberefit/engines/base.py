"""What the plugins share: one rank of a stock engine, as a receiver."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from kuberefit.capture import Installable
from kuberefit.engines.adapters import AdapterRecipe, AdapterSlots
from kuberefit.engines.model import EngineModel
from kuberefit.engines.recipe import EngineRecipe
from kuberefit.engines.sets import Follow, SetRanks
from kuberefit.engines.twin import own_parameters
from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.geometry.catalog import Catalog
from kuberefit.rank.engine import EngineRank
from kuberefit.rank.installer import Mode
from kuberefit.wire import arguments
from kuberefit.wire.protocol import DEFAULT_NAME, DEFAULT_SET, DRAFT_SET

_FIELDS = {"version": (int,), "timeout": (int, float), "name": (str,), "run": (str,)}


class Order(NamedTuple):
    """What to install. With no version, the target if the whole replica has it staged."""

    version: int | None = None
    timeout: float | None = None
    weight_set: str = DEFAULT_SET
    run: str | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Order":
        if any(
            key not in _FIELDS or type(value) not in (*_FIELDS[key], type(None))
            for key, value in fields.items()
        ):
            raise RefitError(
                'An update is like {"version": 7}, and may also have a "timeout", a weight set\'s '
                f'"name" and a "run", not {fields!r:.200}.'
            )
        weight_set = arguments.weight_set(fields.get("name") or DEFAULT_NAME)
        return cls(fields.get("version"), fields.get("timeout"), weight_set, fields.get("run"))


def parameters_of(model: nn.Module, quant_method: type) -> list[str]:
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if isinstance(getattr(module, "quant_method", None), quant_method)
        for name in own_parameters(module)
    ]


class Engine(EngineModel):
    """A model that takes versions from its pod's agent, unless it is asleep.

    With `initial_weights`, the engine has loaded a checkpoint, and not dummy weights.
    """

    def __init__(self, model: nn.Module, *, initial_weights: bool = False) -> None:
        super().__init__(model)
        self._sets: SetRanks | None = None
        self._asleep = False
        self._initial_weights = initial_weights
        # How many times an install has begun to write.
        self.installs = 0
        # The sets that have been written to since they were last known to be whole on all ranks.
        # The plugin takes a set out, and lets the engine serve only while there is none.
        self.unsettled: set[str] = set()

    def adapters(self) -> AdapterSlots:
        """Raises UnsupportedReshard if the engine serves none."""
        raise UnsupportedReshard(
            "This engine takes no adapters. Leave out adapter= to have Publisher merge it."
        )

    def draft(self) -> EngineModel:
        """Raises UnsupportedReshard if the engine has none."""
        raise UnsupportedReshard(f"This engine has no model for the weight set {DRAFT_SET}.")

    def connect(self, *, group: str, rank: int, world_size: int, control: str) -> None:
        devices = {p.device for p in self.model.parameters() if not p.is_meta}
        rendezvous = os.environ.get("KUBEREFIT_RENDEZVOUS")

        def make(weight_set: str, follow: Follow) -> EngineRank:
            # An adapter's copy is in host memory.
            on_device = weight_set in (DEFAULT_SET, DRAFT_SET)
            return EngineRank(
                lambda catalog: self.capture(catalog, weight_set),
                rendezvous=rendezvous,
                weight_set=weight_set,
                mode=None if on_device else Mode.STAGED,
                group=group,
                rank=rank,
                world_size=world_size,
                control=control if rank == 0 else "",
                devices=lambda: devices,
                asleep=lambda: self._asleep,
                follow=follow,
                initial_weights=self._initial_weights and weight_set == DEFAULT_SET,
            )

        self._sets = SetRanks(make)

    def capture(self, catalog: Catalog, weight_set: str = DEFAULT_SET) -> Installable:
        if catalog.adapter:
            slots, name = self.adapters(), weight_set or DEFAULT_NAME
            check_base = partial(self._check_base, weight_set)
            return AdapterRecipe(
                slots, name, catalog, check_base, partial(self._note_write, weight_set)
            )
        if weight_set not in (DEFAULT_SET, DRAFT_SET):
            raise UnsupportedReshard(
                f"The weight set {weight_set} is a whole model. An engine takes the default set, "
                f"the set {DRAFT_SET}, and adapters."
            )
        model = self.draft() if weight_set == DRAFT_SET else self
        return EngineRecipe(model, catalog, partial(self._note_model_write, weight_set))

    def update(self, order: Order) -> None:
        if (sets := self._sets) is None:
            raise RefitError("The engine is not connected to a kuberefit agent.")
        if self._asleep:
            raise RefitError("The engine's weights are asleep. Wake them before an install.")
        try:
            sets.rank(order.weight_set).update(order.version, order.timeout, order.run)
        finally:
            if order.weight_set not in self.unsettled:
                sets.drop_if_unwanted(order.weight_set)

    @property
    def connected(self) -> bool:
        return self._sets is not None

    def version(self, weight_set: str = DEFAULT_SET) -> int | None:
        rank = self._ranks.get(weight_set)
        return None if rank is None else rank.version

    def forget(self, weight_set: str = DEFAULT_SET) -> None:
        """The engine no longer holds its version of that set, and may be given the same again."""
        if rank := self._ranks.get(weight_set):
            rank.invalidate()

    def sleep(self, *, discards: bool = True) -> None:
        """Returns once no capture looks at the memory that the engine is about to unmap.

        Unless it `discards` them, the engine has the same weights when it wakes.
        """
        self._asleep = True
        for rank in self._ranks.values():
            rank.invalidate()
        if discards:
            self._lose_initial_weights()

    def wake(self) -> None:
        self._asleep = False
        for rank in self._ranks.values():
            rank.wake()

    def close(self) -> None:
        sets, self._sets = self._sets, None
        if sets is not None:
            sets.close()

    @property
    def _ranks(self) -> Mapping[str, EngineRank]:
        return {} if (sets := self._sets) is None else sets.ranks

    def _check_base(self, weight_set: str) -> None:
        if weight_set == DEFAULT_SET and not self._initial_weights:
            raise UnsupportedReshard(
                "The default weight set is an adapter, and the engine does not have its "
                "checkpoint's weights to serve it on. Give the adapter's Publisher a name=, and "
                "publish the base as the default set."
            )

    def _note_model_write(self, weight_set: str) -> None:
        self._note_write(weight_set)
        if weight_set == DEFAULT_SET and self._initial_weights:
            self._lose_initial_weights()

    def _note_write(self, weight_set: str) -> None:
        self.installs += 1
        self.unsettled.add(weight_set)

    def _lose_initial_weights(self) -> None:
        self._initial_weights = False
        if rank := self._ranks.get(DEFAULT_SET):
            rank.lose_initial_weights()

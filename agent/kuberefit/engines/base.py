"""Makes one rank of a stock engine a receiver. All the plugins build on `Engine`.

The engine calls from its own thread, while captures and registrations run on ours. A failed install
can leave a weight set half-written. Such an engine, like one with dummy weights, must not serve: a
plugin refuses requests for as long as `why_not_serving` gives a reason.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from kuberefit import arguments
from kuberefit.engines.adapters import AdapterRecipe, AdapterSlots
from kuberefit.engines.caches import CacheKeys
from kuberefit.engines.model import EngineModel
from kuberefit.engines.recipe import EngineRecipe
from kuberefit.engines.sets import Follow, SetRanks
from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.inference.capture.configs import check_config
from kuberefit.inference.capture.recipe import Installable
from kuberefit.inference.capture.unquantised import advising_to_quantise
from kuberefit.inference.installer import Mode
from kuberefit.inference.rank import EngineRank
from kuberefit.net import VARIABLE
from kuberefit.net.protocol import DEFAULT_NAME, DEFAULT_SET, DRAFT_SET
from kuberefit.store.origin import quantize_advice
from kuberefit.tiles.catalog import Catalog

_NO_WEIGHTS = (
    "The engine has dummy weights, or a sleep has discarded its own. It refuses requests until a "
    "version of the default weight set is installed."
)
_WITHDRAWN = (
    "The adapter {} was trained on another base than the engine has now. Its requests are refused "
    "until a version of it, or of the default weight set, makes the two fit again."
)
_FIELDS = {
    "version": (int,),
    "timeout": (int, float),
    "name": (str,),
    "run": (str,),
    "rekey": (bool,),
    "recompute": (bool,),
    "remove": (list,),
}


class Order(NamedTuple):
    """A request to install. With no version, it means the target if the replica has it staged."""

    version: int | None = None
    timeout: float | None = None
    weight_set: str = DEFAULT_SET
    run: str | None = None
    # Running requests keep their KV, and all others get a new key for the caches.
    rekey: bool = False
    # The running requests of the adapter that is installed give up their KV, even with `rekey`.
    recompute: bool = False
    # The weight sets that the job has removed. An order that names any installs nothing.
    remove: Sequence[str] = ()

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Order":
        if any(
            key not in _FIELDS or type(value) not in (*_FIELDS[key], type(None))
            for key, value in fields.items()
        ):
            raise RefitError(
                'An update is like {"version": 7}, and may also have a "timeout", a weight set\'s '
                f'"name", a "run" and "rekey", not {fields!r:.200}.'
            )
        weight_set = arguments.weight_set(fields.get("name") or DEFAULT_NAME)
        version, timeout, run = (fields.get(key) for key in ("version", "timeout", "run"))
        rekey, recompute = bool(fields.get("rekey")), bool(fields.get("recompute"))
        remove = list(map(arguments.weight_set, fields.get("remove") or ()))
        if DEFAULT_SET in remove:
            raise RefitError("The default weight set cannot be removed.")
        return cls(version, timeout, weight_set, run, rekey, recompute, remove)


class Outcome(NamedTuple):
    """How an install ended, on one rank or on several."""

    error: str
    wrote: bool
    # The adapters that are out of service, since their base has been replaced.
    withdrawn: Sequence[str] = ()
    # The sets that the job has removed, in an engine that no agent can call to have them unloaded.
    removed: Sequence[str] = ()

    @classmethod
    def of_all(cls, ranks: Sequence["Outcome"]) -> "Outcome":
        errors = dict.fromkeys(rank.error for rank in ranks if rank.error)
        withdrawn = sorted({name for rank in ranks for name in rank.withdrawn})
        removed = sorted({name for rank in ranks for name in rank.removed})
        return cls(" | ".join(errors), any(rank.wrote for rank in ranks), withdrawn, removed)


class Engine(EngineModel):
    """A model that takes versions from its pod's agent, unless it is asleep.

    With `initial_weights`, the engine has loaded a checkpoint, and not dummy weights.
    """

    # Its server has several engines, and an agent calls them all through another's `control`.
    has_control_elsewhere = False

    def __init__(self, model: nn.Module, *, initial_weights: bool = False) -> None:
        super().__init__(model)
        self._sets: SetRanks | None = None
        self._asleep = False
        # It is the first rank of an engine that no agent can call.
        self._notices_removals = False
        self._initial_weights = initial_weights
        # How many times an install has begun to write.
        self.installs = 0
        self.cache_keys = CacheKeys()
        # The sets that have been written to since they were last known to be whole on all ranks.
        self.incomplete: set[str] = set()
        # The error of the last install that left a set so.
        self._cause = ""
        # The adapters whose base has been replaced, each with the reason to give its requests.
        self.withdrawn: dict[str, str] = {}
        # The version that was last installed of each adapter, by the name that requests give.
        self.adapter_versions: dict[str, int] = {}
        # The weights are dummy, or a sleep has discarded them, and no install has begun since.
        self._blank = not initial_weights
        # No install brings back the parameters that the trainer does not publish.
        self._frozen_lost = not initial_weights

    def outcome(self, error: str, wrote: bool) -> Outcome:
        """Say how an install has ended on this rank."""
        ranks = self._ranks if self._notices_removals else {}
        removed = [name for name, rank in ranks.items() if rank.removed]
        return Outcome(error, wrote, [*self.withdrawn], removed)

    def conclude(self, weight_set: str, outcome: Outcome) -> None:
        """Record how an install has ended on all the replica's ranks, so that they refuse alike."""
        if outcome.wrote and outcome.error:
            self.incomplete.add(weight_set)
            self._cause = outcome.error
        elif outcome.wrote:
            self.incomplete.discard(weight_set)
        # Each rank compares only its own part of a base.
        for name in outcome.withdrawn:
            self._withdraw(name)
        for name in outcome.removed:
            self.remove(name)

    def remove(self, weight_set: str) -> None:
        """Unload an adapter, and take no more versions of it. A draft keeps the weights it has."""
        if weight_set == DRAFT_SET and weight_set in self.incomplete:
            return  # The engine still cannot serve, and only this rank tells its agent so.
        with suppress(UnsupportedReshard):
            self.adapters().unload(weight_set)
        self.incomplete.discard(weight_set)
        self.withdrawn.pop(weight_set, None)
        self.adapter_versions.pop(weight_set, None)
        self.cache_keys.note_removal(weight_set)
        if sets := self._sets:
            sets.drop(weight_set)

    def why_half_written(self) -> str:
        """Name the weight sets that are half-written, and the cause. Returns "" if none is."""
        if not self.incomplete:
            return ""
        names = ", ".join(sorted(name or DEFAULT_NAME for name in self.incomplete))
        reason = f"The engine must not serve until these weight sets are refitted: {names}."
        return f"{self._cause} {reason}".lstrip()

    def why_not_serving(self) -> str:
        """Say why requests must be refused, or return "" if the engine may serve."""
        return self.why_half_written() or (_NO_WEIGHTS if self._blank else "")

    def adapters(self) -> AdapterSlots:
        """Return the engine's adapter slots. Raises UnsupportedReshard if it serves none."""
        raise UnsupportedReshard(
            "This engine takes no adapters. Leave out adapter= to have Publisher merge it."
        )

    def draft(self) -> EngineModel:
        """Return the engine's draft model. Raises UnsupportedReshard if it has none."""
        raise UnsupportedReshard(f"This engine has no model for the weight set {DRAFT_SET}.")

    def connect(self, *, group: str, rank: int, world_size: int, control: str) -> None:
        """Register as a rank of the replica `group`. An agent calls the engine at `control`."""
        self._check_frozen()
        self._notices_removals = rank == 0 and not (control or self.has_control_elsewhere)
        peers: Hashable = object()
        devices = {p.device for p in self.model.parameters() if not p.is_meta}
        rendezvous = os.environ.get(VARIABLE)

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
                peers=peers,
            )

        self._sets = SetRanks(make)

    def capture(self, catalog: Catalog, weight_set: str = DEFAULT_SET) -> Installable:
        """Make the recipe for a weight set, which is the model, its draft or an adapter."""
        if catalog.adapter:
            check_config(catalog, self.hf_config, self.ignore)
            slots, name = self.adapters(), weight_set or DEFAULT_NAME
            check_base = partial(self._check_base, weight_set)
            return AdapterRecipe(
                slots, name, catalog, check_base, partial(self._note_write, weight_set), self.ignore
            )
        if weight_set not in (DEFAULT_SET, DRAFT_SET):
            raise UnsupportedReshard(
                f"The weight set {weight_set} is a whole model. An engine takes the default set, "
                f"the set {DRAFT_SET}, and adapters."
            )
        draft = weight_set == DRAFT_SET
        model = self.draft() if draft else self
        check_config(catalog, model.hf_config, model.ignore, draft=draft)
        on_write = partial(self._note_model_write, weight_set)
        advice = partial(quantize_advice, model.hf_config)
        with advising_to_quantise(catalog, model.model, model.frozen, advice, model.blueprint):
            return EngineRecipe(model, catalog, on_write, draft=draft)

    def update(self, order: Order) -> None:
        """Carry out an order on this rank. The caller gives all ranks' outcomes to `conclude`."""
        if (sets := self._sets) is None:
            raise RefitError("The engine is not connected to a kuberefit agent.")
        if self._asleep:
            raise RefitError("The engine's weights are asleep. Wake them before an install.")
        if order.remove:
            for weight_set in order.remove:
                self.remove(weight_set)
            return
        self._check_frozen()
        with sets.using(order.weight_set) as rank:
            refit = rank.update(order.version, order.timeout, order.run)
        if refit is not None:
            adapter = (order.weight_set or DEFAULT_NAME) if refit.commit.adapter else ""
            self.cache_keys.note_install(
                refit.commit, rekey=order.rekey, adapter=adapter, recompute=order.recompute
            )
            if adapter:
                self.adapter_versions[adapter] = refit.commit.version
        if order.weight_set == DEFAULT_SET:
            self.recheck_adapters()

    def recheck_adapters(self) -> None:
        """Compare the adapters that are served, staged or refused with the base as it is now."""
        for weight_set, rank in self._ranks.items():
            if weight_set != DEFAULT_SET:
                if rank.is_on_another_base():
                    self._withdraw(weight_set)
                rank.check_model()

    @property
    def connected(self) -> bool:
        return self._sets is not None

    def version(self, weight_set: str = DEFAULT_SET) -> int | None:
        rank = self._ranks.get(weight_set)
        return None if rank is None else rank.version

    def forget(self, weight_set: str = DEFAULT_SET) -> None:
        """Note that the engine has lost its version of that set, and may be given it again."""
        if rank := self._ranks.get(weight_set):
            rank.invalidate()

    def note_other_load(self) -> None:
        """Note that the engine has loaded weights by its own means, which are of no version."""
        self._blank = self._frozen_lost = False
        self.cache_keys.note_other_load()
        self.sample_frozen()
        self.forget()

    def sleep(self, *, discards: bool = True) -> None:
        """Wait until no capture looks at the memory that the engine is about to unmap.

        Unless it `discards` them, the engine has the same weights when it wakes. It keeps its
        version then, so that the next one is a patch.
        """
        self._asleep = True
        for rank in self._ranks.values():
            if discards or (held := rank.holds) is None or held.adapter:
                rank.invalidate()
            else:
                rank.sleep()
        if discards:
            self._blank = self._frozen_lost = True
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

    def _check_frozen(self) -> None:
        if self.frozen and self._frozen_lost:
            raise UnsupportedReshard(
                f"KUBEREFIT_FROZEN leaves {', '.join(self.frozen)} as the engine has it, but its "
                "weights are dummy, or a sleep has discarded them. Start it from its checkpoint, "
                "without --load-format dummy, and use only a sleep that keeps the weights. Or "
                "publish those parameters too, and unset the variable."
            )

    def _check_base(self, weight_set: str) -> None:
        if weight_set == DEFAULT_SET and not self._initial_weights:
            raise UnsupportedReshard(
                "The default weight set is an adapter, and the engine does not have its "
                "checkpoint's weights to serve it on. Give the adapter's Publisher a name=, and "
                "publish the base as the default set."
            )

    def _note_model_write(self, weight_set: str) -> None:
        self._note_write(weight_set)
        if weight_set == DEFAULT_SET:
            self._blank = False
            if self._initial_weights:
                self._lose_initial_weights()

    def _note_write(self, weight_set: str) -> None:
        self.installs += 1
        self.incomplete.add(weight_set)
        self.withdrawn.pop(weight_set, None)

    def _withdraw(self, weight_set: str) -> None:
        if weight_set not in self.withdrawn:
            self.withdrawn[weight_set] = _WITHDRAWN.format(weight_set)
            if rank := self._ranks.get(weight_set):
                rank.withdraw()

    def _lose_initial_weights(self) -> None:
        self._initial_weights = False
        if rank := self._ranks.get(DEFAULT_SET):
            rank.lose_initial_weights()

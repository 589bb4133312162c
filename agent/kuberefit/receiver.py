"""The inference side of a refit, for any PyTorch module."""

import atexit
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Self, overload

import torch

from kuberefit import arguments
from kuberefit.errors import UnsupportedReshard
from kuberefit.inference import groups, guard
from kuberefit.inference.capture import capture, frozen_by_environment, ignored_by_environment
from kuberefit.inference.capture.adapters import adapter_loader, modules_of
from kuberefit.inference.capture.bases import BaseCheck
from kuberefit.inference.capture.configs import check_config
from kuberefit.inference.capture.names import matches
from kuberefit.inference.capture.recipe import Recipe
from kuberefit.inference.capture.slots import slots
from kuberefit.inference.capture.unquantised import advising_to_quantise
from kuberefit.inference.installer import Mode
from kuberefit.inference.rank import EngineRank
from kuberefit.net.protocol import some
from kuberefit.reports import Report
from kuberefit.store.origin import quantize_advice
from kuberefit.tiles.catalog import Catalog

# The ranks of this process that have installed an adapter, each with its model.
_adapted: dict[EngineRank, torch.nn.Module] = {}


class Receiver:
    """Installs versions into one engine rank's model. Make one on every rank.

    Args:
        model: The module that this rank serves. Its parameters are written in place.
        name: The weight set. If that is an adapter, a PEFT model takes it into its own adapter.
        load: Takes the full tensors, as (name, tensor) pairs or by name, and writes this rank's
            part into the model. The default is `model.load_weights`, else `load_state_dict`.
        rendezvous: A rendezvous's address, which embeds the agent in this process, or a sidecar's,
            as "unix:///path". The default is $KUBEREFIT_RENDEZVOUS, else the pod's sidecar.
        mode: "staged" pulls into host memory while the engine serves, and "device" into the GPU's.
            "direct" keeps only patches, and pulls other tiles into the parameters during `update`.
        group: The name of the replica, whose ranks serve together. Needed with a `world_size`.
        rank: This rank's number in the group.
        world_size: How many ranks the group has. By default the group is the ranks over which
            the model's DTensors are sharded, or else this rank alone.
        frozen: Glob patterns of parameters and buffers that training does not change, and that
            need no published tensor, or only a part of one. The default is $KUBEREFIT_FROZEN.
        ignore: Glob patterns of published tensors that this engine is meant to leave out. The
            default is $KUBEREFIT_IGNORE, with commas between them.
        transport: "auto", "nixl" or "sendrecv".
        self_check: Whether to run the real loader after each install, and compare the results.
            The first install after a capture is always compared.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        name: str = "default",
        load: Callable[[Any], object] | None = None,
        rendezvous: str | None = None,
        mode: str = "staged",
        group: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        frozen: Iterable[str] | None = None,
        ignore: Iterable[str] | None = None,
        transport: str = "auto",
        self_check: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        arguments.function("load", load)
        weight_set = arguments.weight_set(name)
        self_check = arguments.flag("self_check", self_check)
        patterns = frozen_by_environment() if frozen is None else _patterns("frozen", frozen)
        left_out = ignored_by_environment() if ignore is None else _patterns("ignore", ignore)
        chosen = Mode.named(mode)
        if world_size is None:
            place = groups.group_of(model, group, rank)
        else:
            place = groups.Group(group, 0 if rank is None else rank, world_size)

        @cache
        def devices() -> set[torch.device]:
            return {parameter.device for parameter in model.parameters() if not parameter.is_meta}

        # What installs have found that the loader hides from a capture.
        doubts = [""]

        def recipe(catalog: Catalog) -> Recipe:
            devices.cache_clear()
            check_config(catalog, model, left_out)
            loader, untouched = load if callable(load) else None, patterns
            if catalog.adapter and loader is None:
                loader, base = adapter_loader(model, name, catalog, left_out)
                untouched += base
            _refuse_offloaded(model, untouched)
            advice = partial(quantize_advice, getattr(model, "config", None))
            with advising_to_quantise(catalog, model, untouched, advice):
                made = capture(
                    model,
                    loader,
                    catalog,
                    frozen=untouched,
                    ignore=left_out,
                    whole=world_size in (None, 1),
                    is_models_own=not catalog.adapter,
                    self_check=self_check,
                    distrust=doubts[-1],
                    check=BaseCheck(catalog, model, left_out),
                )
            if world_size is None:
                groups.refuse_parts(model, catalog, made, place)
            made.on_disproved = doubts.append
            return made

        self._model, self._weight_set = model, weight_set
        # The modules that are kept from computing, since the weight set has been removed.
        self._blocked: list[torch.nn.Module] = []
        self._rank = EngineRank(
            recipe,
            rendezvous=rendezvous,
            weight_set=weight_set,
            mode=chosen,
            group=place.name,
            rank=place.rank,
            world_size=place.world_size,
            transport=transport,
            devices=devices,
            guarded=model,
            peers="receivers" if weight_set else None,
            on_removal=self._block_removed,
        )
        atexit.register(self._at_exit)

    @property
    def version(self) -> int | None:
        """The version that the model holds, or None if that is unknown."""
        return self._rank.version

    @property
    def run(self) -> str | None:
        """The name of the trainer's run that `version` belongs to."""
        return None if (holds := self._rank.holds) is None else holds.run

    @property
    def revision(self) -> int | None:
        """The revision of `version`. Unlike a version's number, it never repeats across runs."""
        return None if (holds := self._rank.holds) is None else holds.revision

    @overload
    def update(
        self, version: int, timeout: float | None = None, *, run: str | None = None
    ) -> Report: ...

    @overload
    def update(self, version: None = None, timeout: float | None = None) -> Report | None: ...

    def update(
        self, version: int | None = None, timeout: float | None = None, *, run: str | None = None
    ) -> Report | None:
        """Install a version. Call it where no forward pass runs, and on all the group's ranks.

        Args:
            version: The version to wait for and install. With None, the target is installed if
                the whole group has it ready, and otherwise the call returns None at once.
            timeout: In seconds. The default is the RefitJob's, else 300.
            run: The run that `version` belongs to. The default is the newest.

        Returns:
            A `Report` of the install, or None if nothing was installed.
        """
        refit = self._rank.update(version, timeout, run)
        if refit is None:
            return None
        if self._rank.has_adapter:
            _adapted[self._rank] = self._model
        elif _adapted:
            _withdraw_adapters_of_other_bases(self._model)
        return Report._of(refit)

    def invalidate(self) -> None:
        """Say that the model has lost its weights, as in a sleep, or has only dummy ones.

        Its forward pass then raises until update() has installed a version.
        """
        self._rank.invalidate()

    def close(self) -> None:
        """Disconnect, and end any update() that waits. The model keeps its weights."""
        self._close(on_purpose=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._close(on_purpose=failure is None)

    def _close(self, on_purpose: bool) -> None:
        atexit.unregister(self._at_exit)
        _adapted.pop(self._rank, None)
        if on_purpose:
            self._rank.say_goodbye()
        self._rank.close()
        while self._blocked:
            guard.unblock(self._blocked.pop(), self._weight_set)

    def _block_removed(self) -> None:
        reason = f"the weight set {self._weight_set} has been removed. Close its Receiver"
        self._blocked = modules_of(self._model, self._weight_set)
        for module in self._blocked:
            guard.block(module, self._weight_set, reason)

    def _at_exit(self) -> None:
        # Python sets this when an exception ends the program.
        if not hasattr(sys, "last_value"):
            self._rank.say_goodbye()


def _withdraw_adapters_of_other_bases(base: torch.nn.Module) -> None:
    written = set(base.modules())
    for rank, model in _adapted.copy().items():
        if not written.isdisjoint(model.modules()) and rank.is_on_another_base():
            rank.withdraw()
            rank.check_model()


def _patterns(name: str, globs: object) -> tuple[str, ...]:
    patterns = [globs] if isinstance(globs, str) or not isinstance(globs, Iterable) else [*globs]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} must be glob patterns of tensors' names, not {globs!r:.80}.")
    return tuple(map(str, patterns))


def _refuse_offloaded(model: torch.nn.Module, frozen: tuple[str, ...]) -> None:
    absent = [slot.name for slot in slots(model) if slot.parameter and slot.tensor.is_meta]
    if absent := [name for name in absent if not matches(name, frozen)]:
        raise UnsupportedReshard(
            f"A refit cannot reach {some(absent)}: they are on the meta device, as parameters are "
            "that device_map has offloaded. Keep the whole model in memory, or list them in "
            "frozen= if training does not change them."
        )

"""Learns what a module's post-load step does with its parameters, by running it on probes.

Every tensor or number that the step leaves must be one of these, or the module cannot be mapped:
a parameter's bytes, as they are or through a map; a gather from a small parameter; derived from
small parameters alone, so that the step must run again when they change; or constant.

A step that depends on values may look like a rearrangement on any one probe. So what has been
learned is held to random values of low, high and all magnitudes, and to small parameters whose
elements are all equal. Where the trainer's scales are stable, FP8 probes keep to the values that a
requantiser leaves alone.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.inference.layouts.gathers import Gather, Numbering
from kuberefit.inference.layouts.maps import LayoutMap
from kuberefit.inference.layouts.marks import Marks, Proof
from kuberefit.inference.layouts.probes import (
    Domain,
    Magnitude,
    Source,
    Unmappable,
    choose_domains,
    without_padding,
)
from kuberefit.inference.layouts.spans import Digests, Placed, arrangement, span_bytes
from kuberefit.kernels.tiles import Ints

Values = dict[str, Tensor]
# Runs the step on copies of these values. It returns the module's tensors and numbers by name.
Step = Callable[[Values], tuple[Values, Mapping[str, object]]]
# What a probe has left: the digest of each tensor, and the text of each number.
_Found = dict[str, object]
# For each edge of a domain, values that are far from it.
_OPPOSITES = (Magnitude.HIGH, Magnitude.LOW, Magnitude.HIGH)


class Target(NamedTuple):
    """A live tensor that has a parameter's bytes. With no map, it has them as they are."""

    source: str
    live: str
    map: LayoutMap | None = None


@dataclass
class ModuleLayout:
    """How the modules of one kind and shape hold their parameters."""

    targets: list[Target]
    # How the live tensors that depend on values lie. A module must have just these.
    arrangement: dict[str, Placed]
    gathers: list[Gather] = field(default_factory=list)
    # The small parameters of which any change calls for the step.
    triggers: frozenset[str] = frozenset()
    # The live tensors that the step derives from those, and whether it also derives numbers.
    derived: tuple[str, ...] = ()
    derives_numbers: bool = False
    # For small parameters, the values for which the layout is proved, and the written indices.
    domains: dict[str, tuple[Domain, tuple[Ints, ...]]] = field(default_factory=dict)

    @property
    def shadowed(self) -> list[str]:
        """The small parameters whose changes an install must look at."""
        return sorted(self.triggers.union(self.domains))

    def gathers_hold(self, name: str, values: Tensor) -> bool:
        """Whether the gathers do what the step would for these values of a small parameter."""
        if name in self.triggers:
            return False
        domain, written = self.domains[name]
        return domain.admits(without_padding(values, written))


def learn(step: Step, sources: Mapping[str, Source], *, stable_scales: bool) -> ModuleLayout:
    """Learn a module's layout from its step. Raises Unmappable, or whatever the step raises."""
    choose_domains(sources.values(), stable_scales)
    if any(source.is_varied for source in sources.values()):
        with suppress(Exception):
            return _Learner(step, sources).learn()
        # The step may rely on what real scales have in common, such as one value for gate and up.
        # So they keep their values, and any change of them calls for the step.
        for source in sources.values():
            source.is_varied = False
    return _Learner(step, sources).learn()


class _Result(NamedTuple):
    # Only those that are no views of others.
    tensors: Values
    # The tensors and numbers that differ from the first probe's.
    changed: set[str]


class _Learner:
    def __init__(self, step: Step, sources: Mapping[str, Source]) -> None:
        self._step, self._sources = step, sources
        self._large = {name: each for name, each in sources.items() if each.real is None}
        self._small = {name: each for name, each in sources.items() if each.real is not None}
        self._varied = {name: each for name, each in sources.items() if each.is_varied}
        device = next((source.device for source in sources.values()), "cpu")
        self._generator = torch.Generator(device).manual_seed(0)
        self._first_small = self._draw(self._small, Magnitude.ANY)
        self._first: tuple[dict[str, Placed], _Found] | None = None
        self._last: _Found = {}
        # By live tensor: the parameter that it equals, its parameter and map, or its gather.
        self._same: dict[str, str] = {}
        self._proofs: dict[str, tuple[str, Proof]] = {}
        self._gathers: dict[str, Gather] = {}

    def learn(self) -> ModuleLayout:
        self._find_copies()
        background = self._run(self._backgrounds())
        moved = {name: span_bytes(tensor).clone() for name, tensor in self._moved(background)}
        del background
        derived = self._locate(moved)
        del moved
        gathers = set(self._gathers)
        kept = {*self._same.values(), *(source for source, _ in self._proofs.values())}
        if lost := sorted(self._large.keys() - kept):
            raise Unmappable(f"keeps no rearrangement of {lost[0]}")

        # Only the first of these proofs has all values, as a table of recoded bytes needs.
        if self._proofs or self._varied:
            # The largest of a few scales looks like a gather, until it lies somewhere else.
            shifted = {n: each.shifted(self._first_small[n]) for n, each in self._varied.items()}
            derived |= self._prove(Magnitude.ANY, shifted)
        for magnitude in (Magnitude.LOW, Magnitude.HIGH):
            if others := self._prove(magnitude, {}):
                raise Unmappable(f"computes {min(others)} from the weights' values")
        # These find a clamp anywhere in a domain, and what the step does only to equal scales.
        edges, at_edges = {name: each.edges() for name, each in self._varied.items()}, []
        for nth in range(max(map(len, edges.values()), default=0)):
            small = {name: own[nth % len(own)] for name, own in edges.items()}
            derived |= self._prove(Magnitude.ANY, small)
            at_edges.append((small, self._last))
        derived |= gathers - self._gathers.keys()

        gathered = {*self._same.values(), *(gather.source for gather in self._gathers.values())}
        triggers = self._small.keys() - (self._varied.keys() & gathered)
        if derived:
            # If no one parameter is seen to change what is derived, any may.
            feeding = {name for name in self._varied if self._feeds(name, at_edges, derived)}
            triggers |= feeding or self._small.keys()
        return self._layout(derived, frozenset(triggers))

    def _feeds(self, name: str, at_edges: list[tuple[Values, _Found]], derived: set[str]) -> bool:
        """Whether it changes what is derived, as the largest of the small ones or the least."""
        for (small, before), magnitude in zip(at_edges, _OPPOSITES, strict=False):
            own = self._varied[name].draw(magnitude, self._generator)
            self._run(self._backgrounds() | small | {name: own})
            if any(self._last.get(key) != before.get(key) for key in derived):
                return True
        return False

    def _find_copies(self) -> None:
        values = self._draw(self._large, Magnitude.ANY) | self._first_small
        for live, tensor in self._run(values).tensors.items():
            for name, value in values.items():
                # A parameter that is never varied could equal any tensor by chance.
                told_apart = name in self._large or name in self._varied or name == live
                if told_apart and torch.equal(span_bytes(tensor), span_bytes(value)):
                    self._same[live] = name

    def _moved(self, result: _Result) -> list[tuple[str, Tensor]]:
        """Return the tensors that depend on large parameters, and are no copies of them."""
        names = sorted(result.changed - self._same.keys())
        if numbers := [name for name in names if name not in result.tensors]:
            raise Unmappable(f"computes {numbers[0]} from the weights' values")
        return [(name, result.tensors[name]) for name in names]

    def _locate(self, backgrounds: Values) -> set[str]:
        """Find those tensors' maps, and the gathers. Return what else small parameters change."""
        legends = self._read_legends(backgrounds)
        marks = {name: own for name, own, _ in legends.values()}
        numbering = Numbering(self._varied)
        marked: dict[str, list[tuple[Ints, Ints]]] = {live: [] for live in legends}
        shown: dict[str, list[Tensor]] = {}
        for nth in range(max([numbering.digits, *(own.digits for own in marks.values())])):
            if nth and not marks and not shown:
                break
            values = self._backgrounds() | {name: own.digit(nth) for name, own in marks.items()}
            result = self._run(values | numbering.digit(nth))
            for live, (_, own, _) in legends.items():
                marked[live].append(own.found(span_bytes(result.tensors[live]), backgrounds[live]))
            if not nth:
                shown = {name: [] for name in result.changed - legends.keys() - self._same.keys()}
            for name in shown.keys() & result.tensors.keys():
                shown[name].append(result.tensors[name].clone())
            del result
        for live, (name, own, legend) in legends.items():
            if (found := own.to_map(legend, marked[live], len(backgrounds[live]))) is None:
                raise Unmappable(f"does more than rearrange {name}")
            self._proofs[live] = name, Proof(own.source, found)
        for live, rounds in shown.items():
            if rounds and (gather := numbering.gather(live, rounds)):
                self._gathers[live] = gather
        return shown.keys() - self._gathers.keys()

    def _read_legends(self, backgrounds: Values) -> dict[str, tuple[str, Marks, Ints]]:
        """Find whose marks each of those live tensors shows, and under which symbols."""
        legends: dict[str, tuple[str, Marks, Ints]] = {}
        # Integers are packed nibbles, or else they are scales that the step recodes as bytes.
        candidates = self._large
        for nibbles in (True, False):
            if not candidates or not (wanted := sorted(backgrounds.keys() - legends.keys())):
                break
            marks = {
                name: Marks(source, number, nibbles=nibbles and not source.is_float)
                for number, (name, source) in enumerate(candidates.items())
            }
            result = self._run(self._backgrounds() | {n: own.legend() for n, own in marks.items()})
            for live in wanted:
                for name, own in marks.items():
                    legend = own.read_legend(span_bytes(result.tensors[live]), backgrounds[live])
                    if legend is not None:
                        legends[live] = name, own, legend
            known = {name for name, _, _ in legends.values()}
            candidates = {
                name: own.source
                for name, own in marks.items()
                if own.nibbles and own.source.dtype.itemsize == 1 and name not in known
            }
        if unknown := sorted(backgrounds.keys() - legends.keys()):
            raise Unmappable(f"computes {unknown[0]}, or moves less than a nibble at a time")
        return legends

    def _prove(self, magnitude: Magnitude, small: Values) -> set[str]:
        """Hold what is known to random values. Return what else differs from the first probe's."""
        values = self._draw(self._large, magnitude) | self._first_small | small
        tensors, changed = self._run(values)
        for live, name in self._same.items():
            if not torch.equal(span_bytes(tensors[live]), span_bytes(values[name])):
                raise Unmappable(f"changes {name} for some values")
        for live, (name, proof) in self._proofs.items():
            if not proof.holds(values[name], span_bytes(tensors[live])):
                raise Unmappable(f"does more than rearrange {name}, for some values")
        for live, gather in list(self._gathers.items()):
            if not gather.holds(values[gather.source], tensors[live]):
                del self._gathers[live]
        return changed - self._same.keys() - self._proofs.keys() - self._gathers.keys()

    def _layout(self, derived: set[str], triggers: frozenset[str]) -> ModuleLayout:
        assert self._first
        placed = self._first[0]
        targets = [Target(name, live) for live, name in self._same.items()]
        targets += [Target(name, live, proof.map) for live, (name, proof) in self._proofs.items()]
        used = {*self._same, *self._proofs, *self._gathers, *derived}
        # A scale that is seen to stay as it is may not, once it is 0 or has another sign.
        narrowed = {name for name, each in self._varied.items() if each.domain is not Domain.ANY}
        held = narrowed.union(gather.source for gather in self._gathers.values())
        return ModuleLayout(
            targets,
            {name: place for name, place in placed.items() if place.within in used},
            list(self._gathers.values()),
            triggers,
            tuple(sorted(derived & placed.keys())),
            bool(derived - placed.keys()),
            {name: (self._varied[name].domain, tuple(self._varied[name].written)) for name in held},
        )

    def _draw(self, sources: Mapping[str, Source], magnitude: Magnitude) -> Values:
        return {name: source.draw(magnitude, self._generator) for name, source in sources.items()}

    def _backgrounds(self) -> Values:
        large = {name: source.padded(source.background()) for name, source in self._large.items()}
        return large | self._first_small

    def _run(self, values: Values) -> _Result:
        tensors, numbers = self._step(values)
        placed = arrangement(tensors)
        tensors = {name: tensors[name] for name in placed if placed[name].within == name}
        found: _Found = {name: repr(number) for name, number in numbers.items()}
        found.update(zip(tensors, Digests(list(tensors.values()))().tolist(), strict=True))
        self._last = found
        first_placed, first = self._first = self._first or (placed, found)
        if odd := sorted(name for name, _ in placed.items() ^ first_placed.items()):
            raise Unmappable(f"gives {odd[0]} a shape or a place that depends on values")
        return _Result(tensors, {name for name, _ in found.items() ^ first.items()})

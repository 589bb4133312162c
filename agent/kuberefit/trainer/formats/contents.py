"""Works out the tensors of a quantised version from those of the trainer.

A checkpoint says which weights are quantised, and what is made must have its shapes. With only a
config, that follows from the names.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.errors import UnsupportedReshard
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.trainer.formats.blocks import packed, touched
from kuberefit.trainer.formats.checkpoint import Checkpoint
from kuberefit.trainer.formats.rules import BlockFp8, Int4
from kuberefit.trainer.formats.schemes import Format, Scheme

_WIDE = ("bfloat16", "float16", "float32", "float64")


class Weight(NamedTuple):
    """A tensor that is published as codes and scales."""

    name: str
    scheme: Scheme
    # The dtype that it would have been sent in, and its shape as the rule sees it.
    wire: torch.dtype
    shape: tuple[int, ...]
    # The checkpoint's global scale, as it is stored.
    base: float | None = None


class Contents:
    """The catalog of a quantised version, and what becomes of each of the trainer's tensors."""

    def __init__(self, source: Catalog, form: Format, checkpoint: Checkpoint | None) -> None:
        self.source, self._format, self._checkpoint = source, form, checkpoint
        # All three are by the name of the trainer's tensor. A tied one can be in both of the first.
        self.plain: dict[str, str] = {}
        self.weights: dict[str, list[Weight]] = {}
        # Whoever holds a tensor's first element also publishes these.
        self.constants: dict[str, dict[str, Tensor]] = {}
        self.has_global_scales = any(scheme.global_scale for scheme in form.schemes)
        self._tensors: dict[str, TensorSpec] = {}
        aliases = {}
        for first, names in source.every_name.items():
            for name in names:
                if weight := self._weight(name, source.tensors[first]):
                    self._add(first, weight)
                elif self.plain.setdefault(first, name) == name:
                    self._tensors[name] = source.tensors[first]
                else:
                    aliases[name] = self.plain[first]
        self._add_untrained()
        self._check()
        own_fp8 = any(source.tensors[name].dtype.startswith("float8") for name in self.plain)
        blockwise = any(isinstance(scheme.rule, BlockFp8) for scheme in form.schemes)
        self.catalog = replace(
            source,
            tensors=self._tensors,
            aliases=aliases,
            cast_from={
                self.plain[n]: own for n, own in source.cast_from.items() if n in self.plain
            },
            buffers=frozenset(self.plain[name] for name in source.buffers if name in self.plain),
            config=self._config(),
            files={**form.files(), **(checkpoint.files if checkpoint else {}), **source.files},
            stable_scales=blockwise and not own_fp8,
        )

    def _weight(self, name: str, spec: TensorSpec) -> Weight | None:
        """Return how a tensor is quantised, or None if it is sent as it is."""
        if spec.dtype not in _WIDE or len(spec.shape) < 2 or 0 in spec.shape:
            return None
        if (checkpoint := self._checkpoint) is None:
            scheme = self._format.choose(name, spec)
            return scheme and self._fitted(name, spec, scheme)
        forms = {name + scheme.codes for scheme in self._format.schemes} | {name}
        if all(checkpoint.specs[each].dtype in _WIDE for each in forms & checkpoint.specs.keys()):
            return None
        differences = []
        for scheme in self._format.candidates(name):
            weight = self._fitted(name, spec, scheme)
            if not (found := list(self._differences(weight, checkpoint))):
                return weight
            differences += found
        raise UnsupportedReshard(
            f"{name}, which is {spec}, cannot be made as {checkpoint.name} has it: "
            f"{next(iter(differences), 'its config has no scheme for that module')}. Check "
            "convert= and vocab_size=, or give quantize= a function."
        )

    def _fitted(self, name: str, spec: TensorSpec, scheme: Scheme) -> Weight:
        shape, rule, stored = spec.shape, scheme.rule, self._stored(name + scheme.scales)
        inputs, group = shape[-2 if scheme.folded else -1], rule.block[1]
        if inputs % group and not isinstance(rule, BlockFp8):
            raise UnsupportedReshard(
                f"{name} has {inputs} inputs, which do not fill groups of {group}. List its "
                "module among those that the quantization_config ignores."
            )
        if scheme.folded:
            shape = (*shape[:-2], shape[-1], inputs // group, group)
        if isinstance(rule, Int4) and (stored or spec).dtype == "float16":
            scheme = scheme._replace(rule=replace(rule, scales_dtype=torch.float16))
        base = self._checkpoint and self._checkpoint.untrained.get(name + scheme.global_scale)
        value = float(base) if isinstance(base, Tensor) and base.numel() == 1 else None
        return Weight(name, scheme, getattr(torch, spec.dtype), shape, value)

    def _stored(self, name: str) -> TensorSpec | None:
        return self._checkpoint.specs.get(name) if self._checkpoint else None

    def _specs(self, weight: Weight) -> dict[str, TensorSpec]:
        name, scheme, _, shape, _ = weight
        rule, whole = scheme.rule, Box.whole(shape)
        grid = touched(rule, whole).shape[: -1 if scheme.folded else None]
        specs = {
            name + scheme.codes: _spec(rule.codes_dtype, packed(rule, whole).shape),
            name + scheme.scales: _spec(rule.scales_dtype, grid),
        }
        if scheme.shape:
            stored = self._stored(name + scheme.shape)
            specs[name + scheme.shape] = TensorSpec(
                stored.dtype if stored else "int64", (len(shape),)
            )
        if scheme.global_scale:
            usual = TensorSpec("float32", () if scheme.reciprocal else (1,))
            stored = self._stored(name + scheme.global_scale) or usual
            specs[name + scheme.global_scale] = usual._replace(shape=(1,) * len(stored.shape))
        return specs

    def _differences(self, weight: Weight, checkpoint: Checkpoint) -> Iterator[str]:
        for name, spec in self._specs(weight).items():
            stored = checkpoint.specs.get(name)
            # Engines cast floating scales as they load them.
            if stored and stored.dtype in _WIDE and spec.dtype in _WIDE:
                stored = stored._replace(dtype=spec.dtype)
            if stored != spec:
                yield f"{name} would be {spec}, and there it is {stored or 'absent'}"
        if weight.scheme.global_scale and not 0 < (weight.base or 0) < math.inf:
            yield f"its global scale there is {weight.base}"

    def _add(self, first: str, weight: Weight) -> None:
        specs = self._specs(weight)
        if taken := (specs.keys() - {weight.name}) & self.source.tensors.keys():
            raise UnsupportedReshard(
                f"The weights have {min(taken)}, which quantize= makes from {weight.name}. Leave "
                "it out with convert=. If they are quantised already, pass no quantize= or dtype=."
            )
        self._tensors |= specs
        self.weights.setdefault(first, []).append(weight)
        if ending := weight.scheme.shape:
            dtype = getattr(torch, specs[weight.name + ending].dtype)
            shape = torch.tensor(weight.shape, dtype=dtype, device="cpu")
            self.constants.setdefault(first, {})[weight.name + ending] = shape

    def _add_untrained(self) -> None:
        """Add the checkpoint's scales of inputs and of the KV cache, for this rank's modules."""
        if not (self._checkpoint and self._checkpoint.untrained):
            return
        anchors: dict[str, str] = {}
        for name, spec in self.source.tensors.items():
            for module in _modules(name) if spec.nbytes else ():
                anchors.setdefault(module, name)
        for name, tensor in self._checkpoint.untrained.items():
            anchor = next(filter(None, map(anchors.get, _modules(name))), None)
            if anchor and name not in self._tensors and "weight" not in name.rpartition(".")[2]:
                self._tensors[name] = self._checkpoint.specs[name]
                self.constants.setdefault(anchor, {})[name] = tensor

    def _check(self) -> None:
        """Refuse weights that lack a scale which only calibration gives, or fit no checkpoint."""
        weights = [weight for each in self.weights.values() for weight in each]
        wanted = (
            w.name.removesuffix("weight") + w.scheme.input_scale
            for w in weights
            if w.scheme.input_scale
        )
        missing = next((name for name in wanted if name not in self._tensors), None)
        if self._format.has_kv_scales and not self._checkpoint:
            has_them = any(name.endswith(("k_scale", "kv_scale")) for name in self._tensors)
            missing = missing or (None if has_them else "the KV cache's k_scale")
        if missing:
            raise UnsupportedReshard(
                f"This format needs {missing}, which only calibration gives. Pass quantize= a "
                "checkpoint that has it, or add it to the weights."
            )
        if self._checkpoint and not weights:
            for name, spec in self.source.tensors.items():
                unknown = spec.dtype in _WIDE and name not in self._checkpoint.specs
                if unknown and self._format.choose(name, spec):
                    raise UnsupportedReshard(
                        f"{self._checkpoint.name} has no {name}, and nothing else of the weights "
                        "is quantised there. Give them the checkpoint's names, with convert=."
                    )

    def _config(self) -> str:
        """Return the model's config with the format in it, or "" if no config is known."""
        fallback = self._checkpoint.config if self._checkpoint else {}
        config = json.loads(self.source.config) if self.source.config else fallback
        quantised = config | {"quantization_config": self._format.settings}
        return json.dumps(quantised, sort_keys=True) if config else ""


def _modules(name: str) -> tuple[str, str]:
    """Return the module that has a tensor, and that module's parent."""
    module = name.rpartition(".")[0]
    return module, module.rpartition(".")[0] or module


def _spec(dtype: torch.dtype, shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(str(dtype).removeprefix("torch."), shape)

"""Reads a `quantization_config`: which rule each weight takes, and what its tensors are called."""

import fnmatch
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from kuberefit.errors import UnsupportedReshard
from kuberefit.store.checkpoints import TOKEN_TABLE, summary
from kuberefit.tiles.catalog import TensorSpec
from kuberefit.trainer.formats.rules import BlockFp8, Int4, Mxfp4, Mxfp8, Nvfp4, Rule

MODELOPT_FILE = "hf_quant_config.json"
Settings = dict[str, Any]

# Embeddings and routers are matrices, but engines never quantise them, so configs do not list them.
_NOT_LINEAR = re.compile(
    r"(^|\.)(\w*embeddings?|\w*_embed|embed_\w+|wpe|gate|router|shared_expert_gate)$|\.router\."
)
_EXPERTS = re.compile(r"(^|\.)experts\.\w+_proj$")


class Scheme(NamedTuple):
    """A rule, and the endings that a checkpoint adds to a weight's name for its tensors."""

    rule: Rule
    codes: str
    scales: str
    # A tensor with the weight's shape.
    shape: str = ""
    global_scale: str = ""
    # Whether the checkpoint has the reciprocal of the global scale that the rule multiplies by.
    reciprocal: bool = False
    # The name, within the weight's module, of the calibrated scale of its input.
    input_scale: str = ""
    # Whether weights [..., in, out] are stored as [..., out, in / 32, 32].
    folded: bool = False
    # The modules that it is for. None means every linear layer.
    targets: re.Pattern[str] | None = None


class Format:
    """A `quantization_config`, which must be one that can be made."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.settings = settings = _flat(json.loads(json.dumps(dict(given), default=str)))
        method = str(settings.get("quant_method")).lower()
        self._modelopt = method.startswith("modelopt")
        if (read := _READERS.get("modelopt" if self._modelopt else method)) is None:
            _refuse(f"quant_method={settings.get('quant_method')!r}")
        try:
            self.schemes = read(settings)
            lists = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"
            self._listed = [each for key in lists for each in settings.get(key) or ()]
            self._ignored = _pattern(self._listed, exact=method == "compressed-tensors")
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise UnsupportedReshard(
                f"The quantization_config cannot be read: {summary(error)}. Pass quantize= the "
                "checkpoint that the engines were started on."
            ) from None
        cache = settings.get("kv_cache_scheme")
        static = cache and not (isinstance(cache, dict) and cache.get("dynamic"))
        self.has_kv_scales = bool(static or settings.get("kv_cache_quant_algo"))

    def candidates(self, name: str) -> list[Scheme]:
        """List the schemes that a weight may have. Those that name its module come first."""
        module = name.rpartition(".")[0]
        named = [each for each in self.schemes if each.targets and each.targets.match(module)]
        return named + [each for each in self.schemes if each.targets is None]

    def choose(self, name: str, spec: TensorSpec) -> Scheme | None:
        """Return a floating tensor's scheme, going by the config alone."""
        module, _, key = name.rpartition(".")
        stacked = len(spec.shape) == 3 and bool(_EXPERTS.search(name))
        linear = len(spec.shape) == 2 and key == "weight" and not _NOT_LINEAR.search(module)
        if not (stacked or linear) or self._ignored.match(module):
            return None
        scheme = next(iter(self.candidates(name)), None)
        if scheme is None or (scheme.folded and not stacked):
            return None
        if TOKEN_TABLE.search(name) and not (scheme.targets and "head" in module):
            return None
        if stacked and not (scheme.folded or scheme.scales == "_scale_inv"):
            raise UnsupportedReshard(
                f"{name} has several experts, and this format has a tensor for each. Take them "
                "apart with convert=, under the checkpoint's names."
            )
        return scheme

    def files(self) -> dict[str, bytes]:
        """Make the files that such a checkpoint has beside its config."""
        if not self._modelopt:
            return {}
        section = {
            "quant_algo": self.settings["quant_algo"],
            "kv_cache_quant_algo": "FP8" if self.has_kv_scales else None,
            "group_size": self.schemes[0].rule.block[1],
            "exclude_modules": self._listed,
        }
        producer = self.settings.get("producer") or {"name": "modelopt"}
        return {MODELOPT_FILE: json.dumps({"producer": producer, "quantization": section}).encode()}


def _flat(settings: Settings) -> Settings:
    """Spell ModelOpt's own file as a config.json does, and drop what is only about loading."""
    settings.pop("dequantize", None)
    if isinstance(settings.get("quantization"), dict):
        section = settings.pop("quantization")
        settings = {"quant_method": "modelopt", **settings, **section}
        settings["ignore"] = settings.pop("exclude_modules", None) or []
        if settings.get("kv_cache_quant_algo") == "FP8":
            settings["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    return settings


def _refuse(what: str) -> NoReturn:
    raise UnsupportedReshard(
        f"quantize= cannot make {what}. It makes block FP8, MXFP8, MXFP4, NVFP4 and symmetric INT4 "
        "in groups. For another format, pass a function that returns the checkpoint's tensors."
    )


def _require(settings: Settings, **allowed: Sequence[object]) -> None:
    for key, values in allowed.items():
        if settings.get(key) not in values:
            _refuse(f"{key}={settings.get(key)!r:.80}")


def _pattern(entries: Iterable[str], exact: bool) -> re.Pattern[str]:
    """Match modules as compressed-tensors does, or else by globs for any part of their paths."""

    def one(entry: str) -> str:
        if entry.startswith("re:"):
            return entry.removeprefix("re:")
        if exact:
            return re.escape(entry) + "$"
        globs = entry.rstrip("."), f"{entry.rstrip('.')}.*"
        return rf"(?:.*\.)?(?:{'|'.join(map(fnmatch.translate, globs))})"

    return re.compile("|".join(f"(?:{one(entry)})" for entry in entries) or "(?!)")


def _block(sides: Sequence[int]) -> tuple[int, int]:
    rows, columns = sides
    if not all(type(side) is int and side > 0 for side in sides):
        _refuse(f"blocks of {list(sides)}")
    return rows, columns


def _fp8(settings: Settings) -> list[Scheme]:
    if not settings.get("weight_block_size"):
        _refuse("FP8 without a weight_block_size")
    _require(settings, fmt=(None, "e4m3"), activation_scheme=(None, "dynamic"))
    _require(settings, expert_dtype=(None, "fp8"), store_dtype=(None, "fp8"))
    _require(settings, modules_to_convert=(None, []))
    return [Scheme(BlockFp8(_block(settings["weight_block_size"])), "", "_scale_inv")]


def _mxfp8(settings: Settings) -> list[Scheme]:
    _require(settings, weight_block_size=(None, [1, 32]), moe_quant_algo=(None,))
    return [Scheme(Mxfp8(), "", "_scale"), Scheme(Mxfp8(), "", "_scale_inv")]


def _mxfp4(settings: Settings) -> list[Scheme]:
    return [Scheme(Mxfp4(), "_blocks", "_scales", folded=True)]


def _modelopt(settings: Settings) -> list[Scheme]:
    _require(settings, quant_algo=("NVFP4", "W4A16_NVFP4", "MXFP8"))
    if settings["quant_algo"] == "MXFP8":
        return _mxfp8(settings)
    _require(settings, group_size=(None, 16), weight_scale_encoding=(None,))
    _require(settings, pre_quant_scale=(None, False))
    groups = (settings.get("config_groups") or {}).values()
    unquantised = groups and not any(group.get("input_activations") for group in groups)
    inputs = "" if unquantised or settings["quant_algo"] != "NVFP4" else "input_scale"
    return [Scheme(Nvfp4(), "", "_scale", "", "_scale_2", reciprocal=True, input_scale=inputs)]


def _compressed_tensors(settings: Settings) -> list[Scheme]:
    _require(settings, sparsity_config=(None, {}), transform_config=(None, {}))
    schemes = []
    for group in settings["config_groups"].values():
        if group.get("weights"):
            scheme = _of_group(group["weights"], group.get("format") or settings.get("format"))
            if (inputs := group.get("input_activations")) and inputs.get("dynamic") is not True:
                _require(inputs, symmetric=(None, True))
                is_global = inputs.get("strategy") == "tensor_group"
                scheme = scheme._replace(input_scale=f"input{'_global' * is_global}_scale")
            every = "Linear" in group["targets"]
            targets = None if every else _pattern(group["targets"], exact=True)
            schemes.append(scheme._replace(targets=targets))
    return schemes


def _of_group(weights: Settings, packing: str | None) -> Scheme:
    _require(weights, symmetric=(None, True), actorder=(None, False, "weight", "static"))
    kind, size = f"{weights.get('type', 'int')}{weights.get('num_bits')}", weights.get("group_size")
    if kind == "float8" and weights.get("block_structure"):
        scheme = Scheme(BlockFp8(_block(weights["block_structure"])), "", "_scale")
    elif (kind, size) == ("float8", 32):
        scheme = Scheme(Mxfp8(), "", "_scale")
    elif (kind, size) == ("float4", 32):
        scheme = Scheme(Mxfp4(), "_packed", "_scale")
    elif (kind, size) == ("float4", 16):
        scheme = Scheme(Nvfp4(), "_packed", "_scale", global_scale="_global_scale")
    elif kind == "int4" and size and size > 0 and size % Int4.word == 0:
        scheme = Scheme(Int4(_block([1, size])), "_packed", "_scale", shape="_shape")
    else:
        _refuse(f"{kind} weights with strategy={weights.get('strategy')!r} and group_size={size}")
    if packing and packing not in ("mixed-precision", *_PACKINGS[type(scheme.rule)]):
        _refuse(f"{kind} weights in format={packing!r}")
    return scheme


_PACKINGS: dict[type[Rule], tuple[str, ...]] = {
    BlockFp8: ("float-quantized", "naive-quantized"),
    Mxfp8: ("mxfp8-quantized",),
    Mxfp4: ("mxfp4-pack-quantized",),
    Nvfp4: ("nvfp4-pack-quantized",),
    Int4: ("pack-quantized",),
}
_READERS = {
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}

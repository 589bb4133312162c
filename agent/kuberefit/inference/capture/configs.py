"""Refuses a trainer's config that computes otherwise than the engine's.

Tensors of the same names and shapes can make another model, as with another `rope_theta`. So each
field that both configs have is compared, unless it is known not to matter. The engine's own config
class reads the trainer's first, which fills in defaults and respells what another release wrote.
"""

import copy
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.names import is_allowed
from kuberefit.net.protocol import some
from kuberefit.tiles.catalog import Catalog

Fields = dict[str, Any]

_INERT = re.compile(
    # Where the model came from, and how it is stored. The tensors themselves show the last three.
    r"_.*|.*_version|architectures|auto_map|model_type|name_or_path|.*dtype"
    r"|.*(quantization|compression)_config|tie_word_embeddings|vocab_size"
    # How it is trained.
    r"|init(ializer)?_.*|.*(dropout|pdrop|layerdrop|drop_path|drop_rate|jitter).*|(.*_)?loss(_.*)?"
    r"|aux_.*|seq_aux|gradient_checkpointing|pretraining_tp|mask_(time|feature)_.*"
    r"|apply_spec_augment"
    # How it is run, and what a call returns.
    r"|use_cache|.*_implementation|use_flash_att.*|use_.*_kernels?|ep_size|task_specific_params"
    r"|output_(attentions|hidden_states|router_logits|past)|num_logits_to_keep"
    r"|(bos|eos|pad|sep|unk|decoder_start)_token_id|.*suppress_tokens|forced_.*"
    # Draft layers, which an engine may lack.
    r"|num_nextn_predict_layers|(.*_)?mtp(_.*)?"
)
# Of the fields that every transformers config has, these alone change what a model computes.
_STRUCTURAL = {"is_encoder_decoder", "is_decoder", "add_cross_attention"}
_LENGTH = re.compile(r"max_position_embeddings|n_positions|n_ctx|max_seq(uence)?_len(gth)?")
# What engines rewrite when they make a draft's config from its target's.
_OF_A_DRAFT = re.compile(r".*layer(s|_types)|.*_interval|.*experts.*|linear_attn_config")
# What a model assumes where its config lacks the field.
_IMPLIED = {"is_causal": True}
_IMPLIED_IN_ROPE = {
    **dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim"]),
    **dict.fromkeys(["factor", "partial_rotary_factor", "beta_slow", "truncate"], 1),
    "beta_fast": 32,
}
_SYNONYMS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_python_tanh"], "gelu_pytorch_tanh"),
    **dict.fromkeys(["deepseek_yarn", "deepseek_llama_scaling"], "yarn"),
    "swish": "silu",
    "su": "longrope",
    "mrope": "default",
    "attention": "full_attention",
}


class Difference(NamedTuple):
    field: str
    trainer: object
    engine: object

    def __str__(self) -> str:
        return f"{self.field}={self.trainer!r:.80}, and the engine's has {self.engine!r:.80}"


def check_config(
    catalog: Catalog, model: object, ignore: Sequence[str] = (), *, draft: bool = False
) -> None:
    """Raise unless the published config computes what `model`, a module or a config, does.

    A glob of `ignore` that matches "config.FIELD" lets that field differ.
    """
    configs = list(_configs_of(model)) if catalog.config else []
    if configs:
        found = _differences(json.loads(catalog.config, object_hook=_untagged), configs, draft)
        refuse("config", found, ignore)


def refuse(kind: str, found: Iterable[Difference], ignore: Sequence[str]) -> None:
    """Raise for the differences in a "config" or an "adapter_config", but those in `ignore`."""
    if left := [each for each in found if not is_allowed(kind, each.field, ignore)]:
        others = f" They also differ in {some(d.field for d in left[1:])}." if left[1:] else ""
        glob = f"{kind}.{'*' if left[0].field == 'model_type' else left[0].field}"
        raise UnsupportedReshard(
            f"The engine would compute otherwise: the trainer's {kind} has {left[0]}.{others} "
            f"Give both the same. If they are meant to differ, list {glob!r} in ignore= or "
            "KUBEREFIT_IGNORE."
        )


def computing_fields(config: object) -> str:
    """Return a text that changes with any field of a live config that may matter. It is quick."""

    def fields(value: object) -> Fields | None:
        if not _is_config(value):
            return None
        return {key: each for key, each in vars(value).items() if _may_matter(key)}

    return json.dumps(config, default=fields, skipkeys=True)


@cache
def _may_matter(field: str) -> bool:
    return not _INERT.fullmatch(field)


def _configs_of(model: object) -> Iterator[Any]:
    """Yield the transformers configs of a model or within a config, the outermost first."""
    if isinstance(model, nn.Module):
        held = (vars(module).get("config") for module in model.modules())
        for config in {id(each): each for each in held if _is_config(each)}.values():
            yield from _configs_of(config)
    elif _is_config(model):
        yield model
        for value in vars(model).values():
            yield from _configs_of(value) if _is_config(value) else ()


def _is_config(value: object) -> bool:
    return _root_class(value) is not None


def _root_class(config: object) -> type | None:
    bases = type(config).__mro__
    return next((base for base in bases if base.__name__.lower() == "pretrainedconfig"), None)


def _differences(published: Fields, configs: Sequence[Any], draft: bool) -> list[Difference]:
    """Compare the outermost two of one kind, as one side may have only the other's text model."""
    pairs = ((fields, config) for fields in _nested(published) for config in configs)
    theirs, config = next((pair for pair in pairs if _same_kind(*pair)), (None, configs[0]))
    if theirs is None:
        if "model_type" in published and config.model_type and not draft:
            return [Difference("model_type", published["model_type"], config.model_type)]
        theirs = published
    common = (_root_class(config) or type(config))().to_dict().keys() - _STRUCTURAL
    own = _plain(config.to_dict())
    if isinstance(theirs.get("text_config"), dict) and "text_config" not in own:
        theirs = theirs["text_config"] | theirs
    own, written = _canonical(own), _canonical(theirs)
    read = _canonical(_as_read_by(type(config), theirs))
    given = {path: _same(a, b) for path, a, b in _pairs(written, own, common)}
    # The defaults of an engine's own class say nothing of what the trainer computes.
    foreign = not type(config).__module__.startswith("transformers")
    # Some classes derive a field from its own value, so that a second reading changes it.
    return [
        Difference(path, a, b)
        for path, a, b in _pairs(read, own, common)
        if not (_same(a, b) or given.get(path, foreign) or (draft and _OF_A_DRAFT.fullmatch(path)))
    ]


def _nested(fields: Fields) -> Iterator[Fields]:
    yield fields
    for value in fields.values():
        if isinstance(value, dict) and "model_type" in value:
            yield from _nested(value)


def _same_kind(fields: Fields, config: Any) -> bool:
    kinds = {config.model_type, type(config).model_type} - {""}
    classes = set(fields.get("architectures") or ()) & set(config.architectures or ())
    return fields.get("model_type") in kinds or bool(classes)


def _as_read_by(kind: Any, fields: Fields) -> Fields:
    given = {key: value for key, value in fields.items() if not key.startswith("_")}
    try:
        return _plain(kind(**copy.deepcopy(given)).to_dict())
    except Exception:  # Config classes raise errors of every type for what they do not know.
        return fields


def _plain(fields: Fields) -> Fields:
    """Turn tuples into lists and keys into strings, and drop objects that no config.json holds."""
    plain: Fields = json.loads(json.dumps(fields, default=lambda _: None))
    return plain


def _untagged(fields: Fields) -> object:
    """Decode the form in which transformers writes an infinity."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _canonical(given: Fields) -> Fields:
    """Spell RoPE as transformers 5 does, and drop the fields that others leave without effect."""
    fields = {
        key: _canonical(value) if isinstance(value, dict) and "rope" not in key else value
        for key, value in given.items()
    }
    ropes = _ropes(fields)
    if ropes:
        fields["rope_parameters"] = ropes.get("", ropes)
    if not any(map(_depends_on_the_length, ropes.values())):
        fields = {key: value for key, value in fields.items() if not _LENGTH.fullmatch(key)}
    layers = fields.get("layer_types")
    if layers or not fields.get("use_sliding_window", True):
        fields.pop("max_window_layers", None)
    if layers and not any(word in str(layers) for word in ("sliding", "local", "window")):
        fields.pop("sliding_window", None)
    if not fields.pop("use_sliding_window", True) and not layers:
        fields["sliding_window"] = None
    # Engines fill these in where they are unset.
    return {key: value for key, value in fields.items() if value or not key.endswith("head_dim")}


def _ropes(fields: Fields) -> dict[str, Fields]:
    """Take RoPE's settings out of a config. They are by the kind of layer, or else under ""."""
    scaling, parameters = fields.pop("rope_scaling", None), fields.pop("rope_parameters", None)
    given = parameters or scaling or {}
    if not isinstance(given, dict) or not (given or "rope_theta" in fields):
        return {}
    beside = {k: fields.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in fields}
    nested = {kind: each for kind, each in given.items() if isinstance(each, dict)}
    ropes = {}
    for kind, rope in (nested or {"": beside | given}).items():
        rope = {key: value for key, value in rope.items() if value is not None}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        if rope["rope_type"] == "default":
            rope.pop("original_max_position_embeddings", None)
        ropes[kind] = _IMPLIED_IN_ROPE | rope
    return ropes


def _depends_on_the_length(rope: Fields) -> bool:
    kind = _SYNONYMS.get(rope["rope_type"], rope["rope_type"])
    return kind in ("dynamic", "longrope") or (kind == "yarn" and rope["factor"] == 1)


def _pairs(
    theirs: Fields, own: Fields, common: set[str], prefix: str = ""
) -> Iterator[tuple[str, object, object]]:
    """Yield the path and both values of each field that may matter."""
    theirs, own = _IMPLIED | theirs, _IMPLIED | own
    for key in sorted((theirs.keys() & own.keys()) - common):
        a, b = theirs[key], own[key]
        # SGLang moves the sizes of sliding layers there, to make room for those of the others.
        b = a if own.get(f"swa_{key}", b) == a and f"swa_{key}" not in theirs else b
        # An engine may leave out a tower, such as that for images. The tensors show that.
        if _INERT.fullmatch(key) or (key.endswith("_config") and None in (a, b)):
            continue
        if isinstance(a, dict) and isinstance(b, dict):
            if ("rope_type" in a) != ("rope_type" in b):
                # transformers 4 has RoPE's settings only for the layers with full attention.
                a, b = a.get("full_attention", a), b.get("full_attention", b)
            yield from _pairs(a, b, common, f"{prefix}{key}.")
        else:
            yield prefix + key, a, b


def _same(a: object, b: object) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return all(
            _same(a[key], b[key]) for key in a.keys() & b.keys() if not _INERT.fullmatch(key)
        )
    if isinstance(a, str) and isinstance(b, str):
        return _SYNONYMS.get(a, a) == _SYNONYMS.get(b, b)
    if isinstance(a, int | float) and isinstance(b, int | float):
        # A converter may have rounded an epsilon to float32.
        return a == b if isinstance(a + b, int) else math.isclose(a, b, rel_tol=1e-6)
    return a == b or not (a or b)

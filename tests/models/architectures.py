"""Builds a small model of each transformers class whose checkpoints have other names."""

import copy
import re
from contextlib import suppress
from functools import partial

import torch
import transformers
from transformers import conversion_mapping, initialization
from transformers.models.auto import modeling_auto

# Of a model type's classes, the first that it has is taken.
HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "OBJECT_DETECTION")
# The most that a config's fields may be.
DEPTH = {r"(.*_)?(layers|depth|blocks)|n_layer": 2}
HEAD_SIZES = {r"(.*_)?(heads|head)": 2, r".*head_dim|.*head_size|d_kv": 16}
WIDTH = {
    r".*(hidden|embed(ding)?|model|proj(ection)?)(_size|_dim)?": 32,
    r".*_channels|.*_width|dim": 64,
}
OTHERS = {
    r".*(experts_per_tok(en)?|moe_top_?k|moe_k)": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r".*experts": 4,
    r".*(intermediate|ffn|ff|mlp)(_size|_dim)?(_mlp)?|num_filters": 32,
    r".*_rank|.*vocab_size.*|max_(\w+_)?position(s|_embeddings)": 64,
}
# Many a class checks some of its fields against others, so each try leaves more of them alone.
TRIES = (
    OTHERS | DEPTH | HEAD_SIZES | WIDTH,
    OTHERS | HEAD_SIZES | WIDTH,
    OTHERS | DEPTH | {r"(.*_)?(heads|head)": 2, "hidden_size": 256},
    OTHERS | DEPTH,
    OTHERS,
)
# Defaults that are None where the model needs a number.
UNSET = re.compile(r"n_\w+_experts|num_experts_per_tok|vocab_size|head_dim")
MOST_ELEMENTS = 40_000_000


def names():
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    tables.append(modeling_auto.MODEL_MAPPING_NAMES)
    found = set()
    for key in conversion_mapping._checkpoint_conversion_mapping_cache:
        name = next((table[key] for table in tables if key in table), key)
        found.add(name if isinstance(name, str) else name[0])
    return sorted(found & set(dir(transformers)))


def small(name):
    """A function of a seed that builds the class, or None if its default config makes none."""
    kind = getattr(transformers, name)
    for limits in TRIES:
        with suppress(Exception):
            config = kind.config_class.from_dict(_shrunk(kind.config_class(), limits).to_dict())
            with torch.device("meta"):
                tensors = kind(config).state_dict().values()
            if sum(tensor.numel() for tensor in tensors) <= MOST_ELEMENTS:
                return partial(_randomised, kind, config)
    return None


def _randomised(kind, config, seed):
    torch.manual_seed(seed)
    with initialization.no_init_weights():
        model = kind(copy.deepcopy(config))
    model.tie_weights()
    for tensor in model.state_dict().values():
        tensor.uniform_() if tensor.is_floating_point() else tensor.zero_()
    return model


def _shrunk(config, limits):
    fields = vars(config)
    layers = fields.get("num_hidden_layers")
    for key, value in fields.items():
        limit = next((most for pattern, most in limits.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrunk(value, limits)
        elif key.endswith("_token_id") and isinstance(value, int):
            fields[key] = min(value, 1)
        elif value is None and UNSET.fullmatch(key):
            fields[key] = limit
        elif limit and type(value) is int:
            fields[key] = min(value, limit)
    for key, value in fields.items() if fields.get("num_hidden_layers") != layers else ():
        if isinstance(value, list) and len(value) == layers:
            fields[key] = [value[0], value[-1]]
    return config

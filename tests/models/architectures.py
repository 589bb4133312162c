"""Builds a small model of each transformers class whose checkpoints have other names."""

import re

import torch
import transformers
from transformers import conversion_mapping
from transformers.models.auto import modeling_auto

# Of a model type's classes, the first that it has is taken.
HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "OBJECT_DETECTION")
# The most that a config's fields may be.
LIMITS = {
    r"(.*_)?(layers|depth|blocks)|n_layer": 2,
    r"(.*_)?(heads|head)": 2,
    r".*(experts_per_tok(en)?|top_?k|moe_k)": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r".*experts": 4,
    r".*head_dim|.*head_size|d_kv": 16,
    r".*(hidden|intermediate|embed(ding)?|ffn|ff|model|mlp|proj(ection)?)(_size|_dim)?(_mlp)?": 32,
    r".*_rank|.*vocab_size.*|max_(\w+_)?position(s|_embeddings)|.*_channels|.*_width|dim": 64,
}
MOST_ELEMENTS = 30_000_000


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
    """Raises if transformers cannot build the class from its default config, made small."""
    kind = getattr(transformers, name)
    config = kind.config_class()
    _shrink(config)
    config = kind.config_class.from_dict(config.to_dict())
    with torch.device("meta"):
        size = sum(tensor.numel() for tensor in kind(config).state_dict().values())
    if size > MOST_ELEMENTS:
        raise ValueError(f"it still has {size} elements")
    return lambda seed: _randomised(kind, config, seed)


def _randomised(kind, config, seed):
    torch.manual_seed(seed)
    with transformers.initialization.no_init_weights():
        model = kind(config)
    model.tie_weights()
    for tensor in model.state_dict().values():
        tensor.uniform_() if tensor.is_floating_point() else tensor.zero_()
    return model


def _shrink(config):
    layers = vars(config).get("num_hidden_layers")
    for key, value in vars(config).items():
        limit = next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif key.endswith("_token_id") and isinstance(value, int):
            vars(config)[key] = min(value, 1)
        elif limit and type(value) is int:
            vars(config)[key] = min(value, limit)
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            vars(config)[key] = [value[0], value[-1]]

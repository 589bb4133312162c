"""Reads a Megatron-Core model's shards from `sharded_state_dict()`, and converts their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.trainer.sources import wrappers
from kuberefit.trainer.sources.shard import Shard
from kuberefit.trainer.sources.tracing import Convert

_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")
_EXPERTS = "mlp.experts.experts."
_UNUSUAL = (
    "attention_output_gate",
    "layernorm_zero_centered_gamma",
    "multi_latent_attention",
    "rotary_interleaved",
)
# Prefixes of GPTModel's names, and what Llama, Qwen and DeepSeek checkpoints have in their place.
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.": "model.embed_tokens.",
    "decoder.final_layernorm.": "model.norm.",
    "output_layer.": "lm_head.",
}
_IN_LAYERS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.linear_proj.": "self_attn.o_proj.",
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.router.": "mlp.gate.",
}


def chunks(weights: object) -> list[Any]:
    """Return the model or its virtual pipeline stages, unwrapped, or [] if not Megatron's."""
    given = weights if isinstance(weights, list | tuple) else [weights]
    models = [wrappers.innermost(model) for model in given if isinstance(model, nn.Module)]
    return models if all(hasattr(model, "sharded_state_dict") for model in models) else []


def shards(models: Sequence[Any]) -> dict[str, list[Shard]]:
    """Return this rank's shards, under the keys and full shapes of Megatron's checkpoints."""
    found = defaultdict(list)
    for entry in _sharded_tensors(list(map(_sharded_state, models))):
        box = entry.data[(None,) * entry.prepend_axis_num]
        found[entry.key].append(Shard(box, entry.global_offset, entry.global_shape))
    return found


def _sharded_state(model: Any) -> Any:
    # A stage that predicts several tokens reads its process group back from this argument.
    if getattr(model, "mtp_process", False):
        return model.sharded_state_dict(metadata={})
    return model.sharded_state_dict()


def _sharded_tensors(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping | list):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _sharded_tensors(child)
    elif hasattr(node, "build_fn"):
        # This is what takes each rank's gate and up apart.
        yield from _sharded_tensors(node.build())
    elif hasattr(node, "prepend_axis_num"):
        yield node


def converter(model: Any) -> Convert | None:
    if "GPTModel" not in wrappers.lineage(model):
        return None
    return partial(_to_checkpoint, model.config, model.share_embeddings_and_output_weights)


def _to_checkpoint(config: Any, tied: bool, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if unusual := [setting for setting in _UNUSUAL if getattr(config, setting, False)]:
        raise UnsupportedReshard(
            f"With {unusual[0]}, a GPTModel's tensors may not mean what a Llama or Qwen "
            "checkpoint's do. Pass convert= to Publisher."
        )
    saved = {}
    for key, tensor in tensors.items():
        if match := _LAYER.fullmatch(key):
            number, rest = match.groups()
            # Layers that are all alike come stacked.
            for layer, rows in [(int(number), tensor)] if number else enumerate(tensor.unbind()):
                for name, value in _layer(config, rest, rows):
                    saved[f"model.layers.{layer}.{name}"] = value
        else:
            saved[_renamed(key, _OUTSIDE_LAYERS)] = tensor
    if tied and "model.embed_tokens.weight" in saved:
        saved["lm_head.weight"] = saved["model.embed_tokens.weight"]
    return saved


def _layer(config: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    name = _renamed(name, _IN_LAYERS)
    owner, _, kind = name.rpartition(".")
    parent, _, module = owner.rpartition(".")
    if name.startswith(_EXPERTS):
        for number, expert in enumerate(tensor.unbind()):
            yield from _layer(config, name.replace(_EXPERTS, f"mlp.experts.{number}."), expert)
    elif module == "linear_qkv":
        # Each group has its query heads, then one key head and one value head.
        groups, width = config.num_query_groups, config.kv_channels
        sizes = [config.num_attention_heads // groups * width, width, width]
        grouped = tensor.unflatten(0, (groups, sum(sizes))).split(sizes, dim=1)
        for letter, heads in zip("qkv", grouped, strict=True):
            yield f"self_attn.{letter}_proj.{kind}", heads.flatten(0, 1)
    elif module == "linear_fc1":
        halves = ("gate", "up") if config.gated_linear_unit else ("up",)
        for half, rows in zip(halves, tensor.chunk(len(halves)), strict=True):
            yield f"{parent}.{half}_proj.{kind}", rows
    elif module == "linear_fc2":
        yield f"{parent}.down_proj.{kind}", tensor
    else:
        yield name, tensor


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
    return prefixes.get(old, "") + name.removeprefix(old)

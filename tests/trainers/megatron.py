"""Real Megatron-Core models, filled from a transformers checkpoint by Megatron's own rules."""

import re
import warnings
from unittest import mock

import torch

from tests.trainers.models import SIZES

with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import (
        get_gpt_layer_local_spec,
        get_gpt_mtp_block_spec,
    )
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module


def build(saved, tp, pp, ep, chunks, predicted=None):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, chunks, expert_model_parallel_size=ep)
    experts = 4 if "model.layers.0.mlp.gate.weight" in saved else None
    config = TransformerConfig(
        num_layers=4,
        hidden_size=SIZES["hidden_size"],
        ffn_hidden_size=next(len(saved[name]) for name in saved if "up_proj" in name),
        num_attention_heads=SIZES["num_attention_heads"],
        num_query_groups=SIZES["num_key_value_heads"],
        num_moe_experts=experts,
        gated_linear_unit=True,
        add_bias_linear=False,
        add_qkv_bias="model.layers.0.self_attn.q_proj.bias" in saved,
        qk_layernorm=bool(experts),
        normalization="RMSNorm",
        use_cpu_initialization=True,
        perform_initialization=False,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=chunks,
        expert_model_parallel_size=ep,
        pipeline_dtype=torch.float32,
        mtp_num_layers=predicted,
    )
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=bool(experts), normalization="RMSNorm")
    models = [_stage(config, spec, saved, n) for n in (range(chunks) if chunks else [None])]
    return models if chunks else models[0]


def parameters_alone():
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2)
    config = TransformerConfig(
        num_layers=1, hidden_size=4, num_attention_heads=2, use_cpu_initialization=True
    )
    return ColumnParallelLinear(
        4, 4, config=config, init_method=torch.nn.init.ones_
    ).named_parameters


def in_bfloat16(saved):
    model = build(saved, 2, 2, 1, None)
    model.config.bf16 = True
    return Float16Module(model.config, model)


def with_interleaved_rope(saved):
    model = build(saved, 2, 2, 1, None)
    model.config.rotary_interleaved = True
    return model


def _stage(config, spec, saved, chunk):
    drafting = config.mtp_num_layers and get_gpt_mtp_block_spec(config, spec, False, chunk)
    # Megatron moves a table that two stages share to CUDA, to make their copies equal.
    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor):
        model = GPTModel(
            config,
            spec,
            vocab_size=len(saved["lm_head.weight"]),
            max_sequence_length=8,
            position_embedding_type="none",
            pre_process=parallel_state.is_pipeline_first_stage(chunk is None, chunk),
            post_process=parallel_state.is_pipeline_last_stage(chunk is None, chunk),
            vp_stage=chunk,
            mtp_block_spec=drafting,
        )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(0 if name.startswith("mtp.") else _local(model, name, saved))
    return model


def _mine(tensor, dim=0):
    ways = parallel_state.get_tensor_model_parallel_world_size()
    return tensor.chunk(ways, dim)[parallel_state.get_tensor_model_parallel_rank()]


def _local(model, name, saved):
    outside = {
        "embedding.word_embeddings.weight": _mine(saved["model.embed_tokens.weight"]),
        "output_layer.weight": _mine(saved["lm_head.weight"]),
        "decoder.final_layernorm.weight": saved["model.norm.weight"],
    }
    if name in outside:
        return outside[name]
    number, module, kind = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)\.(\w+)", name).groups()
    layer, mlp = model.decoder.layers[int(number)], "mlp"

    def full(part):
        return saved[f"model.layers.{layer.layer_number - 1}.{part}.{kind}"]

    if expert := re.search(r"local_experts\.(\d+)", module):
        mlp = f"mlp.experts.{layer.mlp.local_expert_indices[int(expert[1])]}"
    match module.rpartition(".")[2]:
        case "linear_qkv":
            groups = [
                full(f"self_attn.{x}_proj").chunk(SIZES["num_key_value_heads"]) for x in "qkv"
            ]
            return _mine(torch.cat([x for group in zip(*groups, strict=True) for x in group]))
        case "linear_proj":
            return _mine(full("self_attn.o_proj"), 1)
        case "linear_fc1":
            return torch.cat([_mine(full(f"{mlp}.gate_proj")), _mine(full(f"{mlp}.up_proj"))])
        case "linear_fc2":
            return _mine(full(f"{mlp}.down_proj"), 1)
    return full(
        {
            "input_layernorm": "input_layernorm",
            "pre_mlp_layernorm": "post_attention_layernorm",
            "self_attention.q_layernorm": "self_attn.q_norm",
            "self_attention.k_layernorm": "self_attn.k_norm",
            "mlp.router": "mlp.gate",
        }[module]
    )

"""Tiny transformers models."""

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXTRA = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
    },
}


def config(kind, **changes):
    return AutoConfig.for_model(kind, **SIZES | EXTRA.get(kind, {}) | changes)


def tiny(kind, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config(kind, **changes))
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def checkpoint(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")

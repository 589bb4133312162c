"""Small configurations of real architectures. The odd vocabulary makes the engines pad."""

_TOKENS = {"vocab_size": 301, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = _TOKENS | {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
_ROUTED = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}

CONFIGS = {
    # One KV head, so both ranks of TP 2 read the same rows.
    "llama": _DECODER | {"num_key_value_heads": 1},
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER,
    "qwen3_moe": _ROUTED | {"num_experts": 4},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "deepseek_v3": {key: value for key, value in _ROUTED.items() if key != "head_dim"}
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "q_lora_rank": 64,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "gpt2": _TOKENS | {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": _DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 256},
    "qwen3_next": _ROUTED
    | {
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3_text": _DECODER,
    "mamba2": _TOKENS
    | {"hidden_size": 128, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 32, "n_groups": 2},
}
# Every shard of TP 2 is whole blocks of 128 by 128.
FP8_SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}

VLLM = list(CONFIGS)
SGLANG = VLLM[:8]
EXPERTS = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "qwen3_next"]

"""The ten set-ups that RL teams run most, each as one rank's share of the model.

`large` has that rank's real rows and columns, with fewer layers and experts. `small` is as small as
the kernels' layouts allow, and needs padding wherever the real shape does.
"""

from dataclasses import dataclass, field, replace

from tests.real_engines.architectures import CONFIGS

GPUS = ("H100", "B200")

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "input_activations": None,
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 32,
                "dynamic": False,
                "actorder": None,
            },
        }
    },
}
NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "ignore": ["lm_head", "*self_attn*", "*mlp.gate"],
    "producer": {"name": "modelopt"},
}


@dataclass(frozen=True)
class Setup:
    title: str
    architecture: str
    small: dict
    large: dict
    # The `quantization_config` of the engine's checkpoint.
    quantization: dict = field(default_factory=dict)
    # The user publishes FP8 codes with scales of their own, which are no powers of two.
    own_scales: bool = False

    def config(self, size):
        """Return the arguments of the transformers config, for "small" or "large"."""
        return CONFIGS[self.architecture] | getattr(self, size)


def _sizes(hidden, layers, heads, kv_heads, **others):
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


def _qwen(hidden, layers, heads, expert_size, experts):
    routed = {"moe_intermediate_size": expert_size, "num_experts": experts}
    return _sizes(hidden, layers, heads, 1, head_dim=128, norm_topk_prob=True, **routed)


def _deepseek(hidden, heads, q_rank, expert_size, experts, dense_layers):
    routed = {"moe_intermediate_size": expert_size, "n_routed_experts": experts}
    dense = {"intermediate_size": 256, "first_k_dense_replace": dense_layers}
    return _sizes(hidden, 2, heads, heads, q_lora_rank=q_rank, **routed, **dense)


def _gpt_oss(hidden, heads, experts):
    routed = {"intermediate_size": hidden, "num_local_experts": experts}
    return _sizes(hidden, 2, heads, heads // 8 or 1, head_dim=64, **routed)


_DENSE = Setup(
    "Qwen3-32B, bf16, TP 4",
    "qwen3",
    _sizes(256, 2, 2, 1, head_dim=128, intermediate_size=512),
    _sizes(5120, 1, 16, 2, head_dim=128, intermediate_size=6400, vocab_size=1024),
)
_DEEPSEEK = Setup(
    "DeepSeek-V3, FP8, bf16 trainer, TP 16",
    "deepseek_v3",
    _deepseek(512, 2, 128, 128, 4, 1),
    _deepseek(7168, 8, 1536, 128, 48, 0),
    BLOCK_FP8,
)

SETUPS = {
    "dense": _DENSE,
    "experts_30b": Setup(
        "Qwen3-30B-A3B, bf16, TP 4",
        "qwen3_moe",
        _qwen(256, 2, 2, 192, 4),
        _qwen(2048, 4, 8, 192, 28),
    ),
    "experts_235b": Setup(
        "Qwen3-235B, bf16, TP 8",
        "qwen3_moe",
        _qwen(512, 2, 2, 192, 8),
        _qwen(4096, 3, 8, 192, 16),
    ),
    "dense_fp8": replace(
        _DENSE,
        title="Qwen3-32B, from online FP8, TP 4",
        large=_DENSE.large | {"num_hidden_layers": 2},
        quantization=BLOCK_FP8,
    ),
    # At TP 8 a rank's 192 rows would cut a block.
    "experts_fp8": Setup(
        "Qwen3-235B, from online FP8, TP 4",
        "qwen3_moe",
        _qwen(256, 2, 2, 384, 4),
        _qwen(4096, 3, 16, 384, 16),
        BLOCK_FP8 | {"modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(3)]},
    ),
    "deepseek_fp8": _DEEPSEEK,
    "deepseek_own_fp8": replace(
        _DEEPSEEK, title="DeepSeek-V3, FP8 with the user's scales, TP 16", own_scales=True
    ),
    "gpt_oss_mxfp4": Setup(
        "gpt-oss-120b, MXFP4, TP 1", "gpt_oss", _gpt_oss(320, 4, 4), _gpt_oss(2880, 64, 8), MXFP4
    ),
    # At TP 16 a rank's 128 rows are too few for the kernel that SGLang chooses on a B200.
    "kimi_int4": Setup(
        "Kimi-K2, INT4, TP 8",
        "deepseek_v3",
        _deepseek(512, 2, 128, 256, 4, 1),
        _deepseek(7168, 8, 1536, 256, 32, 0),
        INT4,
    ),
    "experts_nvfp4": Setup(
        "Qwen3-235B, NVFP4, TP 4",
        "qwen3_moe",
        _qwen(512, 2, 2, 384, 4),
        _qwen(4096, 2, 16, 384, 40),
        NVFP4,
    ),
}

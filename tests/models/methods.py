"""Gives a tiny model an adapter of each method that PEFT has."""

import peft
import torch

from tests.trainers.models import tiny

TARGETS = {"target_modules": ["q_proj", "o_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
# What a method needs beside its targets, for matrices of 16 by 16.
SETTINGS = {
    "ADALORA": {"total_step": 10},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 8},
    "IA3": {"feedforward_modules": ["o_proj"]},
    "OFT": {"oft_block_size": 4},
    "POLY": {"task_type": "CAUSAL_LM"},
    "ROAD": {"group_size": 4},
    "VBLORA": {"vector_length": 4, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 8},
}
OTHERS = {
    "ADAPTION_PROMPT": {"task_type": "CAUSAL_LM", "adapter_len": 2, "adapter_layers": 1},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 9]},
}
# AdaMSS needs scikit-learn, and X-LoRA other adapters' folders.
NAMES = sorted({kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - {"ADAMSS", "XLORA"})


def config(method):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
    if issubclass(kind, peft.PromptLearningConfig):
        return kind(**PROMPT)
    rank = {"r": 2} if getattr(kind, "r", 0) else {}
    return kind(**OTHERS.get(method) or TARGETS | rank | SETTINGS.get(method, {}))


def adapted(method, seed):
    """The base is always the same, and `seed` starts the adapter."""
    base = tiny("llama")
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config(method)).eval()

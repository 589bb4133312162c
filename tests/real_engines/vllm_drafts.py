"""Checkpoints of draft models, each made from the shapes of its target's."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def _eagle(target, config):
    """It borrows the target's embeddings and head, and has neither in its checkpoint."""
    layer = _layer(target, 0, "layers.0.")
    del layer["layers.0.input_layernorm.weight"]
    width = config["hidden_size"]
    return layer | {"fc.weight": (width, 2 * width)}, config | {"num_hidden_layers": 1}


def _eagle3(target, config):
    """It has a head of its own, for a part of the vocabulary."""
    width, tokens = config["hidden_size"], 64
    shapes = {
        name: (shape[0], 2 * width)
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
        else shape
        for name, shape in _layer(target, 0, "midlayer.").items()
    }
    shapes |= {"midlayer.hidden_norm.weight": (width,), "norm.weight": (width,), "d2t": (tokens,)}
    shapes |= {"fc.weight": (width, 3 * width), "lm_head.weight": (tokens, width)}
    return shapes, config | {"num_hidden_layers": 1, "draft_vocab_size": tokens}


def _mtp(target, config):
    """It borrows them too, though its loader reads them."""
    width = config["hidden_size"]
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes = _layer(target, 1, "mtp.layers.0.") | {"mtp.fc.weight": (width, 2 * width)}
    shapes |= {f"mtp.{norm}.weight": (width,) for norm in norms}
    shapes |= {name: target[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    return shapes, config | {"num_nextn_predict_layers": 1}


def _layer(shapes, index, prefix):
    old = f"model.layers.{index}."
    return {name.replace(old, prefix): shape for name, shape in shapes.items() if old in name}


# By vLLM's name for the method: the target's architecture, and the draft's shapes and config.
DRAFTS = {
    "eagle": ("llama", _eagle),
    "eagle3": ("llama", _eagle3),
    "mtp": ("qwen3_next", _mtp),
    "draft_model": ("qwen3", lambda shapes, config: (shapes, config)),
}


def save_draft(method, target, folder):
    """Returns its tensors, which are random."""
    shapes = {name: t.shape for name, t in load_file(f"{target}/model.safetensors").items()}
    config = json.loads(Path(target, "config.json").read_text())
    shapes, config = DRAFTS[method][1](shapes, config)
    tensors = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    if "d2t" in tensors:
        tensors["d2t"] = torch.randint(100, shapes["d2t"])
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors

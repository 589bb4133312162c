"""Checkpoints of draft models, made from their target's."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def eagle(config, target):
    """It has embeddings, which SGLang replaces with the target's, and no head."""
    hidden = config["hidden_size"]
    shapes = {
        name.removeprefix("model."): tensor.shape
        for name, tensor in target.items()
        if name.startswith(("model.layers.0.", "model.embed")) and "input_layernorm" not in name
    }
    changes = {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    return changes, shapes | {"fc.weight": (hidden, 2 * hidden), "fc.bias": (hidden,)}


def mtp(config, target):
    """DeepSeek's layer after the last, with neither embeddings nor a head."""
    hidden, layer = config["hidden_size"], "model.layers.2."
    shapes = {
        name.replace("model.layers.1.", layer): tensor.shape
        for name, tensor in target.items()
        if name.startswith("model.layers.1.")
    }
    shapes |= {
        f"{layer}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")
    }
    shapes[f"{layer}eh_proj.weight"] = (hidden, 2 * hidden)
    return {"num_nextn_predict_layers": 1}, shapes


class Draft:
    def __init__(self, kind, target):
        config = json.loads(Path(target, "config.json").read_text())
        changes, shapes = kind(config, load_file(f"{target}/model.safetensors"))
        self.config, self.target = config | changes, target
        self.tensors = {n: torch.empty(shape, dtype=torch.bfloat16) for n, shape in shapes.items()}

    def train(self, version):
        """Returns the folder that holds that version."""
        torch.manual_seed(version)
        for tensor in self.tensors.values():
            tensor.normal_(std=0.3)
        folder = Path(self.target, f"draft-{version}")
        folder.mkdir()
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        return str(folder)

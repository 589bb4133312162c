"""The checkpoints from which an engine of a set-up starts cold."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from kuberefit.trainer.formats import quantized
from tests.real_engines.setups import NVFP4

BLOCK = 128


class Checkpoints:
    """`quantize` is what the set-up's users give to Publisher."""

    def __init__(self, setup, model, folder):
        """NVFP4 takes some scales from a released checkpoint, which `model` becomes in `folder`."""
        self.setup = setup
        self.quantize = None if setup.own_scales else setup.quantization or None
        if setup.quantization == NVFP4:
            tensors = _named_as_saved(model)
            experts = [name.removesuffix("weight") for name in tensors if ".experts." in name]
            tensors |= {f"{name}input_scale": torch.tensor(0.25) for name in experts}
            self._write(model.config, quantized(tensors, NVFP4), folder)
            self.quantize = str(folder)

    def tensors(self, model):
        """Return the tensors of a quantised set-up's checkpoint."""
        tensors = _named_as_saved(model)
        if self.quantize:
            return quantized(tensors, self.quantize)
        return dict(pair for item in tensors.items() for pair in _with_own_scales(*item))

    def save(self, model, folder):
        if self.setup.quantization:
            self._write(model.config, self.tensors(model), folder)
        else:
            model.save_pretrained(folder)

    def _write(self, config, tensors, folder):
        Path(folder).mkdir(exist_ok=True)
        save_file({n: t.contiguous() for n, t in tensors.items()}, f"{folder}/model.safetensors")
        settings = config.to_diff_dict() | {"quantization_config": self.setup.quantization}
        Path(folder, "config.json").write_text(json.dumps(settings))


def _named_as_saved(model):
    model.config.architectures = [type(model).__name__]
    return revert_weight_conversion(model, model.state_dict())


def _with_own_scales(name, tensor):
    """Block FP8 as DeepSeek's checkpoints have it, where a block's maximum becomes 448."""
    if "_proj" not in name or not name.endswith(".weight"):
        return [(name, tensor)]
    rows, columns = tensor.shape
    padded = F.pad(tensor.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(padded.shape)[:rows, :columns]
    return [(name, codes.contiguous()), (f"{name}_scale_inv", scales[:, 0, :, 0].contiguous())]

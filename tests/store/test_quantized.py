"""A quantised version through the store, `export` and `push`, and the advice that leads to one."""

import ast
import json
import re

import pytest
import safetensors.torch
import torch
import transformers

from kuberefit import UnsupportedReshard
from kuberefit.trainer.formats import quantization_of, quantized
from tests.real_engines.setups import BLOCK_FP8, INT4, NVFP4
from tests.refit.rig import WAIT, eventually
from tests.store.rig import RunningStore
from tests.store.test_checkpoints import export, follow, push

FORMATS = {
    "block FP8": BLOCK_FP8,
    "MXFP8": {"quant_method": "mxfp8"},
    "MXFP4": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "all": {
                "targets": ["Linear"],
                "weights": {"type": "float", "num_bits": 4, "group_size": 32},
            }
        },
    },
    "NVFP4": NVFP4,
    "INT4": INT4 | {"ignore": ["lm_head"]},
}


def llama(seed, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def save_quantised(folder, settings):
    """As ModelOpt's older releases do, NVFP4 has its settings in a file of their own."""
    model = llama(0)
    model.save_pretrained(folder)
    tensors = model.state_dict()
    if settings is NVFP4:
        mlp = [name.removesuffix("weight") for name in tensors if ".mlp." in name]
        tensors |= {f"{module}input_scale": torch.tensor(0.5) for module in mlp}
        section = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": NVFP4["ignore"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    safetensors.torch.save_file(quantized(tensors, settings), folder / "model.safetensors")
    return folder


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def bits(tensors):
    return {
        name: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).tolist())
        for name, each in tensors.items()
    }


def engine_on(folder):
    """A module that holds a checkpoint's tensors as they are, and knows where it came from."""
    model = torch.nn.Module()
    for name, tensor in tensors_in(folder).items():
        *path, key = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(key, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    model.config = transformers.AutoConfig.from_pretrained(folder)
    return model


def advice_for(job, model, trained):
    """Return the value of `quantize=` that the refusal of an unquantised version names."""
    before, receiver = bits(model.state_dict()), job.receiver(model, transport="auto")
    with job.publisher(trained, transport="auto") as publisher:
        publisher.publish(1)
        with pytest.raises(UnsupportedReshard, match=r"^The engine is quantised") as refusal:
            receiver.update(1, WAIT)
    assert bits(model.state_dict()) == before
    return receiver, ast.literal_eval(re.search(r'quantize=(".*?"|{.*})', str(refusal.value))[1])


@pytest.mark.parametrize("settings", FORMATS.values(), ids=FORMATS)
def test_the_advice_works_and_the_export_has_the_engines_bits(job, tmp_path, settings):
    base, trained = save_quantised(tmp_path / "base", settings), llama(1, torch.float32)
    receiver, argument = advice_for(job, model := engine_on(base), trained)
    assert argument == str(base)

    RunningStore(job, tmp_path / "store")
    publisher = job.publisher(trained, transport="auto", dtype=torch.bfloat16, quantize=argument)
    for version in (2, 3):
        trained.model.layers[0].mlp.up_proj.weight.data[version, :8] *= -1
        publisher.publish(version)
        receiver.update(version, WAIT)
        eventually(lambda: receiver.revision in job.client.status().stored_revisions)
    out = export(tmp_path / "store", tmp_path / "out")

    assert bits(tensors_in(out)) == bits(model.state_dict()) != bits(tensors_in(base))
    assert quantization_of(str(out))["quant_method"] == settings["quant_method"]
    assert (out / "hf_quant_config.json").exists() == (settings is NVFP4)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"


def test_the_advice_is_the_config_where_the_checkpoint_itself_is_not_quantised(job, tmp_path):
    model = engine_on(save_quantised(tmp_path / "base", BLOCK_FP8))
    llama(0).save_pretrained(tmp_path / "base")
    receiver, argument = advice_for(job, model, trained := llama(1))
    job.publisher(trained, transport="auto", quantize=argument).publish(2)
    receiver.update(2, WAIT)
    assert bits(model.state_dict()) == bits(quantized(trained.state_dict(), BLOCK_FP8))


@pytest.mark.parametrize("name", ["block FP8", "NVFP4", "INT4"])
def test_a_quantised_checkpoint_is_pushed_and_exported_as_it_is(job, tmp_path, name):
    base = save_quantised(tmp_path / "base", FORMATS[name])
    model = engine_on(base)
    for parameter in model.parameters():
        parameter.data.reshape(-1).view(torch.uint8).zero_()
    RunningStore(job, tmp_path / "store")
    follow(job, model)

    push(job, base)
    out = export(tmp_path / "store", tmp_path / "out")

    assert bits(tensors_in(out)) == bits(model.state_dict()) == bits(tensors_in(base))
    assert quantization_of(str(out)) == quantization_of(str(base))


def test_scales_do_not_decide_the_dtype_of_an_export(job, tmp_path):
    def convert(tensors):
        return {name: each.bfloat16() for name, each in tensors.items()}

    RunningStore(job, tmp_path / "store")
    trained = llama(0, torch.float32)
    job.publisher(trained, transport="auto", convert=convert, quantize=BLOCK_FP8).publish(1)
    eventually(lambda: job.client.status().stored_revisions)
    out = export(tmp_path / "store", tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"

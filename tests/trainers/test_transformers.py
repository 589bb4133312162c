import pytest
from peft import LoraConfig, get_peft_model

from kuberefit import UnsupportedReshard
from kuberefit.trainers import huggingface
from kuberefit.trainers.source import Source
from tests.trainers.models import checkpoint, tiny
from tests.trainers.whole import assert_same, put_together, rows


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_a_model_is_published_as_its_checkpoint(kind, tmp_path):
    model = tiny(kind)
    assert_same(put_together([Source(model).read()]), checkpoint(model, tmp_path))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_fused_experts_come_apart_however_they_are_sharded(dim, tmp_path):
    model = tiny("mixtral")
    helds = []
    for rank in range(3):
        shards = {n: rows(t, rank, 3, dim % t.ndim) for n, t in model.state_dict().items()}
        helds.append(Source(shards, convert=huggingface.converter(model)).read())
    assert_same(put_together(helds), checkpoint(model, tmp_path))


def lora():
    adapter = LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    model = get_peft_model(tiny("llama"), adapter)
    model.base_model.model.lm_head.modules_to_save["default"].weight.data += 1
    return model


def test_a_lora_adapter_is_published_only_while_it_is_merged():
    model = lora()
    source = Source(model)
    for _ in range(2):
        with pytest.raises(UnsupportedReshard, match=r"q_proj\.lora_A.*merge_adapter"):
            source.read()
        model.merge_adapter()
        merged = put_together([source.read()])
        model.unmerge_adapter()
    assert_same(merged, model.merge_and_unload().state_dict())


def test_convert_cannot_drop_an_adapter_silently():
    def convert(tensors):
        return {n.replace("base_layer.", ""): t for n, t in tensors.items() if "lora" not in n}

    with pytest.raises(UnsupportedReshard, match="unmerged LoRA"):
        Source(lora(), convert=convert).read()

import pytest
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from kuberefit import Publisher, Receiver
from kuberefit.trainer.sources import pretrained
from kuberefit.trainer.sources.source import Source
from tests.trainers import adapters, layouts
from tests.trainers.models import SIZES, checkpoint, tiny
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
        helds.append(Source(shards, convert=pretrained.converter(model)).read())
    assert_same(put_together(helds), checkpoint(model, tmp_path))


def test_a_model_that_fsdp2_has_given_another_class_is_published_as_its_checkpoint(ranks, tmp_path):
    helds = ranks.call(layouts.read, adapters.experts_under_fsdp2)
    assert_same(put_together(helds), checkpoint(tiny("mixtral"), tmp_path))


def test_a_tied_vision_model_that_was_loaded_reaches_one_built_from_its_config(address, tmp_path):
    text = {name: SIZES[name] for name in SIZES if not name.endswith("_id")}
    vision = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 16}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    trainer = Gemma3ForConditionalGeneration.from_pretrained(tmp_path)
    engine = Gemma3ForConditionalGeneration(config)
    with (
        Publisher(trainer, rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        for version in (1, 2):
            for tensor in trainer.state_dict().values():
                tensor.normal_()
            publisher.publish(version)
            receiver.update(version, 120)
            assert_same(engine.state_dict(), trainer.state_dict())

"""A trainer sends what an export needs beside the weights."""

import json

import transformers
from huggingface_hub import constants

from kuberefit.trainer.sources.pretrained import saved_files
from tests.trainers.models import tiny

COMMIT = "0" * 40


def test_the_tokenizer_comes_from_the_models_folder_and_the_generation_config_from_it(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "optimizer.pt").write_text("")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    model.generation_config.eos_token_id = [1, 7]
    files = saved_files(model)
    assert files.keys() == {"tokenizer.json", "generation_config.json"}
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [1, 7]


def test_the_tokenizer_of_a_hub_name_comes_from_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, model = tmp_path / "models--team--tiny", tiny("llama")
    model.save_pretrained(cached / "snapshots" / COMMIT)
    (cached / "snapshots" / COMMIT / "tokenizer.json").write_text("{}")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    model.config.name_or_path = "team/tiny"
    assert saved_files(model)["tokenizer.json"] == b"{}"

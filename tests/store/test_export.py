"""An export loads and generates as the model that it came from."""

import json

import pytest
import tokenizers
import torch
import transformers

from kuberefit import RefitError
from kuberefit.store.checkpoints import MAX_SIDE_BYTES
from kuberefit.store.configs import small_files
from kuberefit.tiles.catalog import Catalog, TensorSpec
from tests.refit.rig import eventually
from tests.store.rig import RunningStore
from tests.store.test_checkpoints import command, equal, export, follow, language_model, push

load = transformers.AutoModelForCausalLM.from_pretrained


def exported(job, tmp_path, model, **options):
    RunningStore(job, tmp_path / "store")
    job.publisher(model, transport="auto", **options).publish(1)
    eventually(lambda: job.client.status().stored_revisions)
    return export(tmp_path / "store", tmp_path / "out")


def test_a_vocabulary_that_was_sent_without_its_padding_loads(job, tmp_path):
    trained = language_model("experts")
    loaded = load(exported(job, tmp_path, trained, vocab_size=37))
    assert torch.equal(loaded.lm_head.weight, trained.lm_head.weight[:37])


def test_tensors_that_convert_has_cast_load_in_that_dtype(job, tmp_path):
    def convert(tensors):
        return {name: each.to(torch.float16) for name, each in tensors.items()}

    trained = language_model(dtype=torch.float32)
    loaded = load(exported(job, tmp_path, trained, convert=convert))
    assert loaded.dtype == torch.float16 and equal(loaded, trained.half())


@pytest.mark.parametrize("step", [0, 1])
def test_a_head_is_untied_in_the_config_if_it_has_moved_from_the_embedding(job, tmp_path, step):
    trained = language_model()
    trained.lm_head.weight = torch.nn.Parameter(trained.lm_head.weight.detach() + step)
    out = exported(job, tmp_path, trained)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (not step)
    assert equal(load(out), trained)


@pytest.mark.parametrize("source", ["push", "trainer"])
def test_the_stop_tokens_and_the_tokenizer_come_along(job, tmp_path, source):
    model, words = language_model(), tokenizers.models.WordLevel({"?": 0, "yes": 1}, "?")
    model.generation_config.eos_token_id = [2, 11]
    model.save_pretrained(tmp_path / "in")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tools": "yes"}
    tokenizer.save_pretrained(tmp_path / "in")
    if source == "trainer":
        out = exported(job, tmp_path, load(tmp_path / "in"))
    else:
        RunningStore(job, tmp_path / "store")
        follow(job, language_model(seed=1))
        push(job, tmp_path / "in")
        out = export(tmp_path / "store", tmp_path / "out")
    assert load(out).generation_config.eos_token_id == [2, 11]
    found = transformers.AutoTokenizer.from_pretrained(out)
    assert found.encode("yes") == [1] and found.chat_template == tokenizer.chat_template

    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/additional_chat_templates").symlink_to(tmp_path)
    with pytest.raises(RefitError, match="is a link"):
        export(tmp_path / "store", tmp_path / "linked")


def test_a_tokenizer_past_the_limit_stops_no_run_and_export_says_that_it_is_missing(job, tmp_path):
    (model := language_model()).generation_config.eos_token_id = [2, 11]
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in/tokenizer_config.json").write_text("{}")
    with (tmp_path / "in/tokenizer.json").open("wb") as file:
        file.truncate(MAX_SIDE_BYTES + 1)
    out = exported(job, tmp_path, load(tmp_path / "in"))
    assert equal(load(out), model) and load(out).generation_config.eos_token_id == [2, 11]
    status, said, _ = command("export", tmp_path / "store", out := tmp_path / "again")
    # With a part of its files, transformers would make an empty tokenizer.
    assert status == 0 and "No tokenizer came with it" in said and not any(out.glob("tokenizer*"))


def test_no_name_of_a_file_leaves_the_folder_or_takes_the_place_of_the_weights():
    names = ["../up", "/root", "a/b", "additional_chat_templates/../../up", "..", "", "a\0", "a\n"]
    names += ["model.safetensors", "model.safetensors.index.json", "config.json", "x" * 300]
    catalog = Catalog({}, files=dict.fromkeys([*names, "vocab.txt"], b""))
    assert list(small_files(catalog, bytes)) == ["vocab.txt"]


def config_for(config, **tensors):
    specs = {f"{name}.weight": TensorSpec(*spec) for name, spec in tensors.items()}
    return json.loads(small_files(Catalog(specs, config=json.dumps(config)), bytes)["config.json"])


def test_a_config_that_loads_as_it_is_stays_as_it_is():
    config = {"vocab_size": 8, "torch_dtype": "bfloat16", "quantization_config": {"bits": 8}}
    tables = {"embed_tokens": ("bfloat16", (16, 2)), "scales": ("float32", (99,))}
    assert config_for(config, **tables) == config


def test_the_language_model_within_a_config_is_fitted_too():
    config = {"dtype": "float32", "text_config": {"vocab_size": 8, "dtype": "float32"}}
    fitted = config_for(config, embed_tokens=("bfloat16", (5, 2)))
    assert fitted == {"dtype": "bfloat16", "text_config": {"vocab_size": 5, "dtype": "bfloat16"}}

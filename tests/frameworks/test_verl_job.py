"""A whole training job of verl's, from its own command line, with separate rollouts."""

import json
import os
import shutil
import subprocess

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.frameworks.ranks import VOCABULARY
from tests.frameworks.test_verl import ENVIRONMENT
from tests.frameworks.verl_settings import job_settings
from tests.real_engines import ranks


@pytest.mark.timeout(1200)
def test_three_steps_of_grpo_refit_the_rollouts(checkpoint, tmp_path):
    model, prompts, log = tmp_path / "model", tmp_path / "prompts.jsonl", tmp_path / "log.jsonl"
    shutil.copytree(checkpoint, model)
    # verl wants two of Qwen's own tokens.
    names = ["0", "\n", "<|im_end|>", *map(str, range(3, VOCABULARY))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokens = {"pad_token": "0", "eos_token": "<|im_end|>", "split_special_tokens": True}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **tokens)
    tokenizer.save_pretrained(model)
    row = {"prompt": [{"role": "user", "content": "3 4"}], "data_source": "numbers"}
    prompts.write_text(16 * (json.dumps(row | {"reward_model": {"ground_truth": ""}}) + "\n"))

    command = [
        ranks.ROOT / ".tools/verl/bin/python",
        "-m",
        "verl.experimental.one_step_off_policy.main_ppo",
    ]
    # Ray wants a name for each of its GPUs.
    own = {"CUDA_VISIBLE_DEVICES": "10,11,12", "VERL_FILE_LOGGER_PATH": str(log)}
    environment = os.environ | ranks.ENVIRONMENT | ENVIRONMENT | own
    subprocess.run(
        [*command, *job_settings(model, prompts)], env=environment, cwd=tmp_path, check=True
    )

    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    assert [step["training/global_step"] for step in steps] == [1, 2, 3]
    assert all(step["actor/grad_norm"] > 0 for step in steps)
    # verl syncs before each step's training, so the first has nothing new.
    assert [step["kuberefit/wire_bytes"] > 0 for step in steps] == [False, True, True]

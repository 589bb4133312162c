"""Runs a training script with TRL's defaults changed to a CPU, a tiny model and a free port."""

import runpy
import sys
import time
from functools import partial
from pathlib import Path

import trl

from tests.frameworks.trl_trainer import tokenizer

port, script = sys.argv[1:]
tokenizer().save_pretrained(next(Path().glob("Qwen/*")))
trl.GRPOConfig = partial(
    trl.GRPOConfig,
    use_cpu=True,
    bf16=False,
    vllm_server_host="127.0.0.1",
    vllm_server_port=int(port),
    max_completion_length=4,
    learning_rate=1e-2,
    report_to="none",
)
# The test first wants the server's answer on its checkpoint.
while not Path("go").exists():
    time.sleep(0.1)
runpy.run_path(script, run_name="__main__")

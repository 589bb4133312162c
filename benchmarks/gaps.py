"""The longest gap between a rollout's tokens while a real `vllm serve` takes a version, under load.

Unlike a pause, the gap includes computing the KV cache again. An aborted rollout is sent again with
the tokens that it has, as RL frameworks do.
"""

import json
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.figures import Figure, Findings
from kuberefit import Publisher
from kuberefit.v1.fleet_pb2 import Policy
from tests.real_engines.architectures import CONFIGS
from tests.real_engines.job import Job, eventually, new_job
from tests.real_engines.ranks import python, release
from tests.real_engines.vllm_server import Vllm

ROLLOUTS, PROMPT_TOKENS, NEW_TOKENS = 4, 400, 48
# The install begins when every rollout has so many tokens. The gaps before that are of its prompt.
HEAD_START = 4
CHANGED_SHARE = 0.005
MOST_ROUNDS = 3
# 63 MB in bf16.
MODEL = CONFIGS["qwen3"] | {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "head_dim": 128,
}
FLAGS = "--tensor-parallel-size=1", f"--kv-cache-memory-bytes={1 << 27}"
NO_INSTALL, RELOAD = "no install", "vLLM's reload from disk"


def _roll_out(server: Vllm, times: list[float]) -> None:
    """Generate from a prompt of its own, and note when each token arrives."""
    tokens = [random.randrange(3, MODEL["vocab_size"]) for _ in range(PROMPT_TOKENS)]
    while left := PROMPT_TOKENS + NEW_TOKENS - len(tokens):
        body = {"prompt": tokens, "max_tokens": left, "ignore_eos": True, "temperature": 0}
        request = Request(
            f"http://127.0.0.1:{server.port}/v1/completions",
            json.dumps(body | {"stream": True, "return_token_ids": True}).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=240) as events:
                for line in (line for line in events if line.startswith(b"data: {")):
                    for choice in json.loads(line[6:]).get("choices", ()):
                        tokens += choice["token_ids"] or ()
                        times += [time.monotonic()] * len(choice["token_ids"] or ())
        except HTTPError as error:
            if error.code != 503:
                raise
        time.sleep(0.01)


def _under_load(server: Vllm, install: Callable[[], object]) -> tuple[float, float]:
    """Return the longest gap of any rollout, and the seconds that `install` took."""
    rollouts: list[list[float]] = [[] for _ in range(ROLLOUTS)]
    with ThreadPoolExecutor(ROLLOUTS) as pool:
        running = [pool.submit(_roll_out, server, times) for times in rollouts]
        eventually(lambda: min(map(len, rollouts)) >= HEAD_START)
        began = time.monotonic()
        install()
        seconds = time.monotonic() - began
    for each in running:
        each.result()
    if min(times[-1] for times in rollouts) < began:
        raise RuntimeError("A rollout ended before the install began.")
    gaps = (b - a for times in rollouts for a, b in pairwise(times) if b > began)
    return max(gaps), seconds


def _install(job: Job, in_flight: str) -> None:
    job.connection.set_policy(Policy(engine="vllm", in_flight=in_flight))
    job.wait_until("serving", job.version)


def _reload(server: Vllm, folder: str) -> None:
    server.call("/pause?mode=keep")
    server.call("/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
    server.call("/resume")


@torch.no_grad()
def _stage_a_step(job: Job, model: torch.nn.Module, publisher: Publisher) -> None:
    job.connection.set_policy(Policy(engine="vllm", manual_install=True))
    for tensor in model.parameters():
        count = round(tensor.numel() * CHANGED_SHARE)
        tensor.view(-1)[torch.randint(tensor.numel(), (count,))] *= -1
    job.version += 1
    publisher.publish(job.version)
    job.wait_until("staged", job.version)


def tokens(rounds: int, progress: Callable[[str], None]) -> Findings:
    if not os.path.exists(python("vllm")):
        raise RuntimeError(f"This row needs vLLM. Run make .tools/vllm-{release('vllm')}/.ready")
    config = AutoConfig.for_model("qwen3", **MODEL)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rounds, samples = min(rounds, MOST_ROUNDS), {}
    with new_job() as job, Publisher(model, rendezvous=job.address) as publisher:
        model.save_pretrained(folder := str(job.folder / "checkpoint"))
        with Vllm(folder, job, flags=FLAGS, dummy=False) as server:
            server.wait_until_up()
            # The first install is whole, and the second has new tiles.
            for _ in range(3):
                _stage_a_step(job, model, publisher)
                _install(job, "Keep")
            samples[NO_INSTALL] = [_under_load(server, bool) for _ in range(rounds)]
            for in_flight in ("Keep", "Wait", "Abort", "Continue"):
                progress(name := f"inFlight: {in_flight}")
                samples[name] = []
                for _ in range(rounds):
                    _stage_a_step(job, model, publisher)
                    samples[name].append(_under_load(server, partial(_install, job, in_flight)))
            progress(RELOAD)
            job.connection.set_policy(Policy(engine="vllm", manual_install=True))
            reload = partial(_reload, server, folder)
            samples[RELOAD] = [_under_load(server, reload) for _ in range(rounds)]
    gaps = {name: median(gap for gap, _ in taken) * 1000 for name, taken in samples.items()}
    waited = median(seconds for _, seconds in samples["inFlight: Wait"]) * 1000
    figures = [Figure(f"Longest gap between tokens, {name}", ms, "ms") for name, ms in gaps.items()]
    figures.append(Figure("New requests are kept out, inFlight: Wait", waited, "ms"))
    ratio = gaps["inFlight: Continue"] / gaps[RELOAD]
    figures.append(Figure("Longest gap between tokens, inFlight: Continue", ratio, "x the reload"))
    return Findings(figures, {"gap_and_install_seconds": samples})

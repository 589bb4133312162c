import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import mean

import pytest

import kuberefit
from tests.frameworks.ranks import TrainerRanks
from tests.real_engines.following import in_job
from tests.real_engines.ranks import ROOT
from tests.real_engines.vllm_server import PlainVllm

pytestmark = pytest.mark.timeout(1200)

STEPS, ASYNC_STEPS = 8, 20


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    python = ROOT / ".tools/trl/bin/python"
    with TrainerRanks(python, "trl_trainer", tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def learns(ranks, checkpoint, server, *, options=None, **settings):
    """Each step has the same prompt and seed, so the reward moves only if the weights get there."""
    options = {"rendezvous": server.rendezvous, **(options or {})}
    ranks.build("GRPO", checkpoint, server.url, options, max_steps=STEPS, **settings)
    steps = ranks.train()[0]
    rewards = [step["reward"] for step in steps]
    gap = max(step["sampling/sampling_logp_difference/mean"] for step in steps)
    print(f"Rewards: {[round(reward, 2) for reward in rewards]}. Gap of log-probs: {gap:.4f}.")
    assert rewards[-1] > rewards[0] + 0.2
    assert gap < 0.05
    return steps


def status(server):
    with kuberefit.Client(server.rendezvous) as client:
        return client.status()


def test_grpo_learns_and_sends_its_fp32_weights_as_bf16(ranks, checkpoint, plain):
    steps = learns(ranks, checkpoint, plain, learning_rate=1e-3)
    (replica,) = status(plain).replicas
    # The last step's weights generate nothing.
    assert replica.version == STEPS - 1
    assert steps[-1]["kuberefit/wire_bytes"] == replica.last_refit.wire_bytes
    for figure in ("sync_seconds", "trainer_wait_seconds", "pause_seconds", "changed_share"):
        assert steps[0][f"kuberefit/{figure}"] > 0
    assert replica.last_refit.needed_bytes < Path(checkpoint, "model.safetensors").stat().st_size


def test_grpo_with_a_lag_in_a_manual_install_ends_with_its_last_version(ranks, checkpoint, plain):
    options = {"rendezvous": plain.rendezvous, "max_lag": 1}
    ranks.build("GRPO", checkpoint, plain.url, options, max_steps=3)
    assert [step["kuberefit/lag"] for step in ranks.train()[0]] == [0, 1, 1]
    assert plain.label() == "2"


def test_grpo_learns_with_lora_merged(ranks, checkpoint, plain):
    learns(ranks, checkpoint, plain, lora=True, learning_rate=3e-3)


def test_grpo_learns_with_lora_sent_alone_and_the_base_stays(ranks, checkpoint, with_lora):
    options = {"name": "policy", "adapter": "default"}
    learns(ranks, checkpoint, with_lora, options=options, lora=True, learning_rate=3e-3)
    job = status(with_lora)
    assert (job.version, job.weight_sets["policy"].version) == (None, STEPS - 1)
    assert with_lora.digests() == with_lora.cold


@pytest.mark.parametrize("server", ["plain", "manual", "automatic"], indirect=True)
def test_rloo_trains_and_a_new_trainer_syncs_its_first_step_twice(ranks, checkpoint, server):
    options = {"rendezvous": server.rendezvous}
    ranks.build("RLOO", checkpoint, server.url, options, max_steps=2, learning_rate=1e-3)
    ranks.train()
    assert server.digests() != server.cold
    ranks.build("RLOO", checkpoint, server.url, options)
    for version in ("1", "2"):
        ranks.sync()
        assert (server.digests(), server.label()) == (server.cold, version)


def test_after_a_resume_the_label_is_still_the_step(ranks, checkpoint, plain):
    options = {"rendezvous": plain.rendezvous}
    ranks.build("GRPO", checkpoint, plain.url, options, max_steps=2, save_strategy="steps")
    ranks.train()
    saved = ranks.last_checkpoint()[0]
    ranks.build("GRPO", checkpoint, plain.url, options, max_steps=3)
    ranks.train(saved)
    assert plain.label() == "2"
    runs = set()
    for _ in range(2):
        ranks.sync()
        assert plain.label() == "3"
        runs.add(status(plain).run)
    assert len(runs) == 2


def learns_asynchronously(ranks, checkpoint, url, options, **settings):
    settings |= {"max_steps": ASYNC_STEPS, "max_staleness": 2, "token_budget": 32}
    ranks.build_async(checkpoint, url, options, **settings)
    steps = ranks.train()[0]
    rewards = [step["reward"] for step in steps]
    print(f"Rewards: {[round(reward, 2) for reward in rewards]}. The last step: {steps[-1]}")
    assert mean(rewards[-8:]) > mean(rewards[:2]) + 0.15
    assert max(step["kuberefit/lag"] for step in steps) == 1


def test_async_grpo_learns_within_its_lag_on_a_server_with_no_flag(ranks, checkpoint):
    flags = ["--max-num-seqs=16", "--logprobs-mode=processed_logprobs"]
    with (
        kuberefit.Rendezvous() as job,
        PlainVllm(checkpoint, in_job(job.address), None, flags) as server,
        kuberefit.Client(job.address) as client,
    ):
        server.wait_until_up()
        url, options = f"http://127.0.0.1:{server.port}", {"rendezvous": job.address}
        # With a temperature, TRL's rollout worker asks for the server's settings.
        learns_asynchronously(ranks, checkpoint, url, options, learning_rate=1e-3, temperature=0.9)
        assert [replica.version for replica in client.status().replicas] == [ASYNC_STEPS]


def test_async_grpo_learns_with_lora_sent_alone_in_a_manual_install(ranks, checkpoint, with_lora):
    options = {"rendezvous": with_lora.rendezvous, "name": "policy", "adapter": "default"}
    learns_asynchronously(ranks, checkpoint, with_lora.url, options, lora=True, learning_rate=3e-3)
    assert with_lora.digests() == with_lora.cold


def test_an_async_lag_past_the_staleness_is_refused(ranks, checkpoint):
    errors = ranks.error_of("build_async", checkpoint, "http://127.0.0.1:1", {"max_lag": 9})
    assert all("max_lag=9 is over max_staleness=4" in error for error in errors)


def test_a_trainer_outlasts_the_restart_of_a_server_with_no_flag(ranks, checkpoint):
    def start(port=None):
        flags = ["--max-num-seqs=16", "--logprobs-mode=processed_logprobs"]
        return PlainVllm(checkpoint, in_job(job.address), port, flags)

    with kuberefit.Rendezvous() as job:
        with start() as first:
            first.wait_until_up()
            url, options = f"http://127.0.0.1:{first.port}", {"rendezvous": job.address}
            ranks.build("GRPO", checkpoint, url, options, lora=True, max_steps=2)
        with start(first.port):
            steps = ranks.train()[0]
    assert [step["sampling/sampling_logp_difference/mean"] < 0.05 for step in steps] == [True] * 2


def test_a_failed_install_is_raised_on_every_rank_and_the_next_resumes(ranks, checkpoint, plain):
    ranks.build("GRPO", checkpoint, plain.url, {"rendezvous": plain.rendezvous})
    plain.call("/collective_rpc", method="break_next_install", args=["0"])
    for error in ranks.error_of("sync"):
        assert error.startswith("InstallFailed") and "The test broke this install" in error
    assert plain.call("/is_paused", "GET")["is_paused"]
    ranks.sync()
    assert plain.digests() == plain.cold
    assert not plain.call("/is_paused", "GET")["is_paused"]


def test_colocate_mode_is_refused_on_every_rank(ranks, checkpoint):
    errors = ranks.error_of("build", "GRPO", checkpoint, None, {}, vllm_mode="colocate")
    assert all('Set vllm_mode="server"' in error for error in errors)


@contextmanager
def front(config):
    """The routes that building a trainer needs. The server is another program's, in dev mode."""
    routes = {"/health": {}, "/v1/models": {"data": [{"id": "model"}]}}
    routes["/server_info?config_format=json"] = {"vllm_config": config}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in routes else 403)
            self.end_headers()
            self.wfile.write(json.dumps(routes.get(self.path)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("backend", "says"), [("nccl", "--weight-transfer-config"), ("kuberefit", "needs its base")]
)
def test_a_server_with_the_wrong_flags_is_refused_on_every_rank(ranks, checkpoint, backend, says):
    config = {
        "weight_transfer_config": {"backend": backend},
        "load_config": {"load_format": "dummy"},
    }
    with kuberefit.Rendezvous() as job, front(config) as url:
        options = {"rendezvous": job.address, "name": "policy", "adapter": "default"}
        errors = ranks.error_of("build", "GRPO", checkpoint, url, options, lora=True)
    assert all(error.startswith("RefitError") and says in error for error in errors)

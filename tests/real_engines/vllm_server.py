"""`vllm serve` at TP 2, and a client of it."""

from tests.real_engines.ranks import python
from tests.real_engines.server import PROMPT, Answer, Server


class Vllm(Server):
    name = "vllm"
    command = (python("vllm").removesuffix("python") + "vllm", "serve")
    environment = {"VLLM_SERVER_DEV_MODE": "1"}  # noqa: RUF012
    refit_flags = (
        '--weight-transfer-config={"backend": "kuberefit"}',
        "--middleware=kuberefit.engines.middleware.PrivateDevRoutes",
    )
    status_route, flush_route = "/weight_info", "/reset_prefix_cache"

    def flags(self, folder):
        return [
            folder,
            "--tensor-parallel-size=2",
            "--skip-tokenizer-init",
            "--enforce-eager",
            "--max-model-len=512",
            "--max-num-seqs=4",
            f"--kv-cache-memory-bytes={1 << 25}",
            "--worker-cls=tests.real_engines.vllm_kernels.Worker",
            '--compilation-config={"custom_ops": ["none"]}',
            "--return-tokens-as-token-ids",
        ]

    def generate(self, length=12):
        (choice,) = self.call(
            "/v1/completions",
            prompt=PROMPT,
            max_tokens=length,
            temperature=0,
            ignore_eos=True,
            logprobs=0,
            return_token_ids=True,
        )["choices"]
        logprobs = (choice["logprobs"] or {}).get("token_logprobs")
        return Answer(choice["token_ids"], logprobs, choice["finish_reason"])

    def sleep(self):
        self.call("/sleep?level=2")
        self.call("/weight_checker", action="reset")  # A CPU's sleep discards nothing.

    def wake(self):
        self.call("/wake_up")

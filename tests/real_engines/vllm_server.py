"""`vllm serve` at TP 2, and a client of it."""

from tests.real_engines.ranks import python, release
from tests.real_engines.server import Answer, Server

RELEASE = tuple(map(int, release("vllm").split(".")[:2]))


class Vllm(Server):
    """It has the flag and the routes for manual installs, through which tests look at it."""

    name = "vllm"
    command = (python("vllm").removesuffix("python") + "vllm", "serve")
    environment = {"VLLM_SERVER_DEV_MODE": "1"}  # noqa: RUF012
    refit_flags = ('--weight-transfer-config={"backend": "kuberefit"}',)
    status_route, flush_route = "/is_sleeping", "/reset_prefix_cache"
    in_place = says_why = RELEASE >= (0, 35)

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
            "--enable-prompt-tokens-details",
        ]

    def generate(self, length=12, **fields):
        (choice,) = self.call(
            "/v1/completions",
            prompt=self.prompt,
            max_tokens=length,
            temperature=0,
            ignore_eos=True,
            logprobs=0,
            return_token_ids=True,
            **fields,
        )["choices"]
        logprobs = (choice["logprobs"] or {}).get("token_logprobs")
        return Answer(choice["token_ids"], logprobs, choice["finish_reason"])

    def spans(self, length, model):
        fields = {"max_tokens": length, "ignore_eos": True, "return_weight_versions": True}
        answer = self.call("/v1/completions", prompt=self.prompt, model=model, **fields)
        return answer["choices"][0]["weight_versions"]

    def label(self):
        if RELEASE < (0, 27):  # It has none, so the ranks are asked.
            return self.call("/collective_rpc", method="installed_version")["results"][0]
        return self.call("/weight_info", "GET")["weight_version"]

    def sleep(self):
        self.call("/sleep?level=2")

    def wake(self):
        self.call("/wake_up")


class PlainVllm(Vllm):
    """With no flag of ours and no dev mode."""

    environment, refit_flags, status_route = {}, (), "/v1/models"
    control_routes = (
        *(("POST", f"/{route}") for route in ("pause", "resume", "sleep", "collective_rpc")),
        *(("POST", f"/{step}_weight_update") for step in ("start", "finish")),
        ("POST", "/update_weights"),
        ("POST", "/reset_prefix_cache"),
    )

    def flags(self, folder):
        # With no route to flush the cache, a second answer would round differently.
        return [*super().flags(folder), "--tensor-parallel-size=1", "--no-enable-prefix-caching"]

"""SGLang's server at TP 2, and a client of it."""

from tests.real_engines.ranks import NEWEST, python, release
from tests.real_engines.server import PROMPT, Answer, Server

IS_NEWEST = release("sglang") == NEWEST["sglang"]


class Sglang(Server):
    name = "sglang"
    command = (python("sglang"), "-m", "tests.real_engines.sglang_cpu")
    environment = {"SGLANG_ADMIN_API_KEY": "admin:key"}  # noqa: RUF012
    refit_flags = ("--custom-weight-loader=kuberefit", "--api-key=user/key")
    status_route = "/model_info"
    # It waits, since the scheduler holds a request for a moment after it has answered it.
    flush_route = "/flush_cache?timeout=60"

    def __init__(self, folder, job=None, port=None, flags=(), dummy=True):
        # On dummy weights the plugin must see to that itself.
        quick = [] if job and dummy else ["--skip-server-warmup"]
        if "--tp-size=1" in flags and not IS_NEWEST:  # It wants exactly one core for each TP rank.
            self.environment = self.environment | {"SGLANG_CPU_OMP_THREADS_BIND": "0"}
        super().__init__(folder, job, port, [*quick, *flags], dummy)

    def flags(self, folder):
        return [
            f"--model-path={folder}",
            # Only from 1.0 does the variable set it.
            *([] if IS_NEWEST else ["--admin-api-key=admin:key"]),
            "--tp-size=2",
            "--device=cpu",
            "--attention-backend=torch_native",
            "--skip-tokenizer-init",
            "--disable-overlap-schedule",
            "--max-total-tokens=2048",
            "--max-running-requests=4",
            "--sleep-on-idle",
        ]

    def generate(self, length=12, adapter=None):
        answer = self.call(
            "/generate",
            input_ids=PROMPT,
            sampling_params={"max_new_tokens": length, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
            lora_path=adapter,
        )
        info = answer["meta_info"]
        logprobs = [entry[0] for entry in info.get("output_token_logprobs", [])]
        return Answer(answer["output_ids"], logprobs, info["finish_reason"]["type"])

    def spans(self, length, adapter):
        options = {"max_new_tokens": length, "ignore_eos": True}
        answer = self.call(
            "/generate", input_ids=PROMPT, sampling_params=options, lora_path=adapter
        )
        return answer["meta_info"]["weight_versions"]

    def key(self, route):
        return "user/key" if route.startswith("/v1/") else super().key(route)

    def sleep(self):
        self.call(self.flush_route)  # Only an idle server goes to sleep.
        self.call("/release_memory_occupation")
        self.call("/weights_checker", action="reset_tensors")  # A CPU's sleep discards nothing.

    def wake(self):
        self.call("/resume_memory_occupation")


class PlainSglang(Sglang):
    """With no flag of ours and, where a release closes its routes without one, no key."""

    environment, refit_flags = {}, ()
    control_routes = tuple(
        ("POST", f"/{route}")
        for route in (
            *("pause_generation", "continue_generation", "release_memory_occupation"),
            *("update_weights_from_disk", "update_weights_from_tensor", "update_weight_version"),
            *("begin_weight_update", "plugin_weight_update", "end_weight_update"),
        )
        if IS_NEWEST
    )

    def flags(self, folder):
        return [*super().flags(folder), "--disable-radix-cache"]

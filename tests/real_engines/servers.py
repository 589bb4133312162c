"""The engines' own servers at TP 2, and a client of each."""

import json
import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from tests.real_engines.job import eventually, free_port
from tests.real_engines.ranks import ENVIRONMENT, python

# Longer than a block of the prefix cache, so that a stale block would change the answer.
PROMPT = [3 + 7 * i % 290 for i in range(150)]


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    finish: str


class Server:
    def __init__(self, folder, job=None, port=None):
        """With a job it starts on dummy weights and takes refits, else it loads the folder."""
        self.port = port or free_port()
        flags = self.flags(folder) + (["--load-format=dummy", *self.refit_flags] if job else [])
        self.process = subprocess.Popen(
            [*self.command, *flags, "--host=127.0.0.1", "--port", str(self.port)],
            env=os.environ | ENVIRONMENT | self.environment | (job.environment if job else {}),
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_until_up(self):
        def up():
            assert self.process.poll() is None, "The server ended."
            with suppress(URLError):
                return self.call(self.status_route, "GET")

        eventually(up, 600)

    def call(self, route, verb="POST", **body):
        request = Request(
            f"http://127.0.0.1:{self.port}{route}",
            json.dumps(body).encode() if verb == "POST" else None,
            {"Content-Type": "application/json", "Authorization": f"Bearer {self.key(route)}"},
        )
        with build_opener(ProxyHandler({})).open(request, timeout=240) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else None

    def key(self, route):
        return "user/key" if route in ("/generate", "/model_info") else "admin:key"

    def label(self):
        return self.call(self.status_route, "GET")["weight_version"]

    @contextmanager
    def traffic(self, length=12):
        """Two clients that never rest. Yields their answers, and their errors among them."""
        answers, stop = [], threading.Event()

        def client():
            while not stop.is_set():
                try:
                    answers.append(self.generate(length))
                except Exception as error:
                    answers.append(error)
                    stop.wait(0.1)

        clients = [threading.Thread(target=client) for _ in range(2)]
        for thread in clients:
            thread.start()
        try:
            eventually(lambda: answers)
            yield answers
        finally:
            stop.set()
            for thread in clients:
                thread.join()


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


class Sglang(Server):
    name = "sglang"
    command = (python("sglang"), "-m", "tests.real_engines.sglang_cpu")
    environment = {"SGLANG_ADMIN_API_KEY": "admin:key"}  # noqa: RUF012
    refit_flags = ("--custom-weight-loader=kuberefit", "--api-key=user/key")
    status_route, flush_route = "/model_info", "/flush_cache"

    def flags(self, folder):
        return [
            f"--model-path={folder}",
            "--tp-size=2",
            "--device=cpu",
            "--attention-backend=torch_native",
            "--skip-tokenizer-init",
            "--skip-server-warmup",
            "--disable-overlap-schedule",
            "--max-total-tokens=2048",
            "--sleep-on-idle",
        ]

    def generate(self, length=12):
        answer = self.call(
            "/generate",
            input_ids=PROMPT,
            sampling_params={"max_new_tokens": length, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
        )
        info = answer["meta_info"]
        logprobs = [entry[0] for entry in info.get("output_token_logprobs", [])]
        return Answer(answer["output_ids"], logprobs, info["finish_reason"]["type"])

    def sleep(self):
        self.call("/release_memory_occupation")
        self.call("/weights_checker", action="reset_tensors")  # A CPU's sleep discards nothing.

    def wake(self):
        self.call("/resume_memory_occupation")

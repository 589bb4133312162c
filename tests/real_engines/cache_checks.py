"""What each engine's own server must do with its KV cache across an install.

The server runs `RUNNING` requests at a time.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from typing import NamedTuple

from kuberefit.v1.fleet_pb2 import Policy
from tests.real_engines.job import eventually
from tests.real_engines.server import PROMPT

# The running requests are cut off long before they have this many tokens.
RUNNING, LONG = 4, 300


class Counted(NamedTuple):
    logprobs: list
    # How many of its prompt's tokens came from the cache.
    cached: int


class Meter:
    def __init__(self, server):
        self.server = server

    def stream(self):
        """Yield each part of a long request's answer. Closing it ends the request."""
        with closing(HTTPConnection("127.0.0.1", self.server.port, 240)) as connection:
            key = f"Bearer {self.server.key(self.route)}"
            headers = {"Content-Type": "application/json", "Authorization": key}
            body = self.body(LONG, PROMPT, None) | {"stream": True}
            connection.request("POST", self.route, json.dumps(body), headers)
            with connection.getresponse() as lines:
                yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))

    def ask(self, length=1, prompt=PROMPT, salt=None):
        return self.count(self.server.call(self.route, **self.body(length, prompt, salt)))


class VllmMeter(Meter):
    route = "/v1/completions"

    def body(self, length, prompt, salt):
        fixed = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return {"prompt": prompt, "max_tokens": length, "cache_salt": salt, **fixed}

    def count(self, answer):
        cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Counted(answer["choices"][0]["logprobs"]["token_logprobs"], cached)

    def tokens(self, parts):
        return [token for part in parts for token in part["choices"][0]["token_ids"]]

    def _metric(self, name):
        with closing(HTTPConnection("127.0.0.1", self.server.port, 60)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return float(re.search(rf"^vllm:{name}{{.* (\S+)$", text, re.M)[1])

    def waiting(self):
        return self._metric("num_requests_waiting")

    def restarts(self, parts):
        return self._metric("num_preemptions_total")


class SglangMeter(Meter):
    route = "/generate"

    def body(self, length, prompt, salt):
        sampling = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
        fields = {"return_logprob": True, "extra_key": salt}
        return {"input_ids": prompt, "sampling_params": sampling, **fields}

    def count(self, answer):
        info = answer["meta_info"]
        cached = info.get("cached_tokens")  # Before 1.0, an aborted request has none.
        return Counted([entry[0] for entry in info["output_token_logprobs"]], cached)

    def tokens(self, parts):
        return parts[-1]["output_ids"]

    def waiting(self):
        return self.server.call("/v1/loads", "GET")["loads"][0]["num_waiting_reqs"]

    def restarts(self, parts):
        """How often these requests' KV has been computed again, by the last part of each."""
        return sum(each[-1]["meta_info"]["num_retractions"] for each in parts)


def check_kv_across_an_install(pod, in_flight):
    job, server = pod.job, pod.server
    meter = {"vllm": VllmMeter, "sglang": SglangMeter}[server.name](server)

    def set_policy(**fields):
        job.connection.set_policy(Policy(engine=server.name, in_flight=in_flight, **fields))

    def read(stream, parts):
        for part in stream:
            parts.append(part)
            if enough:
                stream.close()

    set_policy()
    job.wait_until("serving", job.publish()[0])
    assert meter.ask(salt="mine").cached == 0 < meter.ask(salt="mine").cached
    set_policy(manual_install=True)
    version, _ = job.publish()
    job.wait_until("staged", version)
    running, enough = [[] for _ in range(RUNNING)], []
    with ThreadPoolExecutor(RUNNING + 1) as pool, ExitStack() as stack:
        stack.callback(enough.append, True)
        for parts in running:
            pool.submit(read, meter.stream(), parts)
        eventually(lambda: all(running))
        waiting = pool.submit(meter.ask, salt="mine")
        eventually(meter.waiting)
        before = meter.restarts(running)
        set_policy()
        job.wait_until("serving", version)
        # Each goes on under the new weights. Two parts may have been on their way.
        wanted = [len(parts) + 3 for parts in running]
        eventually(lambda: all(len(p) >= n for p, n in zip(running, wanted, strict=True)))
        assert meter.restarts(running) - before == (0 if in_flight == "Continue" else RUNNING)
    assert waiting.result().cached == 0
    assert meter.ask(salt="mine").cached > 0 == meter.ask(salt="theirs").cached
    if in_flight == "Continue":
        # It begins with the same prompt, and would also find the blocks that mix two versions.
        next_turn = PROMPT + meter.tokens(running[0])
        answer = meter.ask(2, next_turn)
        assert answer.cached == 0 and answer == meter.ask(2, next_turn, salt="unused")

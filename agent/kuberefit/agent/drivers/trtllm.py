"""How a sidecar steers TensorRT-LLM's server."""

import hmac
import json

from kuberefit.agent.drivers.base import HttpDriver, order
from kuberefit.agent.drivers.http import Control, Deadline
from kuberefit.v1.fleet_pb2 import Commit, Policy
from kuberefit.wire.engine_words import NAME


class Trtllm(HttpDriver):
    """Written against TensorRT-LLM's source, and not run on it. Its workers pause themselves."""

    def __init__(self, url: str) -> None:
        advice = {
            401: "Set KUBEREFIT_ENGINE_KEY in its container to the server's rl_control_api_key.",
            404: (
                "The trtllm-serve command leaves that route off. Serve an AsyncLLM with "
                "OpenAIServer(enable_rl_control_endpoints=True, rl_control_api_key=...), "
                "or set install: Manual."
            ),
        }
        self._engine = Control("TensorRT-LLM", url, advice, _trtllm_signature)

    def _asleep(self, deadline: Deadline) -> bool:
        # No route tells of sleep, so a sleeping worker refuses the install instead.
        self._engine.get("/health", deadline)
        return False

    def install(self, commit: Commit, policy: Policy, timeout: float) -> None:
        deadline = Deadline(timeout)
        # A request that went on would put blocks of the old version into the cleared cache.
        drain = not policy.keep_cache or policy.in_flight not in ("", "Keep")
        fields = {
            **order(commit, deadline.left),
            "drain": drain,
            "reset_cache": not policy.keep_cache,
        }
        self._engine.post("/update_weights", deadline, weights={NAME: json.dumps(fields)})


def _trtllm_signature(key: str, body: bytes) -> tuple[str, str]:
    return "x-trtllm-rl-control-auth", "sha256=" + hmac.digest(key.encode(), body, "sha256").hex()

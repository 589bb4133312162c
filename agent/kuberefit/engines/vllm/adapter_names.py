"""In vLLM's HTTP server: serves each adapter that the workers hold under its weight set's name.

vLLM's own route for that would also let any client load adapters from the server's disk.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from vllm.lora.request import LoRARequest

from kuberefit.engines.vllm.adapters import ADAPTERS, NO_PATH


def name_adapters(models: Any) -> None:
    """Adds to the server's `models` after each update, whoever has asked for that."""
    client = models.engine_client
    call: Callable[..., Awaitable[Any]] = client.collective_rpc

    async def call_and_name(method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await call(method, *args, **kwargs)
        finally:
            # A session that fails for one weight set may still have installed another.
            if method == "finish_weight_update":
                held = set.intersection(*map(set, await call(ADAPTERS)))
                for name in sorted(held - models.lora_requests.keys()):
                    number = models.lora_id_counter.inc(1)
                    models.lora_requests[name] = LoRARequest(name, number, NO_PATH)

    client.collective_rpc = call_and_name

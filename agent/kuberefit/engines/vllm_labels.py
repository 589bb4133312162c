"""Labels an adapter's completions in vLLM 0.35 and later. See `kuberefit.engines.labels`."""

from functools import cache, wraps
from typing import Any

from kuberefit.engines import labels
from kuberefit.engines.vllm_requests import REMOVE
from kuberefit.net import STATE

# A field of a worker's state: the version of each adapter, by the name that requests give.
ADAPTER_VERSIONS = "kuberefit_adapter_versions"


def send_from(core: Any) -> None:
    """Have an engine core send its adapters' versions with the outputs of each step."""
    if not hasattr(core, "_attach_weight_version"):
        return
    call = core.collective_rpc
    versions: dict[str, int] = {}
    widened = cache(lambda label: labels.with_adapters(label, versions))

    @wraps(call)
    def call_workers(method: Any, *args: Any, **kwargs: Any) -> Any:
        results = call(method, *args, **kwargs)
        if method in ("update_weights", REMOVE):
            versions.clear()
            versions.update(core.model_executor.collective_rpc(STATE)[0][ADAPTER_VERSIONS])
            widened.cache_clear()
        return results

    def attach(outputs: dict[int, Any]) -> None:
        for each in outputs.values():
            each.weight_version = widened(core.get_weight_version())

    core.collective_rpc, core._attach_weight_version = call_workers, attach


def narrow_in_answers() -> None:
    """Have this process tell each request only of its own adapter."""
    from vllm.v1.engine.output_processor import RequestState

    if track := getattr(RequestState, "track_weight_version", None):
        track = getattr(track, "__wrapped__", track)
        RequestState.track_weight_version = wraps(track)(
            lambda request, label: track(request, labels.for_request(label, request.lora_name))
        )

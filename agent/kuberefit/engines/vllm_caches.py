"""Drops or keys vLLM's caches after each install, as `caches` describes.

This runs in vLLM's engine core. A key goes into a request's `cache_salt`, on which the hash of its
first block depends, and through that the hashes of all the others.
"""

import inspect
import time
from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any

from kuberefit.engines import caches
from kuberefit.errors import InstallFailed
from kuberefit.net import STATE

# Fields of a worker's state: how many installs have written, and its two keys.
INSTALLS, LOCAL_KEY, SHARED_KEY = "kuberefit_installs", "kuberefit_key", "kuberefit_shared_key"
# Two more fields: each adapter's key, and the adapter whose running requests give up their KV.
ADAPTER_KEYS, RECOMPUTING = "kuberefit_adapter_keys", "kuberefit_recomputing"

# Connectors that belong to one engine and are emptied with its prefix cache, or that keep no KV.
_PRIVATE = {
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "HiSparseConnector",
    "DecodeBenchConnector",
    "PrefillBenchConnector",
    "ExampleHiddenStatesConnector",
}
# Stores that read a request's block hashes each time they look up or save. LMCache, 3FS and FlexKV
# hash the tokens themselves, and a decode server takes whatever its prefill server has computed.
_KEYED = {"MooncakeStoreConnector", "UMBPStoreConnector"}


def check(config: Any) -> None:
    """Refuse the connectors through which another version's KV or embeddings could come."""
    stale = [name for name in _connectors(config) if name not in _PRIVATE | _KEYED]
    if name := getattr(getattr(config, "ec_transfer_config", None), "ec_connector", None):
        stale.append(name)
    caches.refuse([f"vLLM's {name}" for name in stale])


def _connectors(config: Any) -> list[str]:
    transfer = config.kv_transfer_config
    return [] if transfer is None else list(_names(vars(transfer)))


def _names(transfer: Mapping[str, Any]) -> Iterator[str]:
    """Name each connector, with any setting that takes it out of the lists above."""
    name, extra = transfer.get("kv_connector"), transfer.get("kv_connector_extra_config") or {}
    spec = extra.get("spec_name", "CPUOffloadingSpec")
    if module := transfer.get("kv_connector_module_path"):
        yield f"{name} from {module}"
    elif name == "MultiConnector":
        for inner in extra.get("connectors", ()):
            yield from _names(inner)
    elif name == "OffloadingConnector" and spec != "CPUOffloadingSpec":
        # Its files and peers outlast a reset, and a preempted request keeps its old keys for them.
        yield f"{name} with {spec}"
    elif name == "MooncakeStoreConnector" and extra.get("lookup_async"):
        # A waiting request would keep the answer to a lookup under its old key.
        yield f"{name} with lookup_async"
    elif name:
        yield name


class CoreCaches:
    """Looks after the caches of one engine core, which may not have its scheduler yet."""

    def __init__(self, core: Any) -> None:
        self._core = core
        connectors = _connectors(core.vllm_config)
        self._has_connector = bool(connectors)
        self._has_private = not _KEYED.issuperset(connectors)
        self._shared = bool(_KEYED.intersection(connectors)) and not caches.allows_stale()
        self._key, self._installs = "", 0
        self._adapter_keys: dict[str, str] = {}
        # Until there is a key, requests pass through the scheduler untouched.
        self._watching = False
        self._around(core, "collective_rpc", self._call_workers)
        self._around(core, "preprocess_add_request", self._preprocess)

    @staticmethod
    def _around(owner: Any, name: str, wrapper: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))

    def _call_workers(self, call: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        results = call(method, *args, **kwargs)
        if method in ("update_weights", "reload_weights"):
            self._follow(self._core.model_executor.collective_rpc(STATE))
        return results

    def _follow(self, ranks: list[dict[str, Any]]) -> None:
        installs = sum(rank[INSTALLS] for rank in ranks)
        key = ranks[0][SHARED_KEY if self._shared else LOCAL_KEY]
        # A store's key covers the adapters too.
        adapter_keys = {} if self._shared else ranks[0][ADAPTER_KEYS]
        changed = {name for name, _ in adapter_keys.items() - self._adapter_keys.items()}
        scheduler, rekeyed = self._core.scheduler, key != self._key or bool(changed)
        if rekeyed and not self._watching:
            self._watching = True
            self._around(scheduler, "add_request", self._add)
            self._around(scheduler, "_preempt_request", self._preempt)
        if rekeyed and self._has_connector:
            # A connector remembers its requests' keys, and would save mixed blocks under them.
            self._drop(connector=self._has_private)
        elif rekeyed:
            # An image that a running request still needs is encoded again.
            scheduler.reset_encoder_cache()
            self._core.model_executor.reset_encoder_cache()
        elif installs != self._installs and not self._core.is_scheduler_paused():
            self._drop(connector=True)  # A pause has its own word on the caches.
        if (adapter := ranks[0][RECOMPUTING]) in changed:
            self._preempt_requests_for(adapter)
        self._key, self._adapter_keys, self._installs = key, adapter_keys, installs
        for request in scheduler.requests.values():
            if not (request.num_computed_tokens or request.is_finished()):
                self._give_key(request)

    def _preempt_requests_for(self, adapter: str) -> None:
        scheduler = self._core.scheduler
        if not (own := [each for each in scheduler.running if _adapter_of(each) == adapter]):
            return
        # Older releases have more to undo than that method does, and do it only for all requests.
        if "drop_stale_output" not in inspect.signature(scheduler._preempt_request).parameters:
            self._drop(connector=False)
            return
        for request in reversed(own):
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _key_for(self, request: Any) -> str:
        return self._key + self._adapter_keys.get(_adapter_of(request), "")

    def _drop(self, *, connector: bool) -> None:
        core = self._core
        if not core.reset_prefix_cache(reset_running_requests=True, reset_connector=connector):
            raise InstallFailed("vLLM has not dropped its prefix cache. Pause it to install.")
        core.reset_encoder_cache()

    def _preprocess(self, preprocess: Any, incoming: Any) -> Any:
        """Give a request its key on the input thread, so that the loop need not hash it again."""
        if key := self._key_for(incoming):
            incoming.cache_salt = caches.salted(incoming.cache_salt, key)
            if hasattr(incoming, "block_hashes"):  # The front end has hashed it with no key.
                incoming.block_hashes = None
        request, wave = preprocess(incoming)
        request.kuberefit_key = key
        return request, wave

    def _add(self, add: Any, request: Any) -> None:
        self._give_key(request)  # An install may have come since it was preprocessed.
        add(request)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        preempt(request, *args, **kwargs)
        self._give_key(request)

    def _give_key(self, request: Any) -> None:
        if caches.key_of(request) != (key := self._key_for(request)):
            caches.set_key(request, "cache_salt", key)
            request.block_hashes.clear()
            request.update_block_hashes()


def _adapter_of(request: Any) -> str:
    return request.lora_request.lora_name if request.lora_request else ""

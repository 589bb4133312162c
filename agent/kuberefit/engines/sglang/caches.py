"""Keys SGLang's caches, as `engines.caches` describes, and refuses those that no key reaches.

A key goes into a request's `extra_key`, which parts the radix tree on the device and on the host.
Where SGLang has `storage_namespace_seed`, it also seeds the hashes in every HiCache storage.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kuberefit.engines import caches
from kuberefit.engines.sglang import releases
from kuberefit.errors import RefitError

if TYPE_CHECKING:
    from kuberefit.v1.fleet_pb2 import Policy

_STORES = "hicache_storage_backend", "enable_unified_cache_external_linker"
# Caches that hash the tokens or the images alone, or whose code is not SGLang's, and servers that
# take KV or embeddings from one another.
_STALE = (
    *("enable_lmcache", "enable_flexkv", "radix_cache_backend", "enable_mm_global_cache"),
    *("disaggregation_mode", "enable_pd_role_switch", "language_only", "encoder_only"),
)


def _flags(*names: str) -> list[str]:
    """List those of the settings that are on, as flags. A release may lack some."""
    values = {name: releases.setting(name, None) for name in names}
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in values.items()
        if value and value != "null"
    ]


def check() -> None:
    stale = _flags(*_STALE)
    if releases.find("sglang.srt.mem_cache.utils.storage_namespace_seed") is None:
        stale += _flags(*_STORES)
    caches.refuse([f"SGLang's {flag}" for flag in stale])


def check_new_store() -> None:
    """Refuse a storage that is attached to a server whose requests have no key for it."""
    if not shares_a_store():
        caches.refuse(["a storage that --hicache-storage-backend did not name at the start"])


def shares_a_store() -> bool:
    return bool(_flags(*_STORES)) and not caches.allows_stale()


def treatment(policy: Policy, only_adapters: bool = False) -> caches.Treatment:
    plan = caches.treatment(policy, can_continue(), only_adapters)
    return plan._replace(keep_kv=plan.keep_kv and not shares_a_store())


def can_continue() -> bool:
    """Whether running requests may keep their KV across an install.

    A paused pipeline has batches between its stages, and a streaming session hands its KV on to
    its next request. The C++ radix tree of the older releases ignores keys.
    """
    keyless_tree: Any = releases.find("sglang.srt.environ.envs.SGLANG_EXPERIMENTAL_CPP_RADIX_TREE")
    return not (
        _flags(*_STORES, *_STALE, "enable_streaming_session")
        or releases.setting("pp_size") > 1
        or (keyless_tree is not None and keyless_tree.get())
    )


class SchedulerCaches:
    """Looks after the keys of one scheduler's requests."""

    def __init__(self, scheduler: Any, keys: caches.CacheKeys) -> None:
        self._scheduler, self._keys = scheduler, keys
        self._shared = shares_a_store()
        self._key = ""
        # By the ids that requests have for them.
        self._adapter_keys: dict[str, str] = {}

    def check_install(self, *, rekey: bool, flush_cache: bool) -> None:
        """Refuse an install whose running requests could hand their old KV on to others."""
        if not flush_cache and (self._shared or (rekey and not can_continue())):
            raise RefitError(
                "With these settings, SGLang's running requests cannot keep their KV across an "
                'install. Pause with mode retract, and leave "flush_cache" on.'
            )

    def follow(self, adapter_ids: Mapping[str, str]) -> None:
        """Take up the keys of the weights that have just been loaded."""
        key = self._keys.shared if self._shared else self._keys.local
        # A store's key covers the adapters too.
        named = {} if self._shared else self._keys.adapters
        adapter_keys = {
            adapter_ids[name]: own for name, own in named.items() if name in adapter_ids
        }
        if (key, adapter_keys) != (self._key, self._adapter_keys):
            self._key, self._adapter_keys = key, adapter_keys
            releases.drop_embeddings()
            for request in self._scheduler.waiting_queue:
                self.give_key(request)

    def give_key(self, request: Any) -> None:
        """Key a request that holds no KV, because it is new, waits, or has been retracted."""
        key = self._key + self._adapter_keys.get(request.lora_id, "")
        if caches.key_of(request) != key:
            caches.set_key(request, "extra_key", key)

"""Keys and refusals. tests/real_engines/cache_checks.py has real servers use them."""

from types import SimpleNamespace

import pytest

from kuberefit.engines import caches, vllm_caches
from kuberefit.engines.sglang import caches as sglang_caches
from kuberefit.engines.sglang import releases
from kuberefit.errors import RefitError
from kuberefit.v1.fleet_pb2 import Commit, Policy

ONE, TWO = Commit(revision=1, digests="a"), Commit(revision=2, digests="b")


def keys_after(*commits):
    keys = caches.CacheKeys()
    for commit in commits:
        keys.note_install(commit, rekey=True)
    return keys


@pytest.mark.parametrize(
    ("policy", "can_continue", "expected"),
    [
        (Policy(), True, ("Keep", False, False)),
        (Policy(in_flight="Wait", keep_cache=True), True, ("Wait", True, False)),
        (Policy(in_flight="Continue"), True, ("Keep", True, True)),
        (Policy(in_flight="Continue"), False, ("Keep", False, False)),
        (Policy(in_flight="Continue", keep_cache=True), True, ("Keep", True, False)),
    ],
)
def test_a_policy_says_what_becomes_of_requests_and_caches(policy, can_continue, expected):
    assert caches.treatment(policy, can_continue) == (*expected, False)


@pytest.mark.parametrize(
    ("policy", "can_continue", "expected"),
    [
        (Policy(), True, ("Keep", True, True, True)),
        (Policy(), False, ("Keep", False, False, False)),
        (Policy(in_flight="Continue"), True, ("Keep", True, True, False)),
        (Policy(keep_cache=True), True, ("Keep", True, False, False)),
    ],
)
def test_an_adapters_install_keeps_the_cache_where_keys_work(policy, can_continue, expected):
    assert caches.treatment(policy, can_continue, only_adapters=True) == expected


def test_an_adapters_key_is_its_own_and_no_later_adapter_of_that_name_gets_it():
    keys, seen = caches.CacheKeys(), []
    keys.note_install(ONE, rekey=False, adapter="math")
    for rekey in (True, False, False):
        seen.append(keys.adapters.get("math", ""))
        if not rekey:
            keys.note_removal("math")
        keys.note_install(ONE, rekey=rekey, adapter="math")
    assert len({*seen, keys.adapters["math"]}) == 4 and keys.local == ""


def test_a_rollback_never_brings_back_the_key_under_which_requests_have_mixed_versions():
    histories = [(), (ONE,), (ONE, TWO), (ONE, TWO, ONE)]
    assert len({keys_after(*history).local for history in histories}) == 4


def test_a_stores_key_is_that_of_the_weights_wherever_and_whenever_they_are_installed():
    key, adapter = keys_after(ONE).shared, Commit(weight_set="math", digests="c")
    assert keys_after(TWO, ONE).shared == key
    assert keys_after(adapter, ONE).shared == keys_after(ONE, adapter).shared != key
    another_jobs = Commit(revision=1, digests="d")
    assert key not in {keys_after(*each).shared for each in [(), (TWO,), (another_jobs,)]}
    loaded = [keys_after(ONE), keys_after(ONE)]
    for keys in loaded:
        keys.note_other_load()
    assert len({key, *(keys.shared for keys in loaded)}) == 3


def test_a_new_key_replaces_the_last_and_users_salts_stay_apart():
    salts = [None, "a", "b", caches.salted("a", "1")]
    requests = [SimpleNamespace(salt=salt) for salt in salts]
    for key in "12":
        for request in requests:
            caches.set_key(request, "salt", key)
    assert [request.salt for request in requests] == [caches.salted(salt, "2") for salt in salts]
    assert len({request.salt for request in requests}) == 4


# vLLM


def vllm_config(name=None, encoders=None, module=None, **extra):
    transfer = SimpleNamespace(
        kv_connector=name, kv_connector_extra_config=extra, kv_connector_module_path=module
    )
    return SimpleNamespace(
        kv_transfer_config=transfer if name else None,
        ec_transfer_config=SimpleNamespace(ec_connector=encoders),
    )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (vllm_config("LMCacheConnectorV1"), "LMCacheConnectorV1"),
        (vllm_config("HF3FSKVConnector"), "HF3FSKVConnector"),
        (vllm_config("NixlConnector"), "NixlConnector"),
        (vllm_config("OffloadingConnector", spec_name="FSOffloadingSpec"), "with FSOffloadingSpec"),
        (vllm_config("OffloadingConnector", module="mine"), "OffloadingConnector from mine"),
        (vllm_config("MooncakeStoreConnector", lookup_async=True), "with lookup_async"),
        (vllm_config("MultiConnector", connectors=[{"kv_connector": "Next"}]), "vLLM's Next"),
        (vllm_config(encoders="ECMooncakeConnector"), "ECMooncakeConnector"),
    ],
)
def test_a_connector_that_no_key_reaches_is_refused_by_name(config, named, monkeypatch):
    with pytest.raises(RefitError, match=f"{named}.*KUBEREFIT_ALLOW_STALE_KV=1"):
        vllm_caches.check(config)
    monkeypatch.setenv(caches.ALLOW_STALE, "1")
    vllm_caches.check(config)
    monkeypatch.setenv(caches.ALLOW_STALE, "no")
    with pytest.raises(RefitError, match="must be 0 or 1, not 'no'"):
        vllm_caches.check(config)


class Request:
    def __init__(self, cache_salt=None, computed=0, adapter=None):
        self.lora_request = adapter and SimpleNamespace(lora_name=adapter)
        self.cache_salt, self.num_computed_tokens = cache_salt, computed
        self.block_hashes = [cache_salt]

    def update_block_hashes(self):
        self.block_hashes += [] if self.block_hashes else [self.cache_salt]

    def is_finished(self):
        return False


class Core:
    """As much of a paused engine core, its scheduler and its worker as the caches look at."""

    def __init__(self, config):
        self.vllm_config, self.scheduler, self.requests, self.dropped = config, self, {}, []
        self.keys, self.installs = caches.CacheKeys(), 0
        self.model_executor = SimpleNamespace(collective_rpc=self.state, reset_encoder_cache=bool)
        vllm_caches.check(config)
        vllm_caches.CoreCaches(self)

    def state(self, method):
        names = vllm_caches.INSTALLS, vllm_caches.LOCAL_KEY, vllm_caches.SHARED_KEY
        state = dict(zip(names, (self.installs, self.keys.local, self.keys.shared), strict=True))
        state[vllm_caches.ADAPTER_KEYS] = dict(self.keys.adapters)
        return [state | {vllm_caches.RECOMPUTING: self.keys.recomputing}]

    def collective_rpc(self, method, commit, **order):
        self.installs += 1
        self.keys.note_install(commit, **order)

    def is_scheduler_paused(self):
        return True

    def preprocess_add_request(self, incoming):
        return Request(incoming.cache_salt), 0

    def add_request(self, request):
        self.requests[id(request)] = request

    def _preempt_request(self, request, timestamp=0, drop_stale_output=False):
        request.num_computed_tokens = 0

    def reset_prefix_cache(self, reset_running_requests, reset_connector):
        for request in self.requests.values():
            self._preempt_request(request)
        self.dropped += ["prefixes", *["connector"] * reset_connector]
        return True

    def reset_encoder_cache(self):
        self.dropped.append("images")


def test_in_vllm_a_request_keeps_its_key_only_for_as_long_as_it_keeps_its_blocks():
    core, running, waiting = Core(vllm_config()), Request(computed=9), Request("mine")
    core.add_request(running)
    core.add_request(waiting)
    core.collective_rpc("update_weights", ONE, rekey=True)
    on_its_way, _ = core.preprocess_add_request(Request())
    core.collective_rpc("update_weights", TWO, rekey=True)
    core.add_request(on_its_way)
    assert running.block_hashes == [None] and core.dropped == ["images"] * 2
    assert waiting.block_hashes == [caches.salted("mine", "2")]
    core._preempt_request(running)
    assert running.block_hashes == on_its_way.block_hashes == [caches.salted(None, "2")]


@pytest.mark.parametrize("recompute", [False, True])
def test_in_vllm_an_adapters_install_touches_only_its_own_requests(recompute):
    core = Core(vllm_config())
    core.running = running = [Request(computed=9, adapter=name) for name in (None, "code", "math")]
    *others, own = running
    for request in (*running, waiting := Request(adapter="math")):
        core.add_request(request)
    core.collective_rpc("update_weights", ONE, rekey=True, adapter="math", recompute=recompute)
    assert [(each.num_computed_tokens, each.block_hashes) for each in others] == [(9, [None])] * 2
    assert waiting.block_hashes != [None] and "prefixes" not in core.dropped
    kept = 9, [None]
    assert (own.num_computed_tokens, own.block_hashes) == (
        (0, waiting.block_hashes) if recompute else kept
    )


@pytest.mark.parametrize(
    ("connector", "rekey", "key", "dropped"),
    [
        ("MooncakeStoreConnector", False, "shared", ["prefixes", "images"]),
        ("MooncakeStoreConnector", True, "shared", ["prefixes", "images"]),
        ("OffloadingConnector", True, "local", ["prefixes", "connector", "images"]),
    ],
)
def test_with_a_connector_no_request_takes_its_kv_to_a_new_key(connector, rekey, key, dropped):
    core, running = Core(vllm_config(connector)), Request(computed=9)
    core.add_request(running)
    core.collective_rpc("update_weights", ONE, rekey=rekey)
    assert (running.num_computed_tokens, core.dropped) == (0, dropped)
    assert running.block_hashes == [caches.salted(None, getattr(core.keys, key))]


# SGLang


@pytest.fixture
def sglang(monkeypatch):
    """Its settings. `seeds` says whether the release has a key in its storages' hashes."""
    settings = SimpleNamespace(disaggregation_mode="null", dp_size=1, pp_size=1, seeds=True)
    monkeypatch.setattr(releases, "server_args", lambda: settings)
    monkeypatch.setattr(releases, "find", lambda path: ("_seed" in path and settings.seeds) or None)
    return vars(settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"enable_lmcache": True}, "--enable-lmcache,"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode decode"),
        ({"hicache_storage_backend": "hf3fs", "seeds": False}, "--hicache-storage-backend hf3fs"),
    ],
)
def test_a_setting_that_no_key_reaches_is_refused_by_name(sglang, settings, named):
    sglang_caches.check()
    sglang.update(settings)
    with pytest.raises(RefitError, match=f"SGLang's {named}"):
        sglang_caches.check()


def test_with_a_storage_every_install_retracts_and_keys_the_requests(sglang):
    with pytest.raises(RefitError, match="did not name at the start"):
        sglang_caches.check_new_store()
    sglang["hicache_storage_backend"] = "mooncake"
    sglang_caches.check()
    sglang_caches.check_new_store()
    for policy in (Policy(in_flight="Continue"), Policy(keep_cache=True)):
        assert sglang_caches.treatment(policy) == ("Keep", False, False, False)
    waiting, keys = SimpleNamespace(extra_key="adapter", lora_id=None), keys_after(ONE)
    scheduler = sglang_caches.SchedulerCaches(SimpleNamespace(waiting_queue=[waiting]), keys)
    with pytest.raises(RefitError, match="cannot keep their KV"):
        scheduler.check_install(rekey=False, flush_cache=False)
    scheduler.follow({})
    assert waiting.extra_key == caches.salted("adapter", keys.shared)


def test_data_parallel_attention_is_one_replica_unless_its_groups_take_orders_apart(sglang):
    sglang["dp_size"] = 2
    with pytest.raises(RefitError, match="a server for each replica"):
        releases.check_parallelism()
    sglang["enable_dp_attention"] = True
    releases.check_parallelism()
    sglang["enable_dp_attention_local_control_broadcast"] = True
    with pytest.raises(RefitError, match="would install alone"):
        releases.check_parallelism()

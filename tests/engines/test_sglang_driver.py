"""What SGLang's driver alone does, and what its entry point does on other releases."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from kuberefit.agent.drivers import make
from kuberefit.agent.jobs import StillServing
from kuberefit.engines.sglang import hooks as sglang_hooks
from kuberefit.errors import InstallFailed, RefitError
from kuberefit.net import DRAIN, WHOLE
from kuberefit.v1.fleet_pb2 import Commit, Policy
from tests.engines.test_drivers import engine  # noqa: F401

ONE_CALL = "/update_weights_from_disk"
STEPS = ["/pause_generation", ONE_CALL, "/continue_generation"]


@pytest.fixture
def server(engine):  # noqa: F811
    return engine


def test_it_is_drained_before_it_is_paused(server):
    server.answers["/pause_generation"] = (500, {})
    with pytest.raises(InstallFailed):
        make("sglang", server.url).install(Commit(version=7), Policy(in_flight="Wait"), 30)
    assert server.routes == [ONE_CALL, "/pause_generation", "/continue_generation"]
    assert server.bodies[ONE_CALL]["load_format"] == DRAIN


@pytest.mark.parametrize(("keep_cache", "mode"), [(False, "retract"), (True, "in_place")])
def test_after_an_abort_the_scheduler_is_paused_too(server, keep_cache, mode):
    policy = Policy(in_flight="Abort", keep_cache=keep_cache)
    make("sglang", server.url).install(Commit(version=7), policy, 30)
    assert server.routes[:3] == ["/pause_generation", "/pause_generation", ONE_CALL]
    modes = [body["mode"] for route, body in server.calls if route == "/pause_generation"]
    assert modes == ["abort", mode]


@pytest.mark.parametrize(
    ("name", "adapter"), [("math", True), ("draft", False), ("", True)], ids=str
)
def test_an_adapter_or_a_draft_keeps_the_label(server, name, adapter):
    commit = Commit(version=7, weight_set=name, adapter=adapter)
    make("sglang", server.url).install(commit, Policy(), 30)
    assert server.routes == STEPS
    body = server.bodies[ONE_CALL]
    assert (body["manifest"].get("name", ""), body["weight_version"]) == (name, None)


@pytest.mark.parametrize("untouched", [True, False])
def test_after_an_adapter_fails_only_an_untouched_engine_is_resumed(server, untouched):
    server.answers[ONE_CALL] = (400, {"message": "Out of memory."})
    server.answers["/server_info"] = (200, {"internal_states": [{WHOLE: untouched}]})
    with pytest.raises(InstallFailed) as failure:
        make("sglang", server.url).install(Commit(weight_set="math", adapter=True), Policy(), 30)
    assert isinstance(failure.value, StillServing) == untouched
    assert ("/continue_generation" in server.routes) == untouched


@pytest.fixture
def bare_sglang(monkeypatch):
    """Builds a model on a release that has the plugin's first hook and none of the others."""

    def build(version, loaders):
        hooks = {}
        members = {
            "sglang.version": {"__version__": version},
            "sglang.srt.model_loader.loader": {"_initialize_model": object},
            "sglang.srt.server_args": {
                "get_global_server_args": lambda: SimpleNamespace(custom_weight_loader=loaders)
            },
            "sglang.srt.plugins.hook_registry": {
                "HookRegistry": SimpleNamespace(
                    register=lambda t, hook, _: hooks.update({t: hook})
                ),
                "HookType": SimpleNamespace(AROUND=None),
            },
        }
        for name in ("sglang", "sglang.srt", "sglang.srt.model_loader", *members):
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            vars(module).update(members.get(name, {}))
        monkeypatch.setattr(sglang_hooks, "_missing", [])
        sglang_hooks.register()
        (hook,) = hooks.values()
        return hook(lambda config: "the model", None)

    return build


@pytest.mark.parametrize("version", ["0.5.11", "9.0.0"])
def test_another_release_that_takes_no_refits_hears_nothing_of_it(bare_sglang, caplog, version):
    assert bare_sglang(version, []) == "the model"
    assert not caplog.records


def test_an_older_release_is_told_the_range(bare_sglang):
    with pytest.raises(RefitError, match=r"SGLang 0\.5\.12 to 1\.0, and this is 0\.5\.11\.$"):
        bare_sglang("0.5.11", ["kuberefit"])


def test_a_newer_release_is_tried_and_told_what_it_lacks(bare_sglang, caplog):
    with pytest.raises(RefitError, match=r"has no sglang\.srt\..*load_model"):
        bare_sglang("9.0.0", ["kuberefit"])
    assert "It will be tried" in caplog.text

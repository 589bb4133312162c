"""What SGLang's entry point does on other releases."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from kuberefit.engines.sglang import hooks as sglang_hooks
from kuberefit.errors import RefitError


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
    with pytest.raises(RefitError, match=r"has no sglang\.srt\."):
        bare_sglang("9.0.0", ["kuberefit"])
    assert "It will be tried" in caplog.text

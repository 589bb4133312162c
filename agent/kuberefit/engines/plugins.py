"""The entry points. Engines call them in every process, in use or not, so they import little."""

from contextlib import suppress

_VLLM_BACKENDS = {
    "WeightTransferEngineFactory": ("kuberefit.engines.vllm", "Plugin"),
    "WeightTransferTrainerFactory": ("kuberefit.frameworks.vllm", "TrainerEngine"),
}


def register_vllm() -> None:
    """Names only, so a release that is too old is refused when a backend is chosen, and not now."""
    try:
        from vllm.distributed.weight_transfer import factory
    except ImportError:
        return
    for kind, backend in _VLLM_BACKENDS.items():
        if hasattr(factory, kind):
            with suppress(ValueError):  # It is registered already.
                getattr(factory, kind).register_engine("kuberefit", *backend)


def register_sglang() -> None:
    from kuberefit.engines.sglang_hooks import register

    register()

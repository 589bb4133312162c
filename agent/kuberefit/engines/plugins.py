"""The entry points. Engines call them in every process, in use or not, so they import little."""


def register_vllm() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine("kuberefit", "kuberefit.engines.vllm", "Plugin")


def register_sglang() -> None:
    from kuberefit.engines.sglang_hooks import register

    register()

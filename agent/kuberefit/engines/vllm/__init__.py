"""vLLM's weight-transfer backend "kuberefit". Only an engine that is set to use it imports this."""

from importlib.metadata import version

from kuberefit.engines.releases import check_vllm

# Before the imports that an older release would fail.
check_vllm(version("vllm"))

from kuberefit.engines.vllm.plugin import Plugin  # noqa: E402

__all__ = ["Plugin"]

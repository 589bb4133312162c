"""vLLM's weight-transfer backend "kuberefit". Only an engine that is set to use it imports this."""

from importlib.metadata import version

from kuberefit.engines.releases import check_release

# Before the imports that an older release would fail.
check_release("vLLM", version("vllm"), "0.24", "0.35")

from kuberefit.engines.vllm.plugin import Plugin  # noqa: E402

__all__ = ["Plugin"]

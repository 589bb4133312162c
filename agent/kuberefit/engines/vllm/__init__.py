"""vLLM's weight-transfer backend "kuberefit". Only an engine that is set to use it imports this."""

from importlib.metadata import version

from kuberefit.engines.releases import SUPPORTED, check_release

# Before the imports that an older release would fail. A build from a clone with no tags is 0.1.
if not version("vllm").startswith("0.1.dev"):
    check_release("vLLM", version("vllm"), *SUPPORTED["vllm"])

from kuberefit.engines.vllm.plugin import Plugin

__all__ = ["Plugin"]

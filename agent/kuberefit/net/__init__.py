"""All that crosses the network: the protocol, a listener, the transports and the fetch."""

from pathlib import Path

# The strings that an engine's server and its ranks agree on. They are here, where little
# is imported, because SGLang and verl load our hooks in every process, in use or not.
NAME = "kuberefit"
# In place of NAME among SGLang's custom weight loaders, for a server that is told its job later.
JOINS_ON_CALL = "kuberefit-on-call"
# Begins an error after which a caller that installs by hand may resume the engine.
UNTOUCHED = "The engine kept the weights it had."
# A method of vLLM's workers. Its answer, like SGLang's internal state, has the next two fields.
STATE = "kuberefit_state"
ASLEEP = "kuberefit_asleep"
# No weight set is half-written on any of the engine's ranks.
WHOLE = "kuberefit_whole"
# The one route that the plugin adds to vLLM's server. It only reads a few settings.
ABOUT = "/v1/kuberefit"

# How a process finds its job.
VARIABLE = "KUBEREFIT_RENDEZVOUS"
DEFAULT_SOCKET = Path("/run/kuberefit/agent.sock")

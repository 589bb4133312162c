"""All that crosses the network: the protocol, a listener, the transports and the fetch."""

# The strings that a sidecar's driver and an engine's plugin agree on. They are here, where nothing
# is imported, because SGLang and verl load our hooks in every process, in use or not.
NAME = "kuberefit"
# Begins an error after which a caller that installs by hand may resume the engine.
UNTOUCHED = "The engine kept the weights it had."
# A method of vLLM's workers. Its answer, like SGLang's internal state, has the next two fields.
STATE = "kuberefit_state"
ASLEEP = "kuberefit_asleep"
# No weight set is half-written on any of the engine's ranks.
WHOLE = "kuberefit_whole"
# Asks SGLang, which has no such mode, to pause once the running requests have finished.
DRAIN = "kuberefit-drain"

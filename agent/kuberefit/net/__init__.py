"""All that crosses the network: the protocol, a listener, the transports and the fetch."""

# The strings that a sidecar's driver and an engine's plugin agree on. They are here, where nothing
# is imported, because SGLang and verl load our hooks in every process, in use or not.
NAME = "kuberefit"
# Begins an error after which the engine may serve again. A driver reads only the start of one.
UNTOUCHED = "The engine kept the weights it had."
# A method of vLLM's workers, and a field of SGLang's internal state.
ASLEEP = "kuberefit_asleep"
# Asks SGLang, which has no such mode, to pause once the running requests have finished.
DRAIN = "kuberefit-drain"
# A field of SGLang's internal state, true on a release that has no sessions for plugins.
NO_SESSIONS = "kuberefit_no_sessions"

"""All that crosses the network: the protocol, a listener, the transports and the fetch."""

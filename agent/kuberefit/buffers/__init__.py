"""Memory that holds versions, and the digests and patches of its tiles."""

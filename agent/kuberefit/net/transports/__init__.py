"""Ways to read another process's memory: NIXL, sendrecv, and a reference in memory."""

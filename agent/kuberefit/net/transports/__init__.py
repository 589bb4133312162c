"""Ways to read another process's memory: NIXL and sendrecv."""

CHOICES = ["auto", "nixl", "sendrecv"]

"""Who holds what, and whose turn it is. It does no I/O and has no clock of its own."""

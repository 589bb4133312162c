"""The Agent, and the ranks' side of it."""

"""Runs a loader on a copy of the model, so that the model can serve meanwhile."""

"""Reads what a trainer rank holds, as boxes of the checkpoint's tensors. Start at `source`."""

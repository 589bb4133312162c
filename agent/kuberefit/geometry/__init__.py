"""Boxes of named tensors, one at a time and in NumPy tables."""

"""Tiles: how tensors are cut into them, the memory that holds them, and what each one holds."""

"""Placeholders, and the record of what a function does with them."""

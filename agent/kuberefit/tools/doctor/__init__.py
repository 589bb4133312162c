"""Checks whether refits can be fast and safe here."""

"""From the record of a loader's run to a way of installing each version."""

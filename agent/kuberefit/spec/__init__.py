"""A RefitJob's spec, as the operator and a rendezvous with no cluster both read it."""

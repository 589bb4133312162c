"""An engine's rank: it captures the loader, agrees with the other ranks, and installs a version."""

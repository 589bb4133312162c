"""What runs in the user's process: a trainer's rank, or an engine's."""

"""A trainer's rank: it reads the rank's shards, writes a snapshot, and offers that to its agent."""

"""From shard tables and needs to tiles and reads."""

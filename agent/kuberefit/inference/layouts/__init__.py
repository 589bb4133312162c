"""Layout maps: where each byte of a checkpoint ends up once the engine has repacked it."""

"""How a sidecar pauses an engine, has it install a version and resumes it."""

"""What the commands bench, demo, doctor and plan do."""

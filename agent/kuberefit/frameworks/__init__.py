"""One module for each RL framework, which alone imports it, and what those modules share."""

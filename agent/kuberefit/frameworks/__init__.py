"""One module for each RL framework. Each imports its framework, and none imports another."""

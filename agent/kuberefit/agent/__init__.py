"""A pod's control half: what to stage, when to install, and whether the pod is ready."""

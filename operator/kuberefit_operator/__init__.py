"""The operator: it reconciles RefitJobs, and injects the sidecar into their pods."""

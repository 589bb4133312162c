"""`kuberefit store`: a job's versions on disk, and the process that takes and serves them."""

"""`kuberefit push`: a checkpoint's files take the place of a trainer with one rank."""

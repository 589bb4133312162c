"""A whole refit on one machine, for `kuberefit demo`."""

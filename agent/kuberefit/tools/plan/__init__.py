"""A refit planned from a model's config alone, for `kuberefit plan`."""

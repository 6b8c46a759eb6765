"""A regular package, so that a `tests` which some other project has installed cannot take its place."""

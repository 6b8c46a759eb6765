"""Checks that turn what would be silently wrong on shards into an error, or into a new capture."""

"""`keyed`: masks that depend on a key, a site and an id, and on nothing else."""

"""Implements `keyed`, whose masks depend on a key, a site and a sample's id, and on nothing else."""

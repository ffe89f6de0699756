"""Holds what exists only so that stored pickles and programs open. Importing its files registers their names."""

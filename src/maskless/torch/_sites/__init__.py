"""Decides what counts as dropout, by reading a model's code and by watching it run."""

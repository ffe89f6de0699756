"""Holds what the front ends share."""

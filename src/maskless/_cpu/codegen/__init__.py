"""Turns Python functions on vectors into machine code."""

"""Holds the Triton kernels, each with the host code that lays its work out. None imports torch."""

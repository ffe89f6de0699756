"""Holds the kernels' signatures, and the one way from a call of one to a back end."""

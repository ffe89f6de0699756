"""Describes, compiles and launches a kernel's work."""

"""Reads Python functions and classes without running them. It knows nothing of dropout."""

"""Implements `patch(skip=True)`, as "Skipping" in docs/architecture.md describes."""

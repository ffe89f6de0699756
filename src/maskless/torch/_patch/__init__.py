"""Implements `patch`, as "Patching" in docs/architecture.md describes."""

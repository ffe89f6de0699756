"""Holds one module for each memory pattern, and their helpers."""

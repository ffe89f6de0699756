"""Runs dropout in one kernel with the operations around it, in patched models."""

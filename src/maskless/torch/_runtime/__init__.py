"""Provides checks, keys, autograd, registration and DTensor support, once for all operations."""

"""Provides the work items, the threads and the memory for a launch."""

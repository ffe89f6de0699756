"""Tries a model out: it runs it apart, watches its operators, takes rows of its inputs, and remembers findings."""

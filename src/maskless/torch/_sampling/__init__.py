"""Implements `monte_carlo`, which turns on dropout and nothing else, whatever mode a model is in."""

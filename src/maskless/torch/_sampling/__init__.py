"""`monte_carlo`: dropout, and nothing else, whatever mode a model is in."""

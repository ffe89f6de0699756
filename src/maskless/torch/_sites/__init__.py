"""What counts as dropout: in code, by reading it, and in a pass, by watching it."""

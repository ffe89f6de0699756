"""Says what each operation launches and saves, and how to write it with standard operations."""

"""Top-level names: custom."""

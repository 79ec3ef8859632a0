"""Top-level names: data."""

"""Top-level names: files."""

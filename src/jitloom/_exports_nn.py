"""Top-level names: nn."""

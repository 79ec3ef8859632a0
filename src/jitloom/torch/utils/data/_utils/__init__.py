"""Private in PyTorch too, but programs import `default_collate` from here."""

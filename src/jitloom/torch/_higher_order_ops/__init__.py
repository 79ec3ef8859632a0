"""Private in PyTorch too, but state-space models import their scan from here."""

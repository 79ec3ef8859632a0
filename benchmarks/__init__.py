"""Speed beside PyTorch. Run `python -m benchmarks`."""

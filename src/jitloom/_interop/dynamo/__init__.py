"""The back end for the real PyTorch's `torch.compile`. Here `torch` is PyTorch itself."""

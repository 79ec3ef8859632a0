"""PyTorch's ops by family, and the registry and dispatch that they share."""

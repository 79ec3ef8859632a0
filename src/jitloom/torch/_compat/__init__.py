"""What libraries expect of PyTorch besides its ops: absent and lazy names, and metadata."""

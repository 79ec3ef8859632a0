"""The release of PyTorch whose behaviour this follows. No CUDA toolkit is built in."""

__all__ = ["cuda", "hip"]

__version__ = "2.13.0+jitloom"
cuda: str | None = None
hip: str | None = None

"""The release of PyTorch whose behaviour this follows. No CUDA toolkit is built in."""

from jitloom.torch.torch_version import TorchVersion

__all__ = ["cuda", "hip"]

__version__ = TorchVersion("2.13.0+jitloom")
cuda: str | None = None
hip: str | None = None
xpu: str | None = None
debug, git_version = False, ""

"""What a loader's worker knows about itself, at the path where PyTorch defines it."""

from jitloom.torch.utils.data.dataloader import WorkerInfo, get_worker_info

__all__ = ["WorkerInfo", "get_worker_info"]

"""`Dataset` and its general-purpose subclasses, under the path that Jittor gives them."""

from jitloom.dataset._base import DataLoader, Dataset, dataset_root
from jitloom.dataset._sources import ImageFolder, VarDataset
from jitloom.dataset._sources import VarDataset as TensorDataset
from jitloom.dataset.utils import collate_batch

__all__ = [
    "DataLoader",
    "Dataset",
    "ImageFolder",
    "TensorDataset",
    "VarDataset",
    "collate_batch",
    "dataset_root",
]

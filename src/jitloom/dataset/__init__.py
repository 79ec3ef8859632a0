"""Data sets, each of which is its own loader."""

from jitloom._data.workers import WorkerError
from jitloom.dataset import cifar, dataset, mnist, sampler, utils, voc
from jitloom.dataset.cifar import CIFAR10, CIFAR100
from jitloom.dataset.dataset import (
    DataLoader,
    Dataset,
    ImageFolder,
    TensorDataset,
    VarDataset,
    dataset_root,
)
from jitloom.dataset.mnist import MNIST
from jitloom.dataset.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SkipFirstBatchesSampler,
    SubsetRandomSampler,
)
from jitloom.dataset.voc import VOC

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "VOC",
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "ImageFolder",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SkipFirstBatchesSampler",
    "SubsetRandomSampler",
    "TensorDataset",
    "VarDataset",
    "WorkerError",
    "cifar",
    "dataset",
    "dataset_root",
    "mnist",
    "sampler",
    "utils",
    "voc",
]

"""Data sets, each of which is its own loader."""

from jitloom._data.workers import WorkerError
from jitloom._jittor.dataset import cifar, dataset, mnist, sampler, utils, voc
from jitloom._jittor.dataset.cifar import CIFAR10, CIFAR100
from jitloom._jittor.dataset.dataset import (
    DataLoader,
    Dataset,
    ImageFolder,
    TensorDataset,
    VarDataset,
    dataset_root,
)
from jitloom._jittor.dataset.mnist import MNIST
from jitloom._jittor.dataset.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SkipFirstBatchesSampler,
    SubsetRandomSampler,
)
from jitloom._jittor.dataset.voc import VOC

"""Data sets, each of which is its own loader."""
# ruff: noqa: F403

from jitloom._data.workers import WorkerError
from jitloom._jittor.dataset import cifar, dataset, mnist, sampler, utils, voc
from jitloom._jittor.dataset.cifar import CIFAR10, CIFAR100
from jitloom._jittor.dataset.dataset import *
from jitloom._jittor.dataset.mnist import MNIST
from jitloom._jittor.dataset.sampler import *
from jitloom._jittor.dataset.voc import VOC

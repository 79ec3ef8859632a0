"""Optimisers, and the base of learning-rate schedules."""

from jitloom.optim._optimizer import Optimizer, opt_grad
from jitloom.optim._rules import SGD, Adam, AdamW, Adan, RMSprop
from jitloom.optim._schedule import LambdaLR, LRScheduler

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Adan",
    "LRScheduler",
    "LambdaLR",
    "Optimizer",
    "RMSprop",
    "opt_grad",
]

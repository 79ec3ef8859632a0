"""Optimisers."""

from jitloom.optim._optimizer import Optimizer
from jitloom.optim._rules import SGD, Adam, AdamW

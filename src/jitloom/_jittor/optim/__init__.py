"""Optimisers, and the base of learning-rate schedules."""

from jitloom._jittor.optim.algorithms import SGD, Adam, AdamW, Adan, RMSprop
from jitloom._jittor.optim.optimizer import Optimizer, opt_grad
from jitloom._jittor.optim.scheduler import LambdaLR, LRScheduler

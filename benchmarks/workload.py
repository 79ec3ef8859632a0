"""How a piece of work is described, in terms of no framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

OPTIMIZERS = {"SGD": {"momentum": 0.9}, "AdamW": {"weight_decay": 0.01}}


class Size(NamedTuple):
    """Of a transformer. An image model's vocabulary is its classes."""

    vocabulary: int
    length: int
    width: int
    heads: int
    layers: int

    def multiply_adds(self):
        """In the blocks, for one sequence."""
        return self.layers * self.length * self.width * (12 * self.width + 2 * self.length)


@dataclass(frozen=True)
class Workload:
    size: str
    """In words, for the tables."""
    task: Literal["inference", "training", "gradients", "decoding", "program"]
    """The method of each side's `Tasks` that makes a step of it."""
    model: Callable
    """Given `in_jitloom.models` or `in_torch.models`, it makes a module or picks a function."""
    inputs: tuple[Callable, ...]
    """Each draws an array. For training the last is the labels, for gradients the seed."""
    multiply_adds: int = 0
    bytes: int = 0
    """The least that a step must read and write, where that is what limits it."""
    baseline: Callable | None = None
    """A built-in counterpart of `model`, which jitloom also runs."""
    shortcut: Callable | None = None
    """The same result from a library function, which PyTorch eager also runs."""
    optimizer: Literal["SGD", "AdamW"] = "SGD"
    learning_rate: float = 1e-3
    tolerance: float = 1e-4
    tf32: bool = False
    has_images: bool = False
    """Whether PyTorch has a channels-last form of it."""
    without: tuple[str, ...] = ()
    """Contenders that sit it out."""

    @property
    def first_steps(self):
        """How many steps may still compile. Their results are compared."""
        return 5 if self.task == "decoding" else 3

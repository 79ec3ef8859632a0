"""The base of the transforms, and those that are made of others."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import Any


class Transform:
    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class Sometimes(Transform):
    """A transform that acts with probability `p`, drawn from Python's `random`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__} needs p from 0 to 1, but got {p}.")
        self.p = p

    def _acts(self) -> bool:
        return random.random() < self.p


def _checked(who: object, transforms: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
    listed = list(transforms)
    for each in listed:
        if not callable(each) or (isinstance(each, type) and issubclass(each, Transform)):
            raise TypeError(f"{type(who).__name__} takes transforms, but got {each!r}.")
    return listed


class Compose(Transform):
    """Applies each transform in turn. Given several arguments, each takes and returns them all."""

    def __init__(self, transforms: Iterable[Callable[..., Any]]) -> None:
        self.transforms = _checked(self, transforms)

    def __call__(self, *data: Any) -> Any:
        result = data[0] if len(data) == 1 else data
        for transform in self.transforms:
            result = transform(result) if len(data) == 1 else transform(*result)
        return result


class Lambda(Transform):
    """Any function as a transform."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        (self.lambd,) = _checked(self, [lambd])

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)


class RandomApply(Sometimes):
    """Applies all of the transforms, or none."""

    def __init__(self, transforms: Iterable[Callable[..., Any]], p: float = 0.5) -> None:
        super().__init__(p)
        self.transforms = _checked(self, transforms)

    def __call__(self, img: Any) -> Any:
        return Compose(self.transforms)(img) if self._acts() else img


class RandomChoice(Compose):
    """Applies one of the transforms."""

    def __call__(self, *data: Any) -> Any:
        return random.choice(self.transforms)(*data)


class RandomOrder(Compose):
    """Applies the transforms in a new order each time."""

    def __call__(self, *data: Any) -> Any:
        return Compose(random.sample(self.transforms, len(self.transforms)))(*data)

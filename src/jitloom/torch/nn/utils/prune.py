"""Pruning: a forward pre-hook recomputes `<name>` as `<name>_orig * <name>_mask`."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from jitloom import torch
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor

M = TypeVar("M")


class BasePruningMethod(ABC):
    """A subclass defines `compute_mask`, and a `PRUNING_TYPE` that says what a repeat of it sees:

    the remaining elements ("unstructured"), the remaining slices along its `dim` ("structured"),
    or the whole tensor ("global").
    """

    _tensor_name: str
    PRUNING_TYPE: str

    @abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask` with more zeros, chosen by the importance scores `t`."""

    def __call__(self, module: Any, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    def apply_mask(self, module: Any) -> Tensor:
        weight, mask = (getattr(module, f"{self._tensor_name}_{part}") for part in ("orig", "mask"))
        masked: Tensor = weight * mask.to(weight.dtype)
        return masked

    @classmethod
    def apply(
        cls, module: Any, name: str, *args: Any, importance_scores: Any = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prune `name` of `module`, on top of any earlier pruning. A failure changes nothing."""
        method = cls(*args, **kwargs)
        method._tensor_name = name
        weight, (key, earlier) = getattr(module, name), _find_hook(module, name)
        scores = _scores(weight, importance_scores)
        if earlier is None:
            if module._parameters.get(name) is None:
                raise TypeError(f"{type(module).__name__} has no parameter {name!r} to prune.")
            mask = method.compute_mask(scores, torch.ones_like(weight))
            module.register_parameter(f"{name}_orig", module._parameters.pop(name))
        else:
            steps = earlier if isinstance(earlier, PruningContainer) else [earlier]
            method = PruningContainer(*steps, method)
            mask = method.compute_mask(scores, getattr(module, f"{name}_mask"))
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        module.register_forward_pre_hook(method)
        method(module, ())
        return method

    def prune(self, t: Tensor, default_mask: Any = None, importance_scores: Any = None) -> Tensor:
        mask = torch.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), mask)

    def remove(self, module: Any) -> None:
        """Make the masked values those of the original parameter, under its old name."""
        name, values = self._tensor_name, self.apply_mask(module).detach()
        weight = module._parameters.pop(f"{name}_orig")
        weight.data = values
        del module._buffers[f"{name}_mask"]
        delattr(module, name)
        module.register_parameter(name, weight)


class PruningContainer(BasePruningMethod):
    """The methods that one tensor has been pruned by, in order."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        if args:
            self._tensor_name = args[0]._tensor_name
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"{type(method).__name__} is not a BasePruningMethod.")
        if method._tensor_name != self._tensor_name:
            raise ValueError(f"This prunes {self._tensor_name!r}, not {method._tensor_name!r}.")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return _prune_remaining(self[-1], t, default_mask)


class Identity(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            raise ValueError(f"The mask is {self.mask.shape}, but the tensor {t.shape}.")
        return default_mask * self.mask.to(default_mask.dtype)


class _ByAmount(BasePruningMethod):
    """`amount` is a number of elements or slices, or as a float their fraction."""

    def __init__(self, amount: float) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"amount is an int or a float, but got {amount!r}.")
        if not (amount >= 0 and (isinstance(amount, numbers.Integral) or amount <= 1)):
            raise ValueError(f"amount is a count or a fraction in [0, 1], but got {amount}.")
        self.amount: Any = amount

    def _without_lowest(self, scores: Tensor, mask: Tensor) -> Tensor:
        """`scores` broadcasts to `mask`."""
        total, amount = scores.numel(), self.amount
        count = int(amount) if isinstance(amount, numbers.Integral) else round(amount * total)
        if count > total:
            raise ValueError(f"amount is {count}, but only {total} are left to prune.")
        lowest = scores.detach().flatten().argsort(stable=True)[:count]
        return mask * mask.new_ones(total).index_fill(0, lowest, 0).view(scores.shape)


class RandomUnstructured(_ByAmount):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_lowest(torch.rand(t.shape), default_mask)


class L1Unstructured(_ByAmount):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_lowest(t.abs(), default_mask)


class RandomStructured(_ByAmount):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        shape = t.sum(_other_axes(t, self.dim), keepdim=True).shape
        return self._without_lowest(torch.rand(shape), default_mask)


class LnStructured(_ByAmount):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        norms = t.norm(self.n, _other_axes(t, self.dim), keepdim=True)
        return self._without_lowest(norms, default_mask)


def _other_axes(t: Tensor, dim: int) -> list[int]:
    if t.ndim < 2:
        raise ValueError(f"Structured pruning needs two axes or more, but got {t.shape}.")
    if not -t.ndim <= dim < t.ndim:
        raise IndexError(f"A tensor of {t.ndim} axes has no axis {dim}.")
    return [axis for axis in range(t.ndim) if axis != dim % t.ndim]


def _scores(weight: Tensor, scores: Tensor | None) -> Tensor:
    if scores is not None and scores.shape != weight.shape:
        raise ValueError(f"The scores are {scores.shape}, but the tensor is {weight.shape}.")
    return weight if scores is None else scores


def _find_hook(module: Any, name: str) -> tuple[int, BasePruningMethod] | tuple[None, None]:
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return key, hook
    return None, None


def _prune_remaining(method: Any, scores: Tensor, mask: Tensor) -> Tensor:
    remaining: Any = ...
    if method.PRUNING_TYPE == "unstructured":
        remaining = mask == 1
    elif method.PRUNING_TYPE == "structured":
        is_left = mask.sum(_other_axes(mask, method.dim)) != 0
        remaining = (*[slice(None)] * (method.dim % mask.ndim), is_left)
    elif method.PRUNING_TYPE != "global":
        raise ValueError(f"There is no PRUNING_TYPE {method.PRUNING_TYPE!r}.")
    mask = mask.to(scores.dtype, copy=True)
    mask[remaining] = method.compute_mask(scores[remaining], mask[remaining]).to(mask.dtype)
    return mask


def identity(module: M, name: str) -> M:
    Identity.apply(module, name)
    return module


def custom_from_mask(module: M, name: str, mask: Tensor) -> M:
    CustomFromMask.apply(module, name, mask)
    return module


def random_unstructured(module: M, name: str, amount: float) -> M:
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: M, name: str, amount: float, importance_scores: Any = None) -> M:
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: M, name: str, amount: float, dim: int) -> M:
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: M, name: str, amount: float, n: Any, dim: int, importance_scores: Any = None
) -> M:
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Any, str]],
    pruning_method: Any,
    importance_scores: dict[tuple[Any, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune the tensors that these pairs of a module and a name give, as if they were one."""
    method, places = pruning_method(**kwargs), list(parameters)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"{type(method).__name__} is not an unstructured method.")
    scores, masks = [], []
    for module, name in places:
        weight = getattr(module, name)
        scores.append(_scores(weight, (importance_scores or {}).get((module, name))).flatten())
        masks.append(getattr(module, f"{name}_mask", torch.ones_like(weight)).flatten())
    joined = _prune_remaining(method, torch.cat(scores), torch.cat(masks))
    for (module, name), mask in zip(places, joined.split([*map(len, masks)]), strict=True):
        custom_from_mask(module, name, mask.view(getattr(module, name).shape))


def remove(module: M, name: str) -> M:
    """Make the pruning of `name` permanent, and drop its hook and mask."""
    layer: Any = module
    key, hook = _find_hook(layer, name)
    if hook is None:
        raise ValueError(f"{name!r} of {type(module).__name__} is not pruned.")
    hook.remove(layer)
    del layer._forward_pre_hooks[key]
    return module


def is_pruned(module: Any) -> bool:
    hooks = (hook for each in module.modules() for hook in each._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)


publish_module(globals())

"""Forward mode: inside a `dual_level`, a tensor may carry a tangent."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.layers.transforms import parts_of, tangents_of
from jitloom._engine.tensor.aliasing import set_grad_fn
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.forward import DualLevel, reaching_back
from jitloom._engine.tensor.tape import GradNode, Leaf
from jitloom.torch._compat.absent import absent
from jitloom.torch._tensor.tensor import Tensor

__all__ = [
    "UnpackedDualTensor",
    "dual_level",
    "enter_dual_level",
    "exit_dual_level",
    "make_dual",
    "unpack_dual",
]


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


class _UserLevel(DualLevel):
    def __init__(self) -> None:
        super().__init__()
        self.roots: list[Tensor] = []
        """They own the nodes that were given tangents, so that the tape from there is kept."""


def _current(level: int | None = None) -> _UserLevel | None:
    refuse_capture("it uses autograd.forward_ad; func.jvp can be captured")
    found = next((each for each in CONTEXT.duals if type(each) is _UserLevel), None)
    if level not in (None, -1 if found is None else 0):
        raise GradientError(f"There is no dual level {level}.")
    return found


def enter_dual_level() -> int:
    """Begin the one level in which `make_dual` can be called."""
    if _current() is not None:
        raise GradientError("Dual levels cannot be nested.", hint="Nest torch.func.jvp instead.")
    _UserLevel().__enter__()
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """Drop all tangents."""
    if (current := _current(level)) is None:
        raise GradientError("No dual level has been entered.")
    current.__exit__()
    for node in current.forward_only:
        node.stopped = True
        node.cut()


class dual_level:  # noqa: N801
    """A context manager for `enter_dual_level` and `exit_dual_level`."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *error: object) -> None:
        exit_dual_level()


def checked_tangent(x: Tensor, tangent: Any) -> Tensor:
    """In the dtype of `x`."""
    if not isinstance(tangent, Tensor) or not (tangent.is_floating_point() or tangent.is_complex()):
        given = tangent.dtype if isinstance(tangent, Tensor) else f"a {type(tangent).__name__}"
        raise GradientError(f"A tangent must be a float or complex tensor, but got {given}.")
    if tangent.shape != x.shape:
        raise ShapeError(
            f"A tensor of shape {list(x.shape)} cannot have a tangent of {list(tangent.shape)}."
        )
    return tangent.to(x.dtype)


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A copy of `tensor` that carries `tangent`."""
    if (current := _current(level)) is None:
        raise GradientError("make_dual needs a dual level.", hint="Use `with dual_level():`.")
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"make_dual takes a float or complex tensor, but got {tensor.dtype}.")
    tangent, root = checked_tangent(tensor, tangent), tensor.clone()
    for part, share in zip(parts_of(root), parts_of(tangent), strict=True):
        if part._grad_node().stopped:
            set_grad_fn(part, GradNode())
            current.forward_only.append(part._grad_fn)
        current.seed(part._grad_fn, share._tracked())
    current.roots.append(root)
    return root.clone()


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """Its value without a tangent, and its tangent or None."""
    current = _current(level)
    if current is None or not any(current.carries(x._grad_node()) for x in parts_of(tensor)):
        return UnpackedDualTensor(tensor, None)
    (tangent,) = tangents_of(Tensor, current, [tensor], differentiable=CONTEXT.grad_enabled)
    return UnpackedDualTensor(
        _plain(current, tensor), None if tangent is None else _plain(current, tangent)
    )


def _plain(level: _UserLevel, x: Tensor) -> Any:
    """Without a tangent, but with any gradient that leads to a real leaf."""
    nodes = [part._grad_node() for part in parts_of(x)]
    if not (CONTEXT.grad_enabled and any(reaching_back(nodes, level.start, or_to=Leaf))):
        return x.detach()
    result = x.clone()
    for part in parts_of(result):
        level.seed(part._grad_node(), None)
    return result


__getattr__ = absent(__name__)

"""Backward passes: `backward`, which fills `.grad`, and `grad`, which returns gradients.

Under anomaly detection they run op by op, and stop at the first NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.layers.transforms import vmap_leaves
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.backward import Follower, free, ones_for, propagate
from jitloom._engine.tensor.base import log_binding
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.function import tensor_for
from jitloom._engine.tensor.saved import check_saved, saves_nothing
from jitloom._engine.tensor.tape import STOPPED, GradNode, Leaf, Tracked
from jitloom._engine.tensor.vmap import is_mapping
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.tensor import Tensor


class set_detect_anomaly:  # noqa: N801
    """Takes effect as soon as it is made, and ends with its `with` block if it has one."""

    _settings: ClassVar[tuple[bool, bool]] = False, True

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._outer, set_detect_anomaly._settings = self._settings, (mode, check_nan)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        set_detect_anomaly._settings = self._outer


def detect_anomaly(check_nan: bool = True) -> set_detect_anomaly:
    return set_detect_anomaly(True, check_nan)


def is_anomaly_enabled() -> bool:
    return set_detect_anomaly._settings[0]


def _anomaly_detection() -> AbstractContextManager[None]:
    if not all(set_detect_anomaly._settings):
        return nullcontext()
    from jitloom.insight import detect_nan  # noqa: PLC0415 - keeps the import of torch quick

    return detect_nan()


class _DueReplicas:
    """Of `DistributedDataParallel`. Plain state, so that `torch.compile` can replay its changes."""

    def __init__(self) -> None:
        self.replicas: tuple[Any, ...] = ()
        """Those that have run since their gradients were last averaged."""

    def mark(self, replica: Any, *, is_due: bool) -> None:
        others = tuple([each for each in self.replicas if each is not replica])
        self.replicas = (*others, replica) if is_due else others


DUE = _DueReplicas()


def _is_sparse(x: Any) -> bool:
    return hasattr(x, "_leaf_entries")


def as_sequence(tensors: Any) -> Sequence[Any]:
    is_one = tensors is None or isinstance(tensors, Tensor) or _is_sparse(tensors)
    return (tensors,) if is_one else tuple(tensors)


def _seeds(outputs: Any, gradients: Any) -> list[tuple[GradNode, Tracked]]:
    outputs = as_sequence(outputs)
    given = [None] * len(outputs) if gradients is None else as_sequence(gradients)
    if len(given) != len(outputs):
        raise GradientError(f"Got {len(given)} gradients for {len(outputs)} outputs.")
    seeds = []
    for number, (output, seed) in enumerate(zip(outputs, given, strict=True)):
        if not output.requires_grad:
            raise GradientError(f"Output {number} does not require grad and has no grad_fn.")
        if seed is None:
            if output.numel() != 1 or output.is_complex():
                raise GradientError(
                    f"A gradient is implied only for one real number, but output {number} is "
                    f"{output.dtype} of shape {list(output.shape)}.",
                    hint="Pass its gradient, or sum it first.",
                )
            seeds.append((output._grad_node(), ones_for(output._stored)))
            continue
        if seed.shape != output.shape:
            raise ShapeError(
                f"Output {number} has shape {list(output.shape)}, but its gradient has "
                f"{list(seed.shape)}."
            )
        seed = seed.to(output.dtype)
        for part, share in zip(output._parts or (output,), seed._parts or (seed,), strict=True):
            if part.requires_grad:
                seeds.append((part._grad_node(), share._tracked()))
    return seeds


def run(
    seeds: Sequence[tuple[GradNode, Tracked]],
    wanted: Collection[GradNode] | None,
    retain_graph: bool | None,
    create_graph: bool,
    boundary: int = 0,
    follower: Follower | None = None,
) -> dict[GradNode, Tracked]:
    has_tangents = bool(CONTEXT.duals)  # then the gradients have them too, and need the tape
    outer = CONTEXT.grad_enabled  # restored here: Ctrl-C can cut a context manager's exit short
    try:
        CONTEXT.grad_enabled = create_graph  # for the Python that runs on the way
        with _anomaly_detection():
            grads, path = propagate(
                seeds,
                wanted,
                differentiable=create_graph or has_tangents,
                boundary=boundary,
                inspect=check_saved,
                follower=follower,
            )
    finally:
        CONTEXT.grad_enabled = outer
    if not (has_tangents or (create_graph if retain_graph is None else retain_graph)):
        free([each for each in path if not saves_nothing(each)])
    return grads


def _targets(inputs: Any) -> list[Tensor]:
    """The real tensors that `inputs` consist of."""
    tensors = as_sequence(inputs)
    if not tensors or not all(x.requires_grad for x in tensors):
        raise GradientError("Gradients need one or more inputs, each of which requires grad.")
    return [part for x in tensors for part in x._parts or (x,)]


def _undo_grad(x: Tensor, new: Value, _: Value, earlier: Tensor | None) -> None:
    if x._grad is not None and x._grad._stored is new:
        x._grad = earlier


def accumulate(x: Tensor, grad: Tracked, *, differentiable: bool) -> None:
    outer = CONTEXT.grad_enabled
    try:
        CONTEXT.grad_enabled = differentiable
        share = tensor_for(Tensor, grad) if differentiable else Tensor._of(grad[0], STOPPED)
        with LOCK:
            earlier = x._grad
            if earlier is None or differentiable:
                x._grad = share if earlier is None else earlier + share
                log_binding(_undo_grad, x, x._grad, earlier)
            else:
                earlier._write(earlier + share)
    finally:
        CONTEXT.grad_enabled = outer


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add the gradient to `.grad` of each of `inputs`, or of every leaf."""
    if is_mapping():
        raise GradientError(
            "backward() cannot be called inside vmap, since .grad has no room for each slice.",
            hint="Use torch.func.grad, or call it on what vmap returns.",
        )
    wanted = None if inputs is None else {x._grad_node(): None for x in _targets(inputs)}
    seeds = _seeds(tensors, grad_tensors)
    averaging = None
    if DUE.replicas:
        from jitloom.torch.autograd._ddp import Averaging  # noqa: PLC0415 - slow to import

        averaging = Averaging([root for root, _ in seeds], wanted)
    grads = run(seeds, wanted, retain_graph, create_graph, follower=averaging)
    if averaging is not None:
        averaging.finish(grads)
    for node, grad in grads.items():
        x = node.owner()
        if isinstance(x, Tensor) and x._grad_fn is node and not x._retains_grad:
            accumulate(x, grad, differentiable=create_graph)
            if type(node) is Leaf and node.hook is not None:
                node.hook.accumulated(x)  # type: ignore[attr-defined]


def _for_each_row(pull: Callable[[list[Any]], Sequence[Any]], seeds: Any) -> tuple[Any, ...]:
    given = as_sequence(seeds)

    def function(rows: list[Any]) -> tuple[Sequence[Any], list[int | None]]:
        grads = pull(rows)
        return grads, [None if each is None else 0 for each in grads]

    axes = [None if each is None else 0 for each in given]
    with Mode(True):
        return tuple(vmap_leaves(Tensor, function, given, axes, "same", None))


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of the outputs for each input. No `.grad` of a leaf changes."""
    if not only_inputs:
        raise unsupported("autograd.grad with only_inputs=False")
    given = as_sequence(inputs)
    if is_grads_batched:
        settings = retain_graph, create_graph, True, allow_unused, False, materialize_grads
        return _for_each_row(lambda seeds: grad(outputs, given, seeds, *settings), grad_outputs)
    inputs = [x._leaf_entries() if _is_sparse(x) else x for x in given]
    wanted = {x._grad_node(): None for x in _targets(inputs)}
    grads = run(_seeds(outputs, grad_outputs), wanted, retain_graph, create_graph)
    results: list[Tensor | None] = []
    for number, x in enumerate(inputs):
        found = [grads.get(part._grad_node()) for part in x._parts or (x,)]
        if not any(found) and not materialize_grads:
            if not allow_unused:
                raise GradientError(
                    f"The outputs do not depend on input {number}.",
                    hint="Pass allow_unused=True to get None for it.",
                )
            results.append(None)
            continue
        with Mode(create_graph):
            parts = [
                tensor_for(Tensor, each) if each else x.real.new_zeros(x.shape) for each in found
            ]
        result = Tensor._from_parts(*parts) if x._parts else parts[0]
        results.append(result if x is given[number] else given[number]._as_gradient(result))
    return tuple(results)

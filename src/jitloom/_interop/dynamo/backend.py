"""The function that Dynamo calls with each graph, and the report on what ran where."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from jitloom._interop.dynamo import nodes
from jitloom._interop.dynamo.steps import InPyTorch, Segment, Step
from jitloom.insight._tables import counted

_MODES = None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"


class Fallback(NamedTuple):
    """An op that ran in PyTorch."""

    op: str
    reason: str
    line: str


@dataclass(repr=False)
class Explanation:
    """What one call ran. Printing it lists the ops that stayed in PyTorch."""

    graphs: int = 0
    """Each graph break of Dynamo's adds one."""
    compiled_ops: int = 0
    kernels: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)

    def __repr__(self) -> str:
        summary = (
            f"{counted(self.graphs, 'graph')}: {counted(self.compiled_ops, 'op')} in "
            f"{counted(self.kernels, 'kernel')}, and {len(self.fallbacks)} in PyTorch"
        )
        rows = Counter(self.fallbacks).items()
        return "\n  ".join([summary, *(f"{n} x {x.op} at {x.line}: {x.reason}" for x, n in rows)])

    def _add(self, step: Step) -> None:
        if isinstance(step, Segment):
            self.compiled_ops += len(step.nodes)
            self.kernels += step.latest.launch.kernel_count if step.latest else 0
        elif step.is_op:
            node = step.node
            self.fallbacks.append(Fallback(nodes.name_of(node), step.reason, nodes.line_of(node)))


class _Observer(threading.local):
    explanation: Explanation | None = None


_OBSERVER = _Observer()


class CompiledGraph:
    def __init__(self, module: GraphModule) -> None:
        everything: list[Node] = list(module.graph.nodes)
        self._module, self._output = module, everything[-1]
        self._inputs = [node for node in everything if node.op == "placeholder"]
        self._constants = {
            x: attrgetter(str(x.target))(module) for x in everything if x.op == "get_attr"
        }
        """Subgraphs, and weights where Inductor's freezing is on."""
        body = [node for node in everything if node.op.startswith("call_")]
        body.sort(key=lambda node: not nodes.unwraps_float(node))  # or each would end a segment
        positions = {node: n for n, node in enumerate([*body, self._output])}
        self._steps: list[Step] = []
        for reason, run in groupby(body, nodes.obstacle):
            if reason is None:
                self._steps.append(Segment([*map(nodes.Op, run)], positions))
            else:
                self._steps += [InPyTorch(node, reason, positions) for node in run]

    def __call__(self, *args: Any) -> Any:
        values, waiting = dict(zip(self._inputs, args, strict=True)), self._steps[::-1]
        values.update(self._constants)
        if explanation := _OBSERVER.explanation:
            explanation.graphs += 1
        while waiting:
            if instead := (step := waiting.pop()).run(values):
                waiting += reversed(instead)
            elif explanation:
                explanation._add(step)
        return map_arg(self._output.args[0], values.__getitem__)


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="jitloom")` calls. Every `mode` is the same."""
    if mode not in _MODES or options:
        raise ValueError(f"The jitloom back end has no mode={mode!r} with options={options!r}.")
    return CompiledGraph(graph).__call__


def explain(compiled: Callable[..., Any], /, *args: Any, **keywords: Any) -> Explanation:
    """Call what `torch.compile` has returned, and report which ops stayed in PyTorch, and why."""
    outer, explanation = _OBSERVER.explanation, Explanation()
    _OBSERVER.explanation = explanation
    try:
        compiled(*args, **keywords)
    finally:
        _OBSERVER.explanation = outer
    return explanation

"""An optimiser's step as a transaction: every tensor is updated, or none is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.call import call_for
from jitloom._engine.ir.composite import Attributes, Composite
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.call_sites import user_site
from jitloom._engine.runtime.checks import FAILED, PENDING_CHECKS, UNDO_LOG
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.state import declare_state
from jitloom._engine.runtime.value import Value, next_serial, number
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import STOPPED, GradNode


@opaque
@intrinsic
class Updates:
    """What the step writes in other ways, once this is made, is undone as well if a check fails."""

    def __init__(self) -> None:
        self._start = next_serial()
        self._undo: list[tuple[TensorBase, GradNode, Value, int]] = []

    def add(
        self,
        op: Composite[..., Any],
        state: Sequence[TensorBase],
        others: Sequence[TensorBase | float | None],
        attributes: Attributes = (),
    ) -> None:
        """Rebind `state`, as leaves, to `op(*state, *others)`, which must read all of it."""
        device = PLACEMENT.device
        values: list[Any] = []
        for x in (*state, *others):
            if isinstance(x, TensorBase):
                storage = x._storage
                values.append(storage.stored if storage.backing is None else storage.value)
            else:
                values.append(None if x is None else number(x, device))
        for x in state:
            if x._storage.stored.call is not None:
                declare_state(x)
        call = call_for(op, tuple([value and value.type for value in values]), attributes)
        outputs = record(call, values, device, user_site())
        borrowed = {n: x for n, x in enumerate(state) if x._storage.backing is not None}
        try:
            with LOCK:
                if PENDING_CHECKS:  # one entry stands for all of these writes
                    UNDO_LOG.log(Updates._restore, self, outputs[0], values[0])
                try:
                    UNDO_LOG.is_logging = False
                    for n, x in enumerate(state):
                        if n not in borrowed:
                            # The old value is found through the new: a reference forbids its reuse.
                            self._undo.append((x, x._grad_fn, outputs[n], n))
                            x._rebind(outputs[n], STOPPED if x._grad_fn.stopped else GradNode())
                finally:
                    UNDO_LOG.is_logging = True
            if borrowed:  # each write is made at once, so compute them all together first
                del values
                LIVE_TENSORS.flush_all([outputs[position] for position in borrowed])
            for position, x in borrowed.items():
                x._rebind(outputs[position], STOPPED if x._grad_fn.stopped else GradNode())
        except BaseException:  # Ctrl-C, or a bad index
            self.roll_back()
            raise

    def commit(self) -> None:
        """Compute the new state, and whatever else the program holds."""
        try:
            LIVE_TENSORS.flush_all()
        except BaseException:
            # A step that ran in several plans cannot go back, so its rest stays pending.
            outputs = [output for _, _, output, _ in self._undo]
            is_begun = any(output.call is None for output in outputs)
            if not is_begun or any(output.status is FAILED for output in outputs):
                self.roll_back()
            raise
        finally:
            self._undo.clear()

    def roll_back(self) -> None:
        if PENDING_CHECKS:
            UNDO_LOG.undo_since(self._start)
        self._restore()

    def _restore(self, *_: object) -> None:
        for x, node, output, position in reversed(self._undo):
            if output.call is not None and x._stored is not output.args[0].args[position]:
                x._rebind(output.args[0].args[position], node)
        self._undo.clear()

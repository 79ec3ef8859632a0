"""A report on the kernels that would compute some arrays."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK
from jitloom._engine.runtime.flush import preview
from jitloom._engine.runtime.pending import gather
from jitloom._engine.tensor.base import TensorBase
from jitloom.insight._tables import counted

# The drawing is imported on first use, so that every other program starts sooner.
# ruff: noqa: PLC0415
if TYPE_CHECKING:
    from jitloom.insight._diagram import Box


@dataclass(frozen=True)
class KernelReport:
    """One kernel of an `Explanation`."""

    source: str
    ops: list[str]
    """The recorded ops that have a part in this kernel, in the order of recording."""
    lines: list[str]
    """Where the program called them, as "file:line"."""
    schedule: Any = field(default=None, compare=False)
    """How its loops run: vectors, blocking, threads. None if it has no loops of its own."""
    library_call: Any = field(default=None, compare=False)
    """The GEMM, convolution, sort or collective that it calls, if any."""

    def __str__(self) -> str:
        details = [f"at {line}" for line in self.lines]
        details += [f"calls {self.library_call}"] if self.library_call else []
        details += [f"runs {self.schedule}"] if self.schedule else []
        return "\n  ".join([", ".join(self.ops), *details]) + f"\n\n{self.source}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """Printing it gives the kernels as text. A notebook shows it as the page of `html`."""

    kernels: list[KernelReport]
    temporary_bytes: int
    """The memory needed between the kernels, apart from inputs and results."""
    _boxes: list[Box] = field(default_factory=list, compare=False)

    def html(self) -> str:
        """One self-contained page that draws the fused graph beside the kernels' source."""
        from jitloom.insight._diagram import page

        return page(self._summary(), self._boxes, [kernel.source for kernel in self.kernels])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page of `html` to a file."""
        Path(path).write_text(self.html(), "utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        kernels = (f"kernel {n}: {kernel}" for n, kernel in enumerate(self.kernels))
        return "\n\n".join([self._summary(), *kernels])

    def _repr_html_(self) -> str:
        from jitloom.insight._diagram import inline

        return inline(self.html(), self._boxes)

    def _summary(self) -> str:
        return f"{counted(len(self.kernels), 'kernel')}, {self.temporary_bytes:,} temporary bytes"


def explain(*vars: TensorBase, device: str | None = None) -> Explanation:
    """The kernels that reading `vars` would run, on their own device or on `device`.

    Nothing is compiled or run. What has already been computed needs no kernel.
    """
    from jitloom.insight._diagram import diagram

    for each in vars:
        if not isinstance(each, TensorBase):
            raise TypeError(f"explain takes Vars, but got a {type(each).__name__}.")
    roots = [each._stored for each in vars]
    with LOCK:
        found = preview(roots, device_named(device) if device else None)
        if found is None:
            return Explanation([], 0)
        binding, calls = found
        run = binding.describe(calls)
        boxes = diagram(run, gather(root for root in roots if root.call is not None))
    kernels = []
    for kernel, box in zip(binding.plan.kernels, boxes, strict=True):
        ops = [vertex for vertex in box.vertices if not vertex.is_input]
        names, lines = [op.name for op in ops], list(dict.fromkeys(op.line for op in ops))
        kernels.append(
            KernelReport(kernel.source, names, lines, kernel.schedule, kernel.library_call)
        )
    return Explanation(kernels, binding.plan.temporary_bytes(binding.sizes), boxes)

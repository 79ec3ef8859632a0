"""A report on the kernels that would compute some arrays."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.devices import device_named
from jitloom._engine.handles.handle import Handle
from jitloom._engine.runtime.flush import preview
from jitloom._engine.runtime.sites import describe


@dataclass(frozen=True)
class KernelReport:
    source: str
    ops: list[str]
    """The recorded ops that have a part in this kernel, in the order of recording."""
    lines: list[str]
    """Where the program called them, as "file:line"."""

    def __str__(self) -> str:
        return "\n".join(
            [", ".join(self.ops), *(f"  at {line}" for line in self.lines), "", self.source]
        )


@dataclass(frozen=True, repr=False)
class Explanation:
    kernels: list[KernelReport]
    temporary_bytes: int
    """The memory needed between the kernels, apart from inputs and results."""

    def __repr__(self) -> str:
        count = len(self.kernels)
        head = f"{count} kernel{'s' * (count != 1)}, {self.temporary_bytes:,} temporary bytes"
        return "\n\n".join([head, *(f"kernel {n}: {k}" for n, k in enumerate(self.kernels))])


def explain(*vars: Handle, device: str | None = None) -> Explanation:
    """The kernels that reading `vars` would run, on their own device or on `device`.

    Nothing is compiled or run. What has already been computed needs no kernel.
    """
    for each in vars:
        if not isinstance(each, Handle):
            raise TypeError(f"explain takes Vars, but got a {type(each).__name__}.")
    found = preview([each._stored for each in vars], device_named(device) if device else None)
    if found is None:
        return Explanation([], 0)
    binding, calls = found
    kernels = []
    for kernel in binding.plan.kernels:
        fused = [calls[origin] for origin in sorted(kernel.origins) if origin >= 0]
        ops = [str(getattr(value.call, "op", "")) for value in fused]
        lines = dict.fromkeys(describe(value.site) for value in fused)
        kernels.append(KernelReport(kernel.source, ops, list(lines)))
    return Explanation(kernels, binding.plan.temporary_bytes(binding.sizes))

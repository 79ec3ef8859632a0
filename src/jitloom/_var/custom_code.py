"""`jt.code`: an op whose body is C++ or CUDA."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, overload

from jitloom._engine.errors import DeviceError, GradientError, ShapeError
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.external import with_partials
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.records import Tracked
from jitloom._var import tensor
from jitloom._var.flags import flags
from jitloom._var.output_types import check_gradient_count, output_types, var_list
from jitloom._var.placement import is_gpu

if TYPE_CHECKING:
    from jitloom._jittor.custom.frame import OutputType
    from jitloom._jittor.custom.run import Operand, Results
    from jitloom._var.tensor import Var

_ONLY_TUNING = "-O", "-W", "-g", "-march", "-mtune", "-fopenmp", "-funroll"


@dataclass(frozen=True)
class _Sources:
    """The text for each device: "cpu" and "cuda"."""

    bodies: dict[str, str]
    headers: dict[str, str]
    options: tuple[str, ...]
    data: dict[str, float]
    label: str = "src"

    def run(
        self,
        inputs: Sequence[Operand],
        new_outputs: Sequence[OutputType],
        given_outputs: Sequence[Operand] = (),
        aliases: Mapping[str, str] | None = None,
    ) -> Results:
        from jitloom._jittor.custom.code import Code  # noqa: PLC0415 - rarely needed
        from jitloom._jittor.custom.run import run_code  # noqa: PLC0415

        kind = "cuda" if is_gpu(PLACEMENT.device) and self.bodies["cuda"] else "cpu"
        if not self.bodies[kind]:
            raise DeviceError(
                f"code has only cuda_{self.label}, but the device is {PLACEMENT.device.name}.",
                hint=f"Set flags.use_cuda = 1 on a machine with a GPU, or give cpu_{self.label}.",
            )
        texts = self.bodies[kind], f"{kind}_{self.label}", self.headers[kind], f"{kind}_header"
        code = Code(*texts, self.options, tuple((aliases or {}).items()))
        return run_code(code, inputs, new_outputs, given_outputs, self.data, kind == "cuda")

    def gradient(
        self, position: int, inputs: list[Value], outputs: list[Value], number: int, seed: Value
    ) -> Value:
        aliases = {f"pout{n}": f"in{len(inputs) + 1 + n}" for n in range(len(outputs))}
        aliases |= {"dout": f"in{len(inputs)}", "pout": aliases[f"pout{number}"]}
        wanted, operands = inputs[position].type, list(enumerate([*inputs, seed, *outputs]))
        results = self.run(operands, [(wanted.shape, wanted.dtype)], (), aliases)
        if results.written.keys() - {len(inputs)}:  # `dout` may serve as scratch memory
            raise GradientError(
                f"code's {self.label} wrote to an input or an output of the forward pass.",
                hint="A gradient source may write only to `out` and `dout`.",
            )
        return results.outputs[0]


@overload
def code(
    shape: Any,
    dtype: Any,
    inputs: Sequence[Var] = (),
    cpu_src: str = "",
    cpu_grad_src: Sequence[str] = (),
    cpu_header: str = "",
    cuda_src: str = "",
    cuda_grad_src: Sequence[str] = (),
    cuda_header: str = "",
    data: Mapping[str, float] | None = None,
) -> Any: ...
@overload
def code(
    inputs: Sequence[Var] = (),
    outputs: Sequence[Var] = (),
    cpu_src: str = "",
    cpu_grad_src: Sequence[str] = (),
    cpu_header: str = "",
    cuda_src: str = "",
    cuda_grad_src: Sequence[str] = (),
    cuda_header: str = "",
    data: Mapping[str, float] | None = None,
) -> list[Var]: ...
@overload
def code(*, shapes: Sequence[Any], dtypes: Sequence[Any], **kwargs: Any) -> list[Var]: ...
def code(*args: Any, **kwargs: Any) -> Any:
    """An op whose body is C++, or CUDA. It runs at the call.

    `code(shape, dtype, inputs, ...)` returns a Var, and `code(shapes, dtypes, inputs, ...)` a
    list. `code(inputs, outputs, ...)` starts from the elements of `outputs`, points these Vars at
    the results and returns them. The other arguments are `cpu_src`, `cpu_grad_src`, `cpu_header`,
    `cuda_src`, `cuda_grad_src`, `cuda_header` and `data`.
    """
    second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
    if "outputs" in kwargs or any(isinstance(each, TensorBase) for each in second):
        return _into_outputs(*args, **kwargs)
    renamed = {"shapes": "shape", "dtypes": "dtype"}
    return _into_new(*args, **{renamed.get(name, name): value for name, value in kwargs.items()})


def _into_new(shape: Any, dtype: Any, inputs: Sequence[Var] = (), *args: Any, **kwargs: Any) -> Any:
    types, is_list = output_types("code", shape, dtype)
    for extents, _ in types:
        if min(extents[1:], default=0) < 0:
            raise ShapeError(
                f"code got shape {list(extents)}; only its first extent may be negative."
            )
    results = _apply(var_list("code", "inputs", inputs), types, [], *args, **kwargs)
    return results if is_list else results[0]


def _into_outputs(
    inputs: Sequence[Var] = (), outputs: Sequence[Var] = (), *args: Any, **kwargs: Any
) -> list[Var]:
    targets = var_list("code", "outputs", outputs)
    if not targets:
        raise ValueError("code needs at least one output.")
    results = _apply(var_list("code", "inputs", inputs), [], targets, *args, **kwargs)
    for target, result in zip(targets, results, strict=True):
        target._assign(result, keep_history=result._grad_fn.step is not None)
    return targets


def _apply(
    inputs: list[Var],
    new_outputs: Sequence[OutputType],
    given_outputs: list[Var],
    /,
    cpu_src: str = "",
    cpu_grad_src: Sequence[str] = (),
    cpu_header: str = "",
    cuda_src: str = "",
    cuda_grad_src: Sequence[str] = (),
    cuda_header: str = "",
    data: Mapping[str, float] | None = None,
) -> list[Var]:
    check_gradient_count("code", "cpu_grad_src", cpu_grad_src, len(inputs))
    check_gradient_count("code", "cuda_grad_src", cuda_grad_src, len(inputs))
    for text in (cpu_src, cpu_header, cuda_src, cuda_header, *cpu_grad_src, *cuda_grad_src):
        if not isinstance(text, str):
            raise TypeError(f"code takes its sources as strings, but got a {type(text).__name__}.")
    if not (cpu_src or cuda_src):
        raise ValueError("code needs cpu_src or cuda_src.")
    given = [*inputs, *given_outputs]
    sources = _Sources(
        {"cpu": cpu_src, "cuda": cuda_src},
        {"cpu": cpu_header, "cuda": cuda_header},
        compiler_options(*(vars(each).get("_compile_options", {}) for each in given)),
        _numbers(data or {}),
    )

    with LOCK:
        ran = sources.run(operands_of(inputs), new_outputs, operands_of(given_outputs))
        tracked = after_writes(inputs, ran)

    partials = []
    for n in range(len(inputs)):
        bodies = {
            "cpu": "".join(cpu_grad_src[n : n + 1]),
            "cuda": "".join(cuda_grad_src[n : n + 1]),
        }
        rule = replace(sources, bodies=bodies, label=f"grad_src[{n}]")
        partials.append(partial(rule.gradient, n) if any(bodies.values()) else None)
    results = with_partials("code", tensor.Var, tracked, ran.outputs, partials)
    for result in results:
        vars(result)["_compiled_with"] = sources.options
    return results


def operands_of(given: Sequence[Var]) -> list[Operand]:
    return [(id(each), each._storage.value) for each in given]


def after_writes(inputs: Sequence[Var], results: Results) -> list[Tracked]:
    """Give each input what the code wrote to it. As in Jittor, autograd does not notice."""
    for each in inputs:
        if id(each) in results.written:
            each._rebind(results.written.pop(id(each)), each._grad_fn)
    return [each._tracked() for each in inputs]


def _numbers(data: Mapping[str, float]) -> dict[str, float]:
    for key, value in data.items():
        if not isinstance(key, str) or not isinstance(value, Real):
            raise TypeError(f"code takes data as names and numbers, but got {key!r}: {value!r}.")
    return {key: float(value) for key, value in data.items()}


def compiler_options(*others: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments in the "FLAGS:" keys of `flags.compile_options` and of `others`."""
    keys = dict.fromkeys(key for each in (flags.compile_options, *others) for key in each)
    chosen = [key.removeprefix("FLAGS:") for key in keys if key.startswith("FLAGS:")]
    return tuple([word for text in chosen for word in shlex.split(text)])


def set_options(x: Var, options: Mapping[str, Any]) -> None:
    used = vars(x).get("_compiled_with")
    late = [word for word in compiler_options(options) if used is not None and word not in used]
    if late:
        message = (
            f"The code that made this Var has already been compiled, without {shlex.join(late)}. "
            "Put the FLAGS on one of its inputs, or call it inside flag_scope(compile_options=...)."
        )
        if not all(word.startswith(_ONLY_TUNING) for word in late):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    vars(x)["_compile_options"] = dict(options)


def get_options(x: Var) -> Any:
    return vars(x).setdefault("_compile_options", {})

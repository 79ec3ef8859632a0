"""Run a case on PyTorch and on jitloom, and say how they differ."""

import ast
import io
import linecache
import tempfile
import warnings
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch as real_torch
from native_library import Library
from onnx_runtime import Session

import jitloom as jt
import jitloom.torch
from fuzzing.generation import REFUSALS
from fuzzing.program import MOST_ELEMENTS, Scope, gradients, to_numpy
from jitloom._capture.serialize import writer
from jitloom._interop.exporting import export
from jitloom.jit import RetraceWarning
from jitloom.torch._compat.compile import PYTORCH
from jitloom.torch._compat.dynamic_shapes import signature_for, traced_signature

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}


class UnfitError(Exception):
    """PyTorch refuses the case, so it has no right answer."""


def on_pytorch(case):
    scope = Scope(real_torch, case)
    try:
        for line in case.lines:
            outputs = scope.execute([line])
            if any(y.numel() > MOST_ELEMENTS for y in outputs):
                raise UnfitError
        return [*scope.peeked, *map(to_numpy, [*outputs, *scope.gradients(outputs)])]
    except (*REFUSALS, NameError) as error:
        raise UnfitError from error


def changes_a_saved_tensor(case):
    """Whether a backward pass of PyTorch's reads a tensor that has changed since it was saved."""
    changed = []

    def unpack(saved):
        x, before = saved
        changed.append(to_numpy(x).tobytes() != before)
        return x

    def pack(x):
        return x.detach(), to_numpy(x).tobytes()

    with real_torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        on_pytorch(case)
    return any(changed)


def lazily(case, inputs=None):
    scope = Scope(jitloom.torch, case, inputs)
    outputs = scope.execute(case.lines)
    return [*scope.peeked, *read_together([*outputs, *scope.gradients(outputs)])]


def statically(case, *, gradients_inside=False):
    """The second call of the program as a function, and its gradients."""
    for _ in range(2):
        scope, inputs, source = as_function(case, gradients_inside)
        with warnings.catch_warnings(action="ignore", category=RetraceWarning):
            outputs = _converted(source, case.real)(inputs, case.sizes)
    return read_together([*outputs, *(() if gradients_inside else scope.gradients(outputs))])


def _with_named_inputs(case):
    """A scope, the program as a function of one dict, that dict, and what to save it for."""
    scope, inputs, source = as_function(case, gradients_inside=False)
    program, named = defined(source, case.real), {str(tag): x for tag, x in inputs.items()}

    def by_name(named):
        return program({int(tag): x for tag, x in named.items()}, case.sizes)

    fixed = signature_for(by_name, [named], {}, None)
    return scope, by_name, named, traced_signature([named], {}) if case.seed % 2 else fixed


def from_a_file(case):
    """The program, saved and loaded, and its gradients from outside."""
    scope, program, inputs, signature = _with_named_inputs(case)
    writer.save(program, file := io.BytesIO(), signature, PYTORCH)
    outputs = jitloom.torch.jit.load(io.BytesIO(file.getvalue()))(inputs)
    # It may give a gradient of zero where the function has none, but must not lack one.
    pairs = zip(outputs, program(inputs), strict=True)
    outputs = [y if z.requires_grad else y.detach() for y, z in pairs]
    return read_together([*outputs, *scope.gradients(outputs)])


def in_onnx_runtime(case):
    return _exported(case, "program.onnx", Session)


def in_a_library(case):
    return _exported(case, "program.so", Library)


def _exported(case, file, load):
    _, program, inputs, signature = _with_named_inputs(case)
    if not results_on_pytorch(case):  # a graph needs an output
        return []
    with tempfile.TemporaryDirectory() as folder:
        export(program, f"{folder}/{file}", signature, PYTORCH)
        return load(f"{folder}/{file}")(*[x.detach().numpy() for x in inputs.values()])


def results_on_pytorch(case):
    """Without the gradients."""
    on_pytorch(case)
    return list(map(to_numpy, Scope(real_torch, case).execute(case.lines)))


def as_function(case, gradients_inside, torch=jitloom.torch):
    """A scope, its inputs by tag, and the source of `program(inputs, n)`."""
    trial, scope = Scope(real_torch, case), Scope(torch, case)
    trial.execute(case.lines)
    inputs = {tag: scope.data(tag, *request) for tag, request in trial.requests.items()}
    body = [ast.unparse(_InputsAsArguments().visit(ast.parse(line))) for line in case.lines]
    body.append(f"results = [{', '.join(trial.held())}]")
    if gradients_inside:
        body.append(f"results += gradients(torch, inputs, results, {case.order}, is_captured=True)")
    return scope, inputs, "\n    ".join(["def program(inputs, n):", *body, "return results\n"])


class _InputsAsArguments(ast.NodeTransformer):
    """So that sizes reach the function as shapes, which become symbols."""

    def visit_Call(self, node):
        if getattr(node.func, "id", None) != "data":
            return self.generic_visit(node)
        return ast.Subscript(ast.Name("inputs"), node.args[0])


def defined(source, real, torch=jitloom.torch):
    path = f"<program {hash(source)}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    names = {"torch": torch, "F": torch.nn.functional, "real": getattr(torch, real)}
    names["gradients"] = gradients
    exec(compile(source, path, "exec"), names)
    return names["program"]


@lru_cache(maxsize=1)
def _converted(source, real):
    return jitloom.torch.compile(defined(source, real), fullgraph=True)


def read_together(tensors):
    copies = [x.detach().clone() for x in tensors]
    jt.sync([x.as_var() for x in copies])
    return [np.array(x.numpy()) for x in copies]


def difference(got, want, slack):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)} should be {want.dtype}{list(want.shape)}"
    finite = np.isfinite(want)
    scale = max(np.abs(want[finite]).max(initial=0), 1)
    limit = TOLERANCES[want.dtype.name] * scale + slack
    wrong = ~np.isclose(got, want, 0, limit, equal_nan=True)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        return f"{wrong.sum()} of {want.size} differ: at {at}, {got[at]} should be {want[at]}"
    return None


def rounding_noise(case, expected, oracle):
    """For each result, how far PyTorch's own is from the one that it gives in float64."""
    exact = oracle(replace(case, real="float64"))
    with np.errstate(all="ignore"):
        pairs = zip(expected, exact, strict=True)
        return [np.nan_to_num(np.abs(a - b), posinf=0).max(initial=0) for a, b in pairs]


def complaint(case, run, oracle=on_pytorch):
    """What is wrong with the results of `run(case)`, or None."""
    expected = oracle(case)
    try:
        actual = run(case)
    except Exception as error:
        if "modified by an inplace" in str(error) and changes_a_saved_tensor(case):
            return None
        return f"{type(error).__name__}: {error}"
    if len(actual) != len(expected):
        return f"Count: {len(actual)} results should be {len(expected)}"
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        if difference(*pair, 0) and (
            found := difference(*pair, 8 * rounding_noise(case, expected, oracle)[number])
        ):
            return f"Value: of result {number}, {found}"
    return None

"""Random programs under nested transforms. PyTorch runs each transform as the loop it stands for.

A transform takes a function of a list of tensors and gives another, so they nest in any order.
"""

import random
import re
import warnings
from functools import partial

import torch as real_torch

import jitloom.torch
from fuzzing.checking import UnfitError, as_function, defined, on_pytorch, read_together
from fuzzing.generation import REFUSALS
from fuzzing.program import gradients, to_numpy
from jitloom._engine.layers.scan import scan as scan_driver
from jitloom.jit import RetraceWarning


def _variants(x):
    """Three that are as exact as `x`, and as valid as an index."""
    return [x, x.flatten().flip(0).view(x.shape), x.flatten().roll(1).view(x.shape)]


def _some(inputs, salt):
    """The bits of `salt` choose, and -1 has them all."""
    return [n for n in range(len(inputs)) if (salt >> n) & 1 or n == salt % len(inputs)]


def _with(inputs, places, others):
    replaced = dict(zip(places, others, strict=True))
    return [replaced.get(n, x) for n, x in enumerate(inputs)]


def _each_variant(function, inputs, places):
    rows = zip(*[_variants(inputs[n]) for n in places], strict=True)
    results = [function(_with(inputs, places, row)) for row in rows]
    return [real_torch.stack(column) for column in zip(*results, strict=True)]


def vmap(torch, salt, function, inputs):
    places, axis = _some(inputs, salt), -(salt % 2)
    if torch is real_torch:
        return _each_variant(function, inputs, places)
    stacks = [torch.stack(_variants(inputs[n]), axis) for n in places]
    mapped = torch.vmap(lambda row: function(_with(inputs, places, row)), axis)
    return mapped(stacks)


def scan(torch, salt, function, inputs):
    places = _some(inputs, salt)
    if torch is real_torch:
        return _each_variant(function, inputs, places)
    stacks = [torch.stack(_variants(inputs[n])) for n in places]

    def step(_, row):
        return None, function(_with(inputs, places, row))

    return scan_driver(torch.Tensor, lambda x: x, step, None, stacks, None, salt % 2 > 0)[1]


def _of_floats(function, inputs, salt):
    floats = [n for n, x in enumerate(inputs) if x.is_floating_point()]
    places = [floats[n] for n in _some(floats, salt)]
    return lambda *xs: tuple(function(_with(inputs, places, xs))), [inputs[n] for n in places]


def _vectors(tensors):
    return tuple([x.detach().mul(0).add(0.5).cumsum(-1).cos() for x in tensors])


def _pulled(outputs, inputs, seeds):
    """On PyTorch, with zeros where nothing arrives."""
    loss = sum((y * v).sum() for y, v in zip(outputs, seeds, strict=True))
    if not loss.requires_grad:
        return [real_torch.zeros_like(x) for x in inputs]
    return real_torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)


def _own(x):
    return x.clone() if x.requires_grad else x.detach().requires_grad_()


def vjp(torch, salt, function, inputs):
    of_floats, primals = _of_floats(function, inputs, salt)
    if torch is real_torch:
        outputs = of_floats(*(primals := [*map(_own, primals)]))
        return [*outputs, *_pulled(outputs, primals, _vectors(outputs))]
    outputs, pull = torch.func.vjp(of_floats, *primals)
    return [*outputs, *pull(_vectors(outputs))]


def jvp(torch, salt, function, inputs):
    of_floats, primals = _of_floats(function, inputs, salt)
    if torch is real_torch:
        outputs = of_floats(*(primals := [*map(_own, primals)]))
        probes = [torch.zeros_like(y, requires_grad=True) for y in outputs]
        return [*outputs, *_pulled(_pulled(outputs, primals, probes), probes, _vectors(primals))]
    outputs, tangents = torch.func.jvp(of_floats, tuple(primals), _vectors(primals))
    return [*outputs, *tangents]


def chosen_transforms(seed):
    draw = random.Random(f"transforms {seed}")
    names = draw.choices(["vmap", "vmap", "scan", "vjp", "jvp"], k=draw.choice([1, 2, 2, 3]))
    return names + ["compile"] * (draw.random() < 0.3)


def _results(torch, names, case):
    derivatives = sum(name in ("vjp", "jvp") for name in names)
    _, inputs, source = as_function(case, gradients_inside=False, torch=torch)
    program, draw = defined(source, case.real, torch), random.Random(case.seed)
    tags, sizes = list(inputs), case.sizes
    # A slice cannot be written to a tensor that is not mapped.
    writes = not all(re.match(r"t\d+ = |del ", line) for line in case.lines)

    def function(tensors):
        return program({tag: x.clone() for tag, x in zip(tags, tensors, strict=True)}, sizes)

    for name in names:
        if name != "compile":
            salt = -1 if name == "vmap" and writes else draw.getrandbits(16)
            function = partial(globals()[name], torch, salt, function)
        elif torch is not real_torch:
            function = torch.compile(function, fullgraph=True)
            function(list(inputs.values()))
    outputs = function(list(inputs.values()))
    if not (case.order and derivatives < 2 and any(x.requires_grad for x in inputs.values())):
        return outputs
    return [*outputs, *gradients(torch, inputs, [*outputs, *inputs.values()], 1)]


def with_plain_loops(names, case):
    """A derivative of what is not finite has no one right value."""
    has_derivative = {"vjp", "jvp"}.intersection(names)
    is_special = any("'special'" in line for line in case.lines)
    # PyTorch's third derivative of a norm is wrong, and a tangent takes two backward passes.
    order = names.count("vjp") + 2 * names.count("jvp") + (case.order > 0)
    is_too_deep = order > 2 and any("_norm(" in line for line in case.lines)
    if not on_pytorch(case) or (has_derivative and is_special) or is_too_deep:
        raise UnfitError
    try:
        with warnings.catch_warnings(action="ignore"):
            results = _results(real_torch, names, case)
    except REFUSALS as error:
        raise UnfitError from error
    return [*map(to_numpy, results)]


def transformed(names, case):
    with warnings.catch_warnings(action="ignore", category=RetraceWarning):
        return read_together(_results(jitloom.torch, names, case))

"""Op-table rows for layers, and a check that varying sizes share their traces."""

import numpy as np
import torch
from op_table import TOLERANCES, OpCase, uniform

import jitloom as jt


def flattened(results):
    if isinstance(results, tuple | list):
        return [leaf for part in results for leaf in flattened(part)]
    return [] if results is None else [results]


def layer_case(name, ours, theirs, inputs, *, call=None, dtype="float32", order=1):
    """A row whose inputs are `inputs` and then the parameters of the PyTorch layer `theirs`.

    `ours()` must have them under the same names. `call(layer, *inputs)` runs either layer.
    """
    shapes = {key: tuple(value.shape) for key, value in theirs.named_parameters()}
    call = call or (lambda layer, *args: layer(*args))
    count = len(inputs)

    def op(*args):
        layer = ours()
        own = {key: var for key, var in layer.named_parameters() if not var.is_stop_grad()}
        assert {key: tuple(var.shape) for key, var in own.items()} == shapes
        for key, value in zip(shapes, args[count:], strict=True):
            own[key].assign(value)
        return flattened(call(layer, *args[:count]))

    def reference(*args):
        values = dict(zip(shapes, args[count:], strict=True))

        def layer(*given, **keywords):
            return torch.func.functional_call(theirs.double(), values, given, keywords)

        return flattened(call(layer, *args[:count]))

    parameters = [uniform(-1, 1, *shape, dtype=dtype) for shape in shapes.values()]
    return OpCase(name, op, reference, [*inputs, *parameters], order, dtype)


def check_sizes_generalise(op, reference, shapes, rng):
    """Values and gradients are right at each shape, and the last shape is not traced again."""
    for shape in shapes:
        data = rng.standard_normal(shape).astype(np.float32)
        x, t = jt.array(data), torch.tensor(data, dtype=torch.float64, requires_grad=True)
        traces = jt.stats().traces
        y, want = op(x), reference(t)
        grad = jt.grad(y * y, x)
        jt.sync([y, grad])
        for ours, theirs in (y, want), (grad, *torch.autograd.grad((want * want).sum(), t)):
            scale = TOLERANCES["float32"] * max(theirs.abs().max().item(), 1)
            np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), 0, scale)
    assert jt.stats().traces == traces

"""A program is Python source that runs on PyTorch and on `jitloom.torch` alike.

It reads its sizes from `n` and its inputs from `data`, so one program has many cases.
"""

import copy
import ctypes
import io
import pickle
import warnings
from dataclasses import dataclass

import numpy as np

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])
MOST_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Case:
    lines: tuple[str, ...]
    sizes: tuple[int, ...]
    seed: int = 0
    real: str = "float32"
    """The dtype that the program knows as `real`."""
    order: int = 1
    """Of the gradients that are taken."""

    def __str__(self):
        lines = "".join(f"        {line!r},\n" for line in self.lines)
        settings = f"{self.sizes}, seed={self.seed}, real={self.real!r}, order={self.order}"
        return f"Case(\n    (\n{lines}    ),\n    {settings},\n)"


class Scope:
    """The names that a program sees. Its own variables are `t0`, `t1` and so on."""

    def __init__(self, torch, case, inputs=None):
        self.torch, self.case = torch, case
        self.inputs = {} if inputs is None else inputs
        """By tag. A second run on the same tensors meets what the first one cached about them."""
        self.requests = {}
        """The arguments of `data`, by tag."""
        self.peeked = []
        self.names = {
            "torch": torch,
            "F": torch.nn.functional,
            "n": case.sizes,
            "real": getattr(torch, case.real),
            "data": self.data,
            "array": self.array,
            "peek": self.peek,
            "poke": poke,
            "copied": self.copied,
            "refused": self.refused,
        }

    def array(self, tag, shape, kind="normal"):
        """`kind` may be a number, for indices below it. Sums and products of "grid" are exact."""
        rng, shape = np.random.default_rng([self.case.seed, tag]), tuple(shape)
        if np.prod(shape) > MOST_ELEMENTS:
            raise ValueError("too large")
        if isinstance(kind, int):
            return rng.integers(0, kind, shape)
        values = rng.standard_normal(shape, np.float32)
        if kind != "normal":
            values = np.round(values * 2) / 2 + 0.0
        if kind == "special":
            values = np.where(rng.random(shape) < 0.1, rng.choice(SPECIAL, shape), values)
        return np.array(values, self.case.real)

    def data(self, tag, shape, kind="normal"):
        if tag not in self.inputs:
            self.requests[tag] = tuple(shape), kind
            array = self.array(tag, shape, kind)
            is_float = array.dtype.kind == "f"
            self.inputs[tag] = self.torch.tensor(array, requires_grad=is_float and tag % 4 > 0)
        return self.inputs[tag]

    def peek(self, x):
        self.peeked.append(to_numpy(x))

    def copied(self, how, *tensors):
        originals = [x.detach() for x in tensors]
        if how == "deepcopy":
            return copy.deepcopy(originals)
        if how == "pickle":
            return [pickle.loads(pickle.dumps(x)) for x in originals]
        file = io.BytesIO()
        self.torch.save(originals, file)
        return self.torch.load(io.BytesIO(file.getvalue()))

    def refused(self, x, write, *, is_pending):
        """Write to `x` by an index that is out of range, and catch the error."""
        base = x if x._base is None else x._base
        if base.is_leaf and base.requires_grad:
            raise ValueError("the write has another fault, which may be found first")
        index = self.torch.tensor([len(x)])
        try:
            write(x, index * 1 if is_pending else index)
            x.tolist()
        except IndexError:
            return
        raise ValueError("a bad index was taken")

    def execute(self, lines):
        """The tensors that are still held afterwards."""
        with warnings.catch_warnings(action="ignore"):
            exec("\n".join(lines), self.names)
        return [self.names[name] for name in self.held()]

    def held(self):
        return [name for name in self.names if name[0] == "t" and name[1:].isdigit()]

    def gradients(self, outputs):
        return gradients(self.torch, self.inputs, outputs, self.case.order)


def gradients(torch, inputs, outputs, order, *, is_captured=False):
    """Of each order up to `order`, for every input that has one."""
    leaves = [x for x in inputs.values() if x.requires_grad]
    found = []
    for remaining in reversed(range(order)):
        terms = [(y * _weights(torch, y, is_captured)).sum() for y in outputs if y.requires_grad]
        if not terms:
            break
        # Each leaf takes part, since the libraries may differ in which gradients are None.
        loss = sum(terms) + sum((x * x).sum() for x in leaves)
        outputs = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
        found += outputs
    return found


def _weights(torch, y, is_captured):
    """NumPy's cost no compiling, but a capture cannot make them for sizes that vary."""
    if is_captured:
        return torch.arange(y.numel(), dtype=y.dtype).cos().reshape(y.shape)
    weights = np.cos(np.arange(y.numel(), dtype=np.float64)).reshape(tuple(y.shape))
    return torch.tensor(weights, dtype=y.dtype)


def poke(x, number):
    """Set the first element through its address."""
    source = np.array([number], str(x.dtype).removeprefix("torch."))[: x.numel()]
    ctypes.memmove(x.data_ptr(), source.ctypes.data, source.nbytes)


def to_numpy(x):
    return np.array(x.detach().clone().numpy())

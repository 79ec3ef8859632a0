"""Seeded random programs over the meta-operators and layers, for comparing devices.

A program's structure comes from `seed`, and its sizes and data from `size_seed`, so that one
structure can be run at several sizes.
"""

import math
import random

import numpy as np

import jitloom as jt
from jitloom import nn

EXTENTS = (0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 11, 13, 16, 17, 32, 37)
MAX_ELEMENTS = 20_000


class Program:
    def __init__(self, seed, size_seed=0):
        self.choose = random.Random(seed)
        self.sizes = random.Random(f"{seed} {size_seed}")
        self.data = np.random.default_rng([seed, size_seed])
        self.dtype = "float64" if seed % 5 == 0 else "float32"
        self.inputs = []
        self.pool = []

    def extent(self, least=0, most=37):
        return self.sizes.choice([n for n in EXTENTS if least <= n <= most])

    def fresh(self, *shape):
        self.inputs.append(jt.array(self.data.standard_normal(shape), self.dtype))
        return self.inputs[-1]

    def operand(self):
        if self.pool and self.choose.random() < 0.85:
            return self.choose.choice(self.pool[-3:])
        rank = self.choose.randint(1, 4)
        return self.fresh(*(self.extent(most=(37, 37, 17, 8)[rank - 1]) for _ in range(rank)))

    def run(self):
        """The values of some results, and the gradients of their sum."""
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.choose.randint(2, 9)):
            y = self.choose.choice(steps)(self.operand())
            if y.numel() <= MAX_ELEMENTS and y.ndim <= 6:
                self.pool.append(y)
            if self.choose.random() < 0.08:
                y.sync()
        results = self.pool[-2:] or [self.operand()]
        self.pool = []
        loss = sum((y * self.fresh(*y.shape).stop_grad()).sum() for y in results)
        targets = [x for x in self.inputs if not x.is_stop_grad()]
        loss = loss + sum(x.sum() for x in targets)
        grads = jt.grad(loss, targets)
        if self.choose.random() < 0.25:
            penalty = sum((g * g * x).sum() for g, x in zip(grads, targets, strict=True))
            grads += jt.grad(penalty, targets)
        outputs = [*results, *grads]
        jt.sync(outputs)
        return [y.numpy() for y in outputs]

    def axis(self, x):
        return int(self.choose.random() * x.ndim)

    def step_unary(self, x):
        return self.choose.choice(
            [
                jt.tanh,
                jt.sin,
                jt.sigmoid,
                jt.erf,
                nn.gelu,
                nn.silu,
                jt.negative,
                lambda x: (x * x + 1).log(),
                lambda x: (x * x + 1).sqrt(),
                lambda x: x.tanh().exp(),
                lambda x: x * 0.5 + 1,
                lambda x: x.clone().stop_fuse(),
            ]
        )(x)

    def step_binary(self, x):
        first, keep = self.axis(x), self.choose.getrandbits(8)
        shape = [n if keep >> axis & 1 else 1 for axis, n in enumerate(x.shape)]
        alike = [y for y in self.pool if y.shape == x.shape]
        y = alike[0] if alike and keep % 3 == 0 else self.fresh(*shape[first:])
        return self.choose.choice(
            [
                jt.add,
                jt.subtract,
                jt.multiply,
                lambda a, b: a / (b * b + 1),
                lambda a, b: jt.ternary(self.fresh(*a.shape).stop_grad() > 0, a, b),
            ]
        )(x, y)

    def step_unheld(self, x):
        """Only the tape reaches this constant, so a flush is tempted to write over it."""
        y = (jt.array(self.data.standard_normal(x.shape), self.dtype).stop_grad() + 1) * x
        return y.sync() if self.choose.random() < 0.7 else y

    def step_kink(self, x):
        """On fresh data, where rounding cannot move an element across the kink."""
        kink = self.choose.choice([nn.relu, jt.abs, nn.leaky_relu, lambda y: y.maximum(0.25)])
        return x * kink(self.fresh(*x.shape))

    def step_reduce(self, x):
        axes, keep = sorted({self.axis(x), self.axis(x)}), self.choose.random() < 0.5
        op = self.choose.choice(["sum", "sum", "mean", "max", "min", "prod", "var"])
        if math.prod(x.shape[axis] for axis in axes) == 0:
            op = "sum"
        if op in ("max", "min"):
            return getattr(self.fresh(*x.shape), op)(axes, keepdims=keep) * x.sum(axes, keep)
        if op == "prod":
            x = x.tanh() * 0.1 + 1
        return getattr(x, op)(axes, keepdims=keep)

    def step_softmax(self, x):
        return nn.softmax(x, self.axis(x), log=self.choose.random() < 0.5)

    def step_permute(self, x):
        ranks = [self.choose.random() for _ in range(6)]
        return x.permute(sorted(range(x.ndim), key=ranks.__getitem__))

    def step_reshape(self, x):
        axis, kind = self.axis(x), self.choose.randrange(3)
        if kind == 0:
            return x.flatten(axis, min(axis + 1, x.ndim - 1))
        if kind == 1:
            return x.reshape(x.shape[::-1])
        factor = next((n for n in (4, 3, 2) if x.shape[axis] % n == 0), 1)
        return x.reshape(*x.shape[:axis], x.shape[axis] // factor, factor, *x.shape[axis + 1 :])

    def step_broadcast(self, x):
        axis = self.axis(x)
        return x.broadcast([*x.shape[:axis], self.extent(most=8), *x.shape[axis:]], [axis])

    def index_string(self, rank):
        a, b = (f"i{int(self.choose.random() * rank)}" for _ in range(2))
        n, shift = self.choose.randint(1, 3), self.sizes.randint(0, 4)
        return self.choose.choice(
            [
                a,
                a,
                f"{a}+{shift}",
                f"{a}-{shift}",
                f"{a}*{n}+{b}-{shift}",
                f"{a}+{b}*{n}",
                f"{a}/{n}",
                f"{a}%{n + 1}",
                f"{shift}-{a}",
                f"({a}-{shift})/{n}",
                f"({a}-2)%3",
                f"{a}<{shift}?{a}:{b}",
                f"{shift}",
                f"max({a}-{shift},0)",
            ]
        )

    def conditions(self):
        return self.choose.choice([[], [], [], ["i0==1"], ["i0%2&&i0>2"]])

    def step_reindex(self, x):
        rank = self.choose.randint(1, 4)
        shape = [self.extent(most=13) for _ in range(rank)]
        indexes = [self.index_string(rank) for _ in range(6)][: x.ndim]
        return x.reindex(shape, indexes, self.choose.choice([0, 0, 1.5]), self.conditions())

    def step_reindex_reduce(self, x):
        rank = self.choose.randint(1, 3)
        shape = [self.extent(most=17) for _ in range(rank)]
        indexes, conditions = [self.index_string(x.ndim) for _ in range(rank)], self.conditions()
        op = self.choose.choice(["add", "add", "add", "maximum"])
        if op == "add":
            return x.reindex_reduce(op, shape, indexes, conditions)
        return self.fresh(*x.shape).reindex_reduce(op, shape, indexes, conditions).maximum(-9.0)

    def step_lookup(self, x):
        axis, count, gathers = self.axis(x), self.extent(most=17), self.choose.random() < 0.5
        shape = [count if n == axis else extent for n, extent in enumerate(x.shape)]
        indexes = [f"@e0(i{n})" if n == axis else f"i{n}" for n in range(x.ndim)]
        length, limit = (count, x.shape[axis]) if gathers else (x.shape[axis], count)
        table = jt.array(self.data.integers(-1, limit + 1, length))
        if gathers:
            return x.reindex(shape, indexes, extras=[table])
        return x.reindex_reduce("add", shape, indexes, extras=[table])

    def step_matmul(self, x):
        columns, kind = self.extent(), self.choose.randrange(4)
        scale = 1 / math.sqrt(max(x.shape[-1], 1))
        if kind == 0:
            return nn.linear(x, self.fresh(columns, x.shape[-1]) * scale, self.fresh(columns))
        if kind == 1 and x.ndim > 1:
            return (x @ x.transpose(-1, -2)) * scale
        return x @ (self.fresh(*x.shape[:-2][: 9 * (kind == 2)], x.shape[-1], columns) * scale)

    def image(self, x):
        if x.ndim == 4 and min(x.shape[1:]) > 0:
            return x
        return self.fresh(self.extent(most=3), *(self.extent(1, 13) for _ in range(3)))

    def step_convolution(self, x):
        x, pick = self.image(x), self.choose.randint
        kernel, stride, dilation = ((pick(1, most), pick(1, most)) for most in (4, 3, 2))
        extra, grouped = pick(0, 1), self.choose.random() < 0.4
        groups = next(n for n in (3, 2, 1) if x.shape[1] % n == 0) if grouped else 1
        reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        padding = [max(-(-(r - n) // 2), extra) for r, n in zip(reach, x.shape[2:], strict=True)]
        filters = groups * self.extent(1, 8)
        weight = self.fresh(filters, x.shape[1] // groups, *kernel) * 0.2
        return nn.conv2d(x, weight, self.fresh(filters), stride, padding, dilation, groups)

    def step_pool(self, x):
        x, pick = self.image(x), self.choose.randint
        layer = nn.Pool(
            pick(2, 3), pick(1, 3), 1, ceil_mode=pick(0, 1), count_include_pad=pick(0, 1), op="mean"
        )
        largest = nn.Pool(layer.kernel_size, layer.stride, 1, ceil_mode=layer.ceil_mode)
        return layer(x) + largest(self.fresh(*x.shape))

    def step_batch_norm(self, x):
        x = self.image(x)
        if x.numel() == 0:
            return x
        layer = nn.BatchNorm(x.shape[1], eps=0.1)
        layer.weight, layer.bias = self.fresh(x.shape[1]), self.fresh(x.shape[1])
        return layer(x)


def compare_with_reference(device, seed, size_seed=0):
    with jt.flag_scope(device="reference"):
        expected = Program(seed, size_seed).run()
    with jt.flag_scope(device=device):
        actual = Program(seed, size_seed).run()
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = 2e-4 if want.dtype == np.float32 else 1e-10
        scale = max(np.abs(want).max(initial=0), 1)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)

"""Seeded random loops, which `scan` must run as a Python loop does, under any transform."""

from functools import partial

import numpy as np

import jitloom as jt
from jitloom import nn
from jitloom._engine.layers.trees import tree_leaves, tree_map


def python_loop(fn, init, xs=None, length=None, reverse=False):
    count = length or len(next(x for x in tree_leaves(xs) if x is not None))
    carry, ys = init, [None] * count
    for t in reversed(range(count)) if reverse else range(count):
        carry, ys[t] = fn(carry, tree_map(lambda x, t=t: None if x is None else x[t], xs))
    stacks = map(jt.stack, zip(*map(leaves, ys), strict=True))
    return carry, tree_map(lambda y: None if y is None else next(stacks), ys[0])


def leaves(tree):
    return [x for x in tree_leaves(tree) if x is not None]


def normal(rng, *shape, dtype="float64"):
    return jt.array64(0.6 * rng.standard_normal(shape)).cast(dtype).sync().detach().start_grad()


def with_gradients(results, targets, order):
    """The results, and each order's gradients of a function of all that came before."""
    found = latest = leaves(results)
    for _ in range(order):
        loss = sum((x * 0.7).sin().sum() for x in [*latest, *targets] if x.dtype.is_float())
        latest = jt.grad(loss, targets)
        found = found + latest
    return found


def check(program, targets, order=1, tolerance=1e-9):
    """`program` takes the function to loop with."""
    jt.seed(1)
    got = [*with_gradients(program(jt.scan), targets, order), jt.rand(2)]
    jt.sync(got)
    jt.seed(1)
    with jt.flag_scope(device="reference"):
        want = [*with_gradients(program(python_loop), targets, order), jt.rand(2)]
        jt.sync(want)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance)


class RandomLoop:
    """A body of random ops on arrays of one shape, with a counter among its carries."""

    def __init__(self, seed, dtype="float64"):
        self.seed, rng = seed, np.random.default_rng(seed)
        rows, self.width, self.count = (
            int(rng.choice(each)) for each in ([1, 3, 8, 32], [1, 5, 8], [1, 2, 3, 6])
        )
        self.reverse, width = bool(rng.integers(2)), self.width
        shapes = [(rows, width)] * 2 + [
            (self.count, rows, width),
            (width, width),
            (width,),
            (4, width),
        ]
        self.inputs = [normal(rng, *shape, dtype=dtype) for shape in shapes]
        self.steps = rng.integers(1 << 16, size=(rng.integers(1, 7), 3)).tolist()
        self.kept = rng.integers(1 << 16, size=2).tolist()

    def __call__(self, scan, first, second, xs, weight, bias, table):
        def nested(a, b, n):
            inner = scan(lambda c, row: ((c * b + row).tanh(), c @ weight), a, table, None, True)
            return inner[0] + inner[1].mean(0)

        ops = [
            lambda a, b, n: a + b,
            lambda a, b, n: (a * b).tanh(),
            lambda a, b, n: nn.linear(a, weight, bias).sigmoid(),
            lambda a, b, n: a @ (weight * 0.5).sin(),
            lambda a, b, n: a * bias,
            lambda a, b, n: nn.softmax(a, 1) - b.detach(),
            lambda a, b, n: jt.ternary(a > b, a, 0.5 * b),
            lambda a, b, n: a + table[n % 4],
            lambda a, b, n: jt.concat([a, b], 1)[:, 1 : 1 + self.width].cumsum(1) * 0.3,
            lambda a, b, n: (a @ b.t()).tanh() @ a,
            lambda a, b, n: nn.dropout(a, 0.3, is_train=True),
            lambda a, b, n: a - b.max(1, keepdims=True),
            lambda a, b, n: bias.broadcast(a.shape),
            nested,
        ]

        def fn(carry, x):
            pool = [*carry["state"], x]
            for op, a, b in self.steps:
                pool.append(
                    ops[op % len(ops)](pool[a % len(pool)], pool[b % len(pool)], carry["n"])
                )
            others = [pool[n % len(pool)] for n in self.kept]
            return {"n": carry["n"] + 1, "state": (others[0], pool[-1])}, [
                others[1],
                pool[-2].sum(1),
            ]

        return scan(
            fn, {"n": jt.zeros(1, "int32"), "state": (first, second)}, xs, None, self.reverse
        )


def plain(loop, scan):
    return loop(scan, *loop.inputs)


def converted(loop, scan):
    """The second call, which is a replay."""
    function = partial(loop, scan)
    function = jt.to_static(function, full_graph=True) if scan is jt.scan else function
    return [function(*loop.inputs) for _ in range(2)][1]


def mapped(loop, scan):
    """Over one, some or all of its inputs."""
    rng = np.random.default_rng(loop.seed)
    is_mapped = rng.permutation([True, *(rng.random(5) < rng.random())])
    inputs = [
        jt.stack([x, x.cos(), -x]) if m else x for x, m in zip(loop.inputs, is_mapped, strict=True)
    ]
    axes = tuple([0 if each else None for each in is_mapped])
    return jt.vmap(partial(loop, scan), axes, randomness=rng.choice(["same", "different"]))(*inputs)


def floats_of(loop, scan):
    return lambda *inputs: tuple(leaves(loop(scan, *inputs))[1:])


def forward(loop, scan):
    return jt.jvp(floats_of(loop, scan), loop.inputs, [x.cos() for x in loop.inputs])


def gradient_of_each(loop, scan):
    def gradient(first):
        inputs = [first, *loop.inputs[1:]]
        return with_gradients(loop(scan, *inputs), inputs, 1)

    return jt.vmap(gradient, randomness="different")(jt.stack(loop.inputs[:2]).detach())


def transforms_inside(loop, scan):
    first, _, xs, weight, *_ = loop.inputs

    def fn(h, x):
        h = jt.vmap(lambda a, b: (a * b).sin() + (weight * a).sum(1))(h, x)
        return jt.jvp(lambda h: nn.layer_norm(h @ weight, h.shape[1:]) * h.argmax(1, True)[1], h, x)

    return scan(fn, first, xs)


TRANSFORMS = plain, converted, mapped, forward, gradient_of_each, transforms_inside

"""The host waits for a plan's checks only where the ranges of its inputs leave them in doubt."""

import numpy as np
import pytest

import jitloom as jt
import jitloom.torch as torch
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.intervals import IntervalAnalysis, ranges_of
from jitloom._engine.backends.reference import evaluate_nodes
from jitloom._engine.ir.dtypes import BOOL, INT16, INT32, INT64, UINT8, UINT64
from jitloom._engine.ir.elementwise import OPS, constant, where
from jitloom._engine.ir.graph import Graph, Input
from jitloom._engine.ir.node import ArrayType, Node, Parameter, topological
from jitloom._engine.ir.reindex import axes_over, index, reindex, reindex_reduce
from jitloom._engine.ir.row_ops import argsort
from jitloom.torch.nn import functional


def downloads(gpu):
    return gpu.calls["cuMemcpyDtoHAsync"]


def cuda(values):
    return torch.tensor(values).to("cuda")


def lookup(codes):
    return functional.embedding(codes, torch.ones(6, 2, device="cuda"))


def loss(labels, **options):
    return functional.cross_entropy(torch.ones(len(labels), 6, device="cuda"), labels, **options)


def computed(x):
    x.as_var().sync()
    return x


def with_ignored_prompt(labels):
    labels[:2] = -100
    return labels


PROGRAMS = {
    "uploaded": lambda n: lookup(cuda([0, n, 3])),
    "negative": lambda n: torch.ones(6, device="cuda")[cuda([-n - 1, -2, 1, 5])],
    "ignored": lambda n: loss(cuda([-100, 1, n, -100])),
    "ignored above": lambda n: loss(cuda([255, 1, n, 0]), ignore_index=255),
    "shifted and padded": lambda n: loss(functional.pad(cuda([0, 1, n]), (0, 1), value=-100)[1:]),
    "masked": lambda n: loss((x := cuda([2, 1, n])).masked_fill(x == 1, -100)),
    "overwritten": lambda n: loss(cuda([2, 1, n]).index_fill_(0, cuda([1]), -100)),
    "partly overwritten": lambda n: loss(with_ignored_prompt(cuda([2, 1, 0, n]))),
    "positions": lambda n: lookup(torch.arange(n - 2, n + 1, device="cuda")),
    "from an earlier flush": lambda n: lookup(computed(cuda([0, 2, n - 1]).int() + 1)),
    "shuffled": lambda n: lookup(cuda([0, 2, n])[torch.randperm(3, device="cuda")]),
    "drawn": lambda n: lookup(torch.randint(n + 1, (200,), device="cuda")),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_good_indices_cost_no_wait_and_the_first_bad_one_raises(name, emulated_gpu):
    computed(PROGRAMS[name](5))
    assert not downloads(emulated_gpu)
    with pytest.raises(IndexError, match="out of range for size 6"):
        computed(PROGRAMS[name](6))


def test_ranges_that_are_too_wide_only_cost_the_wait(emulated_gpu):
    computed(lookup(cuda([0, 1, 99])[:2]))
    assert downloads(emulated_gpu) == 1


def test_ranges_follow_a_write_in_place(emulated_gpu):
    codes = cuda([0, 4])
    for _ in range(2):
        computed(lookup(codes))
        computed(codes.add_(1))
    with pytest.raises(IndexError):
        computed(lookup(codes))


def test_ranges_are_forgotten_once_another_library_may_write(emulated_gpu):
    codes, gpu = jt.array([0, 4]), driver()
    gpu.cuMemsetD8Async(codes.__cuda_array_interface__["data"][0], 1, 8, gpu.stream)
    with pytest.raises(IndexError, match="16843009"):
        jt.ones(6)[codes].sync()


def test_a_converted_function_does_not_wait_either(emulated_gpu):
    function = torch.compile(lookup, fullgraph=True)
    for n in range(4):
        computed(function(cuda([0, n])))
    assert not downloads(emulated_gpu)
    with pytest.raises(IndexError):
        computed(function(cuda([0, 6])))


BINARY = ("add", "sub", "mul", "floordiv", "mod", "maximum", "minimum", "and", "or")
COMPARISONS = ("lt", "le", "eq", "ne")
LENGTH = 24


def random_node(rng, nodes):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    dtype, (i,) = pick([INT64, INT64, INT32, INT16, UINT8, UINT64]), axes_over(LENGTH)
    a, b = (pick(nodes).cast(dtype) for _ in range(2))
    b = pick([b, constant(int(rng.integers(-3, 9)), dtype)])
    test = OPS[pick(COMPARISONS)](a, b)
    return pick(
        [
            lambda: OPS[pick(BINARY)](a, b),
            lambda: pick([test, ~test, test & a.cast(BOOL), test | pick(nodes).cast(BOOL)]),
            lambda: where(test, -a, b),
            lambda: reindex(a, [i], [i * 2 - 5], fill=pick([None, 100])),
            lambda: reindex_reduce("set", a, [LENGTH], [i + 7], onto=b + a * 0),
            lambda: pick([index([i], 7 - i * 3, INT16), argsort(a)]),
        ]
    )()


def test_every_element_of_a_random_program_lies_in_its_ranges(rng):
    narrow = 0
    for _ in range(150):
        arrays = [rng.choice(rng.integers(-9, 12, rng.integers(1, 6)), LENGTH) for _ in range(2)]
        nodes = [Node(Parameter(n), (), ArrayType((LENGTH,), INT64)) for n in range(2)]
        inputs = tuple(Input(node, (0,)) for node in nodes)
        for _ in range(6):
            nodes.append(random_node(rng, nodes))
        outputs = tuple(node.cast(INT64) for node in nodes[2:])
        analysis = IntervalAnalysis(Graph(inputs, topological(outputs), outputs))
        verdict = analysis.bind(())(*[ranges_of(arrays[n], INT64) for n in analysis.inputs])
        for n, ranges in verdict.outputs.items():
            with np.errstate(all="ignore"):
                values = evaluate_nodes(topological([outputs[n]]), dict(enumerate(arrays)), ())
            assert all(any(low <= x <= high for low, high in ranges) for x in values.tolist())
            narrow += ranges[-1][1] - ranges[0][0] < 200
    assert narrow > 450

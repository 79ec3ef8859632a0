"""What a converted function takes, keeps and returns shares its elements as it does unconverted."""

import numpy as np
import pytest
from both_ways import DOWN, MIXED, TINY, UP, assert_same, both_ways, frozen, outcome

import jitloom as jt
from jitloom import torch
from jitloom._engine.tensor.base import TensorBase

pytestmark = pytest.mark.usefixtures("on_reference")


def arrays_in(value):
    if isinstance(value, list | tuple):
        return [each for item in value for each in arrays_in(item)]
    return [value] if isinstance(value, TensorBase) else []


def sharing(function, make):
    """What a write to each array does to all the others, and which of them are one."""
    seen = []
    for n, row in enumerate((UP, DOWN, TINY, MIXED, [9.0, 1.0, 1.0])):
        x, *others = make([row, MIXED, UP, DOWN][: 2 + n % 3])
        arrays = [x, *others, *arrays_in(function(x))]
        seen += [[[a is b for a in arrays] for b in arrays], frozen(arrays)]
        if isinstance(x, torch.Tensor):
            seen.append([(each.stride(), each.storage_offset()) for each in arrays])
        for k, each in enumerate(arrays):
            error = outcome(each.__setitem__, (0,) * each.ndim, 10.0 + k)
            seen += [bool(error), frozen(arrays)]
    return seen


def halved(x):
    while x.abs().max() > 4:
        x = x / 2
    return x


def halved_at_times(x):
    total = x[0].abs().sum()
    while total > 1:
        total = total / 3
        if total > 3:
            x = x / 2
    return x


def two_rounds(x):
    before, now = x, x * 1
    while now.abs().max() > 4:
        before, now = now, now / 2
    return before, now


def one_or_two(x):
    if x[0].sum() > 0:
        a = b = x * 2
    else:
        a, b = x * 3, x * 4
    return a, b


def history(x):
    states, last = [x], x
    while last.abs().max() > 4:
        states.append(last := last / 2)
    return states


def written_on_a_path(x):
    if x[0].sum() > 0:
        x[1, 1] = 5
    return x[0]


def with_its_row(x):
    return (y := x * 2), y[1], y


OF_BOTH = [
    lambda x: x[1],
    lambda x: x[1][2],
    lambda x: x[x.shape[0] - 1],
    lambda x: x if x[0].sum() > 0 else x * 2,
    lambda x: x if x[0].sum() > 0 else x.clone(),
    lambda x: x[0] if x[0].sum() > 0 else x[1],
    lambda x: (x if x[0].sum() > 0 else -x)[1],
    lambda x: (y := x * 2, y if x[0].sum() > 0 else y * 2),
    lambda x: (x if x[0].sum() > 0 else -x)[1].__setitem__(0, 7),
    halved,
    halved_at_times,
    two_rounds,
    one_or_two,
    written_on_a_path,
    with_its_row,
]
OF_TENSORS = [
    lambda x: x.t(),
    lambda x: x.t() * 2,
    lambda x: (x * 2).t(),
    lambda x: (x * 2)[:, 1:],
    lambda x: (x * 2).chunk(2, 1),
    lambda x: (x.sum(0) * 2).expand(2, 3),
    lambda x: (x.detach(), x.data, x.detach()[1:]),
    lambda x: ((y := x * 2).detach(), y.detach(), y.unsqueeze(0)),
    lambda x: (x.diagonal(), x.unfold(1, 2, 1), x.contiguous(), x.reshape(-1)),
    lambda x: x.mul_(2)[:1],
    lambda x: (x if x[0].sum() > 0 else -x).detach().add_(1),
    lambda x: ((x * 2).t() if x[0].sum() > 0 else x.t().contiguous()) + 1,
    lambda x: (x[:, :2] if x[0].sum() > 0 else x[:, 1:]).reshape(-1),
    lambda x: x[:, 0] if x[0].sum() > 0 else (x * 2)[:, 1],
]
ARGUMENTS = {
    "own": lambda rows: [torch.tensor(rows)],
    "a view": lambda rows: [(whole := torch.tensor([UP, *rows]))[1:], whole],
    "transposed": lambda rows: [(whole := torch.tensor(rows).t().contiguous()).t(), whole],
    "NumPy's": lambda rows: [*map(torch.from_numpy, [np.array(rows, "float32")] * 2)],
}


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("function", OF_BOTH + OF_TENSORS)
def test_tensors(function, argument):
    converted = torch.compile(function, fullgraph=True)
    assert_same(*[sharing(each, ARGUMENTS[argument]) for each in (converted, function)])
    assert converted.fallback_count == 0


@pytest.mark.parametrize("function", [*OF_BOTH, history])
def test_vars(function, tmp_path):
    def make(rows):
        return [x := jt.array(rows), x[0]]

    converted, wanted = jt.to_static(function, full_graph=True), sharing(function, make)
    assert_same(sharing(converted, make), wanted)
    assert converted.fallback_count == 0
    jt.jit.save(function, tmp_path / "saved.jit", [jt.InputSpec([None, 3])])
    loaded = jt.jit.load(tmp_path / "saved.jit")
    for each in (loaded, jt.to_static(loaded)):
        assert_same(sharing(each, make), wanted)


def chosen_row(x):
    best = x[0]
    for n in range(int(x[0, 0].abs().item()) % 2 + 1):
        if x[n].sum() < 0:
            best = x[n]
    return best


def rows_of(x):
    rows, n = [], 0
    while n < 2 and x[n].sum() > 0:
        rows.append(x[n])
        n += 1
    return rows


def with_the_last(x):
    states = []
    while x.abs().max() > 4:
        states.append(x := x / 2)
    return states, x


@pytest.mark.parametrize(
    "function",
    [
        chosen_row,
        history,
        rows_of,
        with_the_last,
        lambda x: x * x.storage_offset(),
        lambda x: x.as_strided((2,), (1,), 1),
        lambda x: x * (x._base is None),
        lambda x: x * x.mul_(1)._version,
        lambda x: x * x[1].untyped_storage().nbytes(),
    ],
)
def test_what_a_replay_cannot_know_is_left_to_the_function(function):
    converted = torch.compile(function)
    for make in ARGUMENTS.values():
        assert_same(sharing(converted, make), sharing(function, make))


@both_ways(traces=1, lazy=2, to_static=torch.compile, because="share their elements")
def test_a_stored_view_follows_its_buffer(compile):
    state = {"buffer": torch.zeros(4)}

    @compile
    def add(x):
        if "head" not in state:
            state["head"] = state["buffer"][:3]
        state["head"] += x
        return state["buffer"].sum()

    for _ in range(3):
        yield add(torch.tensor(UP))


@both_ways(to_static=torch.compile)
def test_a_view_keeps_its_place_on_the_tape(compile):
    weight = torch.tensor(UP, requires_grad=True)
    parts = compile(lambda x: (y := weight * x, view := y[1:], view.square().sum()))
    for data in (UP, DOWN):
        y, view, total = parts(torch.tensor(data))
        yield torch.autograd.grad(total, [y, view], retain_graph=True)
        view.mul_(3)
        yield torch.autograd.grad(y.sum(), weight)


@both_ways(to_static=torch.compile)
def test_writes_count_as_they_do_unconverted(compile):
    @compile
    def write(twice, unseen):
        twice.add_(1).mul_(2)
        unseen.data.add_(1)

    twice, unseen = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (unseen * unseen).sum()
    write(twice, unseen)
    loss.backward()
    yield twice._version, unseen._version


@pytest.mark.parametrize(
    ("split", "is_lazy"),
    [
        (lambda array: (array[:2], torch.from_numpy(array[2:])), False),
        (lambda array: (array[:2], torch.from_numpy(array[1:3])), True),
        (lambda array: (array[1:3], torch.from_numpy(array[:2])), True),
        (lambda array: (array[:2], array[1:3]), True),
    ],
)
def test_arguments_that_overlap_in_numpy(split, is_lazy):
    def doubled(x, y):
        x.mul_(2)
        return x + y

    def run(function):
        x, y = split(array := np.arange(1, 5, dtype="float32"))
        return function(torch.from_numpy(x), y).tolist(), array.tolist()

    converted = torch.compile(doubled)
    assert run(converted) == run(doubled)
    assert converted.fallback_count == is_lazy


def test_a_write_to_a_row_on_one_path_reaches_its_parent(tmp_path):
    def clear(row):
        if row.sum() > 0:
            row[0] = 0

    whole = jt.array([UP, UP])
    jt.to_static(clear)(whole[1])
    assert whole.tolist() == [UP, [0, 2, 3]]
    jt.jit.save(clear, tmp_path / "saved.jit", [jt.InputSpec([3])])
    with pytest.raises(ValueError, match="another's row"):
        jt.jit.load(tmp_path / "saved.jit")(whole[0])


@both_ways()
def test_a_write_reaches_another_name_of_a_new_array(to_static):
    @to_static
    def written(x):
        a, b = one_or_two(x)
        a += 1
        return b * 1

    for data in (UP, DOWN):
        yield written(jt.array(data))

"""Conditions and loops that depend on data are captured once, with their gradients."""

import contextlib
import dataclasses
import itertools

import pytest
from both_ways import both_ways, over_samples, samples

import jitloom as jt

pytestmark = pytest.mark.usefixtures("on_reference")


@over_samples()
def test_if_elif_else(x):
    if x.sum() > 5:
        y = x / x.sum()
    elif x.sum() > 0:
        y = x * x
    else:
        y = -x
    return y + 1


@over_samples()
def test_the_path_not_taken_leaks_no_nan(x):
    return x.sqrt() if x.min() > 0 else x * x


@over_samples()
def test_boolean_operators_give_their_operands(x):
    first = (x.sum() > 2 and x.max()) or x.min()
    return x * first * (not x[0] > 0 or 3)


@over_samples()
def test_and_protects_an_index(x):
    position = (x[0] * 2).int32()
    if 0 <= position < 3 and x[position] > 0:
        return x * 2
    return x


@over_samples()
def test_nested_early_returns(x):
    if x.max() > 0:
        if x.min() < 0:
            if x.sum() > 1:
                return x * 2
            x = x + 5
        count = 2
    else:
        count = 3
    return x * count


@over_samples()
def test_paths_return_different_things(x):
    if x.min() > 0:
        return jt.concat([x, x]), "twice"
    if x.max() > 1:
        return {"head": x[:1]}
    if x.max() > 0:
        return x.int32()
    return None


@over_samples()
def test_paths_give_different_shapes(x):
    y = jt.concat([x, x]) if x.sum() > 1 else x[:2]
    return y.reshape(-1, 2).sum(0) * y.shape[0]


@over_samples()
def test_a_value_that_may_be_none(x):
    extra = None
    if x.sum() > 1:
        extra = x * x
    if extra is not None:
        x = x + extra
    return x * 2


@over_samples()
def test_a_branch_chooses_a_text(x):
    name = "up" if x.sum() > 0 else "down"
    return {"up": x, "down": -x}[name] * 2, f"went {name!r:>8}"


@over_samples()
def test_gradients_are_taken_in_a_loop(x):
    y = x * 1
    while y.abs().max() > 0.5:
        y = y - 0.2 * jt.grad((y * y).sum(), y)
    return y


@over_samples()
def test_a_branch_chooses_the_function(x):
    activation = jt.tanh if x.sum() > 0 else (lambda v: v * 3)
    return activation(x)


@over_samples(lazy=1, because="raises UnboundLocalError")
def test_a_name_bound_on_one_path(x):
    if x.sum() > 0:
        y = x * 2
    return y


@over_samples(lazy=3, because="raises ValueError")
def test_an_error_whose_message_depends_on_data(x):
    if x.min() < 0:
        raise ValueError(f"the least is {x.min().item():.2f}")
    return x


@over_samples(lazy=1)
def test_an_error_that_is_caught(x):
    try:
        assert x.max() > 0, "none is positive"
        y = x * 2
    except AssertionError:
        y = x * 3
    return y


@over_samples()
def test_finally_runs_after_a_return(x):
    box = [x]
    try:
        if x.sum() > 0:
            return box
        x = x * 4
    finally:
        box[0] = x + 1
    return box


@over_samples()
def test_a_return_inside_with(x):
    @contextlib.contextmanager
    def scaled(factor):
        yield factor * 2

    with jt.no_grad():
        if x.sum() < 0:
            return x * 5
    with scaled(3) as factor:
        return x * factor


@over_samples()
def test_while_with_a_counter(x):
    rounds = 0
    while x.abs().max() > 0.5:
        x = x / 2
        rounds += 1
    return x * rounds


@over_samples()
def test_break_continue_and_else(x):
    total, i = 0, 0
    while i < 3:
        i += 1
        if x[i - 1] < -2:
            break
        if x[i - 1] < 0.3:
            continue
        total = total + x[i - 1]
    else:
        total = total + 100
    return x + total


@over_samples()
def test_return_from_nested_loops(x):
    for i in range(2):
        while x.abs().sum() < 20:
            x = x * 2
            if x.max() > 9:
                return x + i
        x = x / 3
    return x


@over_samples()
def test_a_long_for_with_break(x):
    for step in range(1000):  # noqa: B007
        x = x * 1.5
        if x.abs().sum() > 30:
            break
    return x * step


@over_samples()
def test_an_endless_for(x):
    for step in itertools.count(1):
        x = x * 2
        if x.abs().sum() > 30:
            return x / step
    return None


@over_samples()
def test_a_loop_swaps_and_lags(x):
    a, b, before = x, x * 2, None
    while a.abs().sum() < 40:
        if before is not None:
            b = b + before
        a, b, before = b, a + b, a
    return a - b


@dataclasses.dataclass
class State:
    position: object
    steps: int = 0


@over_samples()
def test_a_loop_carries_containers(x):
    state, sums, pair = State(x), {"total": x * 0, "count": 0.5}, [x, (x, 1)]
    while state.position.abs().sum() < 10:
        state = State(state.position * 2, state.steps + 1)
        sums["total"] = sums["total"] + state.position
        sums["count"] *= 2
        pair = [pair[1][0] + 1, (pair[0], pair[1][1] + 2)]
    return state, sums, pair


@over_samples()
def test_a_loop_writes_in_place(x):
    total, i = jt.zeros(8), 0
    while x.abs().sum() > 0.3:
        x *= 0.5
        total[i] = x.sum()
        total += 1
        i += 1
    return total


@over_samples()
def test_a_tensor_grows_in_a_loop(x):
    chain = x[:1]
    while chain.abs().sum() < 12:
        chain = jt.concat([chain, chain[-2:].sum() * 1.5])
    return chain / chain.shape[0]


@over_samples()
def test_a_list_grows_in_a_loop(x):
    history = [x]
    while x.abs().sum() > 1:
        x = x / 2
        history.append(x)
    return jt.stack(history, 1).sum(0) + jt.concat(history).sum() + history[-1][0] * len(history)


@over_samples()
def test_lists_that_grow_are_returned(x):
    rows, counts = [], []
    for i in range(20):
        if x.abs().sum() < 1:
            break
        x = x / 2
        rows.append(x)
        counts.append(i * i)
    return rows, counts


@over_samples()
def test_a_list_gets_items_under_a_condition(x):
    kept = [x[:1] * 0]
    for value in x:
        if value > 0.15:
            kept.append(value)
    total = 0
    for value in kept:
        total = total * 2 + value
    return total


@over_samples()
def test_a_write_reaches_whichever_array_was_chosen(x):
    other = x * 10
    chosen = x if x.sum() > 1 else other
    chosen += 1
    x *= 2
    return chosen + other


@over_samples()
def test_only_the_first_iteration_writes_to_the_argument(x):
    while x.abs().sum() < 20:
        x += 3
        x = x * 2
    return x


@over_samples(traces=0, lazy=5, because="may or may not be another")
def test_an_alias_that_a_loop_blurs(x):
    other = x * 2
    written, idle = x, other
    while x.abs().sum() < 20:
        written += 3
        written, idle = idle, written
    return other


@over_samples()
def test_numbers_that_are_read(x):
    peak = x.abs().max().item()
    count = int(peak) + 1
    if float(x[0]) > 0:
        peak = round(peak / 3, 2)
    return jt.ones(count).sum() * x * peak, count, jt.array(count), jt.array([peak, 1])


@over_samples()
def test_a_mask_decides_a_shape(x):
    kept = x[x > -2]
    return kept * kept.shape[0]


@over_samples()
def test_data_picks_from_a_list(x):
    return [jt.sin, jt.cos, jt.exp][x.argmax(0)[0]](x) * (0.5, 2, 3)[x.argmin(0)[0].item()]


@over_samples()
def test_builtins_that_test_their_items(x):
    parts = list(x)
    return x * max(parts) + any(v > 2 for v in parts) - all(v > 0 for v in parts) * sum(parts)


@over_samples()
def test_match_on_data(x):
    match int(x.sum()), {"first": x[0], "rest": x[1:]}:
        case 0 | 1, _:
            return x * 2
        case int(n), {"first": first} if first > 0:
            return x * n
        case _, {"rest": rest, **others}:
            return rest * len(others)


def halved_until_small(x):
    return x if x.abs().max() < 1 else halved_until_small(x / 2)


@over_samples(traces=0, lazy=5, because="recursion")
def test_recursion_on_data(x):
    return halved_until_small(x)


@over_samples(traces=0, lazy=5, because="comprehension")
def test_a_filter_on_data(x):
    return [value for value in x if value > 0]


@over_samples(traces=0, lazy=5, because="one path only")
def test_an_iterator_that_moves_on_one_path(x):
    factors = iter([2, 3])
    if x.sum() > 0:
        x = x * next(factors)
    return x * next(factors)


@both_ways()
def test_random_numbers_follow_the_path(to_static):
    @to_static
    def noisy(x):
        if x.sum() > 0:
            x = x + jt.rand(3)
        while x.abs().sum() < 8:
            x = x * (1 + jt.rand(1))
        return x + jt.randn(3)

    for x in samples():
        yield noisy(x), jt.rand(2)


@both_ways()
def test_ranges_of_tensors(to_static):
    @to_static
    def weighted(x, start, stop):
        total = jt.zeros(1)
        for n, i in enumerate(reversed(range(start, stop, 2))):
            total = total + x[i] * n + x[i : i + 2].sum() + x[: i + 1].mean()
        return total

    for start, stop in ((0, 7), (1, 2), (3, 3), (2, 8)):
        x = jt.arange(8).float32()
        y = weighted(x, jt.array(start), jt.array(stop))
        yield y, jt.grad(y + x.sum(), x)

"""What depends on the path, but has no variable, must never be seen as one path left it."""

import collections
import itertools

import pytest
from both_ways import over_samples

import jitloom as jt

pytestmark = pytest.mark.usefixtures("on_reference")


def lazily(because):
    return over_samples(traces=0, lazy=5, because=because)


@lazily("an iterator whose position depends on data")
def test_an_iterator_after_a_break(x):
    limits = iter([1.0, 2.0, 3.0, 4.0])
    for _, limit in enumerate(limits):
        if x.sum() < limit:
            break
    return x * sum(limits)


@lazily("an iterator whose position depends on data")
def test_a_counter_after_a_break(x):
    counter = itertools.count()
    for limit in counter:
        if x.sum() < limit:
            break
    return x * next(counter)


@lazily("an iterator whose position depends on data")
def test_an_iterator_of_unknown_length_is_used_twice(x):
    steps, total = enumerate(range(int(x.abs().sum().item()))), 0
    for _ in range(2):
        for n, _ in steps:
            total += n
    return x * total


@lazily("a generator with effects")
def test_a_generator_changes_a_variable(x):
    tests = 0

    def is_negative(n):
        nonlocal tests
        tests += 1
        return x[n] < 0

    return any(is_negative(n) for n in range(3)), tests


@lazily("a generator with effects")
def test_a_generator_changes_a_tensor(x):
    def raised():
        for _ in range(4):
            yield x.assign(x + 1)

    for each in raised():
        if each.sum() > 4:
            break
    return x * 1


@lazily("a list whose length depends on data")
def test_membership_in_a_list(x):
    tags = []
    if x.sum() > 0:
        tags.append("positive")
    return x * 2 if "positive" in tags else x


@lazily("a set that depends on data")
def test_an_operator_on_a_set(x):
    seen = {1}
    if x.sum() > 0:
        seen.add(2)
    return x * len(seen | {3})


@lazily("a list whose length depends on data")
def test_such_a_list_is_merged_with_another(x):
    tags = ["a"]
    if x.sum() > 0:
        tags.append("b")
    return x * len(tags if x[0] < 2 else ["c", "d"])


@lazily("whose keys depend on data")
def test_the_order_of_a_dict(x):
    gains = collections.OrderedDict(a=1, b=2)
    if x.sum() > 0:
        gains.move_to_end("a")
    return x * next(iter(gains.values()))


@lazily("may or may not be one that was changed")
def test_a_write_through_two_joins(x):
    first = [1.0]
    either = first if x[0] > 0 else [2.0]
    any_of_three = either if x[1] > 0 else [3.0]
    any_of_three[0] = 10.0
    return x * first[0]


@lazily("may or may not be one that was changed")
def test_one_of_two_lists_grows(x):
    short = [x]
    (short if x[0] > 0 else [x, x]).append(x)
    return x * len(short)


@over_samples()
def test_a_list_is_whole_on_the_path_that_skips_a_loop(x):
    counts = [0, 0]
    while x.abs().max() > 1:
        x = x / 2
        counts[0] += 2
        counts = counts[::-1]
    return x, counts


@lazily("in a list whose length depends on data")
def test_an_item_of_a_growing_list_is_changed(x):
    history = [x * 1]
    while history[-1].abs().max() > 1:
        history.append(history[-1] / 2)
    last = history[-1]
    last += 5
    return jt.stack(history)


@lazily("in a list whose length depends on data")
def test_a_carried_array_is_an_item_too(x):
    history = []
    while x.abs().max() > 1:
        x = x / 2
        history.append(x)
    x += 1
    return history


@lazily("may or may not be a row of another")
def test_a_write_to_one_of_two_rows(x):
    table = jt.zeros(2, 3)
    row = table[0] if x.sum() > 0 else table[1]
    row[0] = 5
    return table


@lazily("whether two objects are one")
def test_the_identity_of_a_list(x):
    first = [1]
    return x * (2 if (first if x.sum() > 0 else [2]) is first else 3)


@lazily("the identity of an object")
def test_the_id_of_a_tensor(x):
    return x * (2 if id(x if x.sum() > 0 else -x) == id(x) else 3)


@over_samples()
def test_an_attribute_of_a_local_function(x):
    def helper():
        pass

    helper.gain = 1
    if x.sum() > 0:
        helper.gain = 2
    return x * helper.gain


@over_samples()
def test_a_result_is_stopped_on_some_paths(x):
    y = (x * 2).stop_grad() if x.sum() > 0 else x * 3
    return y.exp()


@over_samples()
def test_a_leaf_from_inside_is_stopped_on_some_paths(x):
    y = jt.ones(3).stop_grad() if x.sum() > 0 else jt.ones(3)
    return y if x[0] > 2 else y * 2


@over_samples()
def test_a_loop_stops_what_it_carries(x):
    y, total = x * 1, x.abs().sum()
    while total > 2:
        y, total = (y * 2).stop_grad() if total > 7 else y * 3, total / 2
    return y + 1


@over_samples(traces=0, lazy=5, because="whether a tensor has a gradient")
def test_it_asks_what_is_stopped_on_some_paths(x):
    y = (x * 2).stop_grad() if x.sum() > 0 else x * 3
    return y.is_stop_grad()


@over_samples(traces=0, lazy=5, because="stopped on some paths")
def test_it_assigns_to_what_is_stopped_on_some_paths(x):
    y = (x * 2).stop_grad() if x.sum() > 0 else x * 3
    return y.assign(x * x)

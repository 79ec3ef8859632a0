"""Objects from outside that the interpreter cannot look into, or that hide their state."""

import collections
import dataclasses
import datetime
import enum
import functools
import math
import re
import types
import typing

import numpy as np
import pytest
from both_ways import UP, both_ways, normal, outcome, over_samples

import jitloom as jt
from jitloom import nn

pytestmark = pytest.mark.usefixtures("on_reference")


@pytest.mark.parametrize(
    ("argument", "functions"),
    [
        ([1.0, 5.0], (np.sum, np.max)),
        ("aB", (str.upper, str.lower)),
        (3.0, (jt.to_static(lambda k: k + 1), jt.to_static(lambda k: k * 9))),
    ],
)
@both_ways(traces=2)
def test_a_callee_is_replaced_by_another_of_its_class(to_static, argument, functions):
    applied = to_static(lambda function: function(argument))
    for function in functions:
        yield applied(function)


@both_ways(traces=2)
def test_a_wrapper_that_has_the_name_of_an_op(to_static):
    gain = 2.0

    @functools.wraps(nn.relu)
    def amplified(x):
        return nn.relu(x) * gain

    converted = to_static(lambda x: amplified(x))
    yield converted(jt.array(UP))
    gain = 3.0
    yield converted(jt.array(UP))


@both_ways(traces=1, lazy=1)
def test_the_specs_of_a_converted_callee_are_checked(to_static):
    inner = jt.to_static(lambda x: x + 1, [jt.InputSpec([2])])
    outer = to_static(lambda x: inner(x))
    yield outer(normal(2)), outcome(outer, normal(3))


class Settings(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@both_ways(traces=2)
def test_a_dict_that_is_its_own_namespace(to_static):
    settings = Settings(gain=2.0)
    scaled = to_static(lambda x: x * settings.gain)
    for settings["gain"] in (2.0, 3.0, 5.0):
        yield scaled(jt.array(UP))


@both_ways(traces=3)
def test_a_missing_key_is_made_in_python(to_static):
    counts = collections.Counter(a=2)
    scaled = to_static(lambda x, key: x * counts[key])
    yield scaled(jt.array(UP), "a"), scaled(jt.array(UP), "b")
    counts["b"] = 4
    yield scaled(jt.array(UP), "b")


@both_ways(traces=3)
def test_constants_with_attributes(to_static):
    class Label(str):
        pass

    mode, first, second = enum.Enum("Mode", "FAST").FAST, Label("a"), Label("a")
    mode.gain, first.gain, second.gain = 2, 1, 5
    scaled = to_static(lambda x, label: x * mode.gain * label.gain)
    yield scaled(jt.array(UP), first), scaled(jt.array(UP), second)
    mode.gain = 3
    yield scaled(jt.array(UP), second)


class Names(list):
    pass


@typing.runtime_checkable
class HasGain(typing.Protocol):
    gain: int


def refreshed(cache):
    cache["a"] = cache.pop("a")
    return list(cache)


def grown(cache):
    keys = cache.keys()
    cache["new"] = 1
    return len(keys)


def added(items):
    items |= {grown}


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda names: "b" in names, Names("a"), Names("ab")),
        (lambda match: match.group(), re.match(r"\d", "2"), re.match(r"\d", "3")),
        (
            lambda pair: pair[0] == pair[1],
            *[(datetime.date(1, 1, 1), datetime.date(1, 1, n)) for n in (1, 2)],
        ),
        (lambda x: isinstance(x, HasGain), types.SimpleNamespace(), types.SimpleNamespace(gain=1)),
        (lambda kind: vars(kind)["gain"], *[type("Layer", (), {"gain": n}) for n in (1, 2)]),
        (refreshed, {"a": 1, "b": 2}, {"a": 1, "b": 2}),
        (grown, {}, {}),
        (added, {refreshed}, {refreshed}),
    ],
)
@both_ways(traces=0, lazy=2)
def test_what_cannot_be_guarded_runs_lazily(to_static, function, first, second):
    converted = to_static(function)
    for given in (first, second):
        given = given.copy() if type(given) in (dict, set) else given
        yield (
            converted(given),
            list(given) if type(given) is dict else type(given) is set and len(given),
        )


@both_ways()
def test_methods_and_views_of_dicts_are_compared(to_static):
    layer, options = nn.Linear(1, 1), {"a": 1, "b": 2}

    def compared():
        keys = options.keys()
        return layer.execute == layer.execute, keys == {"a", "b"}, keys == ["a", "b"], keys - ["a"]

    yield to_static(compared)()


@both_ways(traces=3)
def test_sizes_as_keys(to_static):
    distinct = to_static(lambda x: len(dict.fromkeys(x.shape)))
    for shape in ((2, 3), (4, 5), (3, 3)):
        yield distinct(jt.ones(shape))


@pytest.mark.parametrize("module", ["__main__", "resnet", "_models"])
@both_ways()
def test_a_record_is_returned_whatever_its_module_is_called(to_static, module):
    kind = dataclasses.make_dataclass("Output", ["logits"])
    kind.__module__ = module
    yield to_static(lambda x: kind(x * 2))(jt.array(UP))


@over_samples(lazy=1, because="it met ValueError")
def test_a_calculation_is_made_for_its_error(x):
    try:
        math.log(x.sum().item())
    except ValueError:
        return x * 0
    return x * 2


@over_samples()
def test_the_class_of_an_extreme_depends_on_data(x):
    least = min(1, x.sum().item())
    return x.int32() * least, least


@over_samples(lazy=0)
def test_only_the_shape_of_a_slice_is_used(x):
    return x[: int(x.abs().max().item())].shape[0]


@both_ways(traces=2)
def test_only_the_shape_of_a_broadcast_is_used(to_static):
    like = to_static(lambda a, b: jt.ones((a + b).shape), [jt.InputSpec([None])] * 2)
    for sizes in ((3, 3), (4, 1), (1, 4)):
        yield like(*map(jt.ones, sizes))


@both_ways(traces=3)
def test_ranges_and_views_keep_their_kind_in_native_code(to_static):
    def described(x):
        sizes = collections.OrderedDict(rows=len(x))
        return int(np.sum(range(len(x)))), str(sizes), str({**sizes}.keys()), str({**sizes}.items())

    converted = to_static(described)
    for size in (2, 3, 4):
        yield converted(jt.ones(size))


@pytest.mark.parametrize("use", [jt.Var, lambda window: jt.ones(3) * window])
@both_ways(traces=0, lazy=2, because="a tensor of a deque")
def test_a_tensor_is_made_of_an_object(to_static, use):
    window, converted = collections.deque(UP, maxlen=3), to_static(lambda items: use(items))
    for newest in (4.0, 5.0):
        window.append(newest)
        yield converted(window)

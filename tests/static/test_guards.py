"""Nothing that a function reads from outside goes stale, and nothing that it writes is lost."""

import collections
import copy
import dataclasses
import enum
import functools
import importlib
import math
import random
import sys
import types

import numpy as np
import pytest
from both_ways import DOWN, MIXED, UP, both_ways, normal, outcome, over_samples, samples

import jitloom as jt
from jitloom import nn

pytestmark = pytest.mark.usefixtures("on_reference")

GAIN = 2.0


@both_ways(traces=2, because="GAIN is no longer 2.0")
def test_a_global_that_keeps_changing_becomes_an_input(to_static, monkeypatch):
    scaled = to_static(lambda x: x * math.sqrt(abs(GAIN)) / (GAIN + 1))
    for gain in (2.0, 3.0, -0.5, 7.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        yield scaled(jt.array(UP))


@both_ways(traces=7)
def test_equal_values_that_differ(to_static):
    shown = to_static(lambda x, k: (x + 1, repr(k)))
    for k in (1, True, 0.0, -0.0, "1", (1,), np.float32(1), 1):
        yield shown(jt.array(UP), k)


@both_ways(traces=2)
def test_a_builtin_is_shadowed(to_static):
    measured = to_static(lambda x: x * len(x))
    yield measured(jt.array(UP))
    globals()["len"] = lambda _: 10
    try:
        result = measured(jt.array(UP))
    finally:
        del globals()["len"]
    yield result


@both_ways(traces=4)
def test_callees_are_replaced(to_static):
    def helper(x, shift=1):
        return x + shift

    tools = types.SimpleNamespace(helper=helper)
    used = to_static(lambda x: tools.helper(x))
    yield used(jt.array(UP))
    helper.__defaults__ = (5,)
    yield used(jt.array(UP))
    helper.__code__ = (lambda x, shift: x * shift).__code__
    yield used(jt.array(UP))
    tools.helper = jt.exp
    yield used(jt.array(UP))


@both_ways()
def test_a_new_closure_in_each_call(to_static):
    applied = to_static(lambda function, x: function(x))
    for offset in samples():
        yield applied(lambda x: x + offset, jt.array(UP))  # noqa: B023


@both_ways(traces=5)
def test_attributes_of_every_kind(to_static):
    class Base:
        factor = "two"

        def scale(self, x):
            return x * len(self.factor)

    class Settings(Base):
        __slots__ = ("__hidden",)

        def hide(self, value):
            self.__hidden = value

        @property
        def shift(self):
            return getattr(self, "extra", 0) + len(self.__hidden)

    settings = Settings()
    settings.hide("a")
    used = to_static(lambda x: settings.scale(x) + settings.shift)
    for change in (
        lambda: None,
        lambda: setattr(Base, "factor", "three"),
        lambda: settings.hide("abc"),
        lambda: setattr(settings, "extra", 4),
        lambda: setattr(Settings, "scale", lambda self, x: -x),
    ):
        change()
        yield used(jt.array(UP))


@both_ways(traces=4)
def test_only_the_items_that_are_read_count(to_static):
    config = {"modes": {"double"}, "name": "first"}
    used = to_static(lambda x: x * (2 if "double" in config["modes"] else 1) + config.get("by", 0))
    for change in (
        lambda: None,
        lambda: config.update(name="second", other=[]),
        lambda: config["modes"].clear(),
        lambda: config.update(by=jt.array(MIXED)),
        lambda: config.update(by=jt.array(DOWN)),
        lambda: config.update(by=True),
    ):
        change()
        yield used(jt.array(UP))


class Attributes(dict):
    def __getattr__(self, name):
        return self[name]


@both_ways(traces=3)
def test_subclasses_and_order_of_dicts(to_static):
    config, order = Attributes(mode="add"), collections.OrderedDict(a=2, b=3)

    @to_static
    def used(x):
        for value in order.values():
            x = x * value + (config.mode == "add")
        return x

    yield used(jt.array(UP))
    order.move_to_end("a")
    yield used(jt.array(UP))
    config["mode"] = "none"
    yield used(jt.array(UP))


@both_ways(traces=4)
def test_modules_gain_layers_and_hooks(to_static):
    net = nn.Sequential(nn.Linear(3, 3), nn.Relu())
    converted, x = to_static(net), normal(2, 3)
    yield converted(x)
    net[0] = nn.Linear(3, 3)
    yield converted(x)
    net.append(nn.Linear(3, 2))
    yield converted(x)
    with net[0].register_forward_hook(lambda module, args, output: output * 2):
        yield converted(x)
    net[2].weight.stop_grad()
    net[2].bias.data[0] = 5
    yield converted(x)


@both_ways(traces=3)
def test_flags_count(to_static):
    layer = nn.Linear(3, 2)
    used = to_static(lambda x: layer(x))
    yield used(normal(2, 3))
    with jt.no_grad():
        yield used(normal(2, 3))
    with jt.flag_scope(amp_level=5):
        yield used(normal(2, 3))
    with jt.flag_scope(amp_level=5):
        yield used(normal(2, 3))


@both_ways(traces=2)
def test_flags_are_set_inside(to_static):
    @jt.no_grad()
    def stopped(x):
        return x * 2

    @to_static
    def used(x):
        with jt.flag_scope(amp_level=5):
            narrow = jt.matmul(x, x)
        return narrow, stopped(x), x * 3

    yield used(normal(2, 2)), jt.flags.no_grad, jt.flags.amp_level
    yield used(normal(2, 2).stop_grad())


class Meter:
    def __init__(self):
        self.count, self.total, self.last = 0, jt.zeros(1), None


@both_ways()
def test_writes_are_replayed(to_static):
    meter, cache, calls = Meter(), [jt.zeros(3), None], 0

    @to_static
    def step(x):
        nonlocal calls
        calls += 1
        if x.sum() > 0:
            meter.count += 1
            meter.total = meter.total + x.sum()
        meter.last = y = x * calls + cache[0]
        cache[0] = y / 2
        return y

    for x in samples():
        y = step(x)
        yield y, calls, meter.count, meter.total, meter.last is y, cache[0]


@both_ways(traces=2)
def test_two_objects_turn_out_to_be_one(to_static):
    @to_static
    def used(a, b, x):
        a["value"] = x * 2
        return b["value"] + 1

    first, second = {"value": jt.array(UP)}, {"value": jt.array(UP)}
    yield used(first, second, jt.array(DOWN))
    yield used(second, second, jt.array(MIXED))


@both_ways(traces=3)
def test_identity_is_guarded(to_static):
    special = jt.array(UP)
    used = to_static(lambda x, table: x * table.get(x, 1) + (x is special))
    other = jt.array(DOWN)
    yield used(other, {}), used(special, {}), used(other, {other: 5})


@both_ways()
def test_results_keep_their_identity(to_static):
    settings = {"kept": [1]}

    @to_static
    def used(x):
        y = [x * 2]
        return x, settings, y, y

    for x in samples():
        a, b, c, d = used(x)
        c.append(0)
        yield a is x, b is settings, c is d, c


@both_ways(traces=1, lazy=1, because="part of another array")
def test_a_write_to_a_row_reaches_its_parent(to_static):
    @to_static
    def clear(row):
        row[0] = 0

    whole, lone = normal(2, 3), jt.array(UP)
    clear(lone)
    clear(whole[1])
    yield whole, lone


@both_ways()
def test_an_old_value_that_is_held_is_not_overwritten(to_static, device):
    @to_static
    def advance(total):
        total.assign(total * 2 + 1)

    total = jt.array(UP).stop_grad()
    for _ in range(2):
        advance(total)
        kept, pending = total.detach(), total + 0
        advance(total)
        yield kept, pending, total.clone()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.tags.append("made")


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


@both_ways(traces=2)
def test_records_and_enums(to_static):
    @to_static
    def used(given, mode):
        made = Frozen(given.value * mode.value)
        return made.value, made.tags, mode.name, Mode(mode.value) is mode

    for x, mode in zip(samples(), [Mode.UP, Mode.UP, Mode.DOWN], strict=False):
        yield used(Frozen(x), mode)


@over_samples()
def test_everyday_python(x):
    from operator import mul  # noqa: PLC0415

    def pieces(count):
        yield from (x * n for n in range(count))

    named = {f"p{n:02d}": piece for n, piece in enumerate(pieces(3))}
    first, *middle, last = [named[key] for key in sorted(named, key=lambda k: -int(k[1:]))]
    table = np.arange(3, dtype="float32") * np.pi
    del named["p00"]
    merged = {**named, "z": last} | {"y": first}
    size = functools.reduce(mul, x.shape, 1) + len("a,b".split(",")) + len(merged)  # noqa: SIM905
    return first * jt.array(table) + sum(map(abs, middle)) / np.sqrt(size) + merged["z"]


@both_ways(traces=2)
def test_numpy_arrays_are_inputs(to_static):
    table = np.ones(3)
    used = to_static(lambda batch: (jt.array(batch) * table + jt.float32(table), jt.exp(table)))
    for rows in (2, 2, 3, 4):
        table += 1
        yield used(np.full((rows, 3), rows))


@both_ways(traces=0, lazy=3, because="NumPy array")
def test_a_numpy_array_that_is_worked_on(to_static):
    table = np.ones(3, "float32")
    used = to_static(lambda x: x * table.T)
    for _ in range(3):
        table += 1
        yield used(jt.array(UP))


@pytest.mark.parametrize(
    "impure",
    [
        lambda x: x * random.random(),
        lambda x: x * np.random.rand(),  # noqa: NPY002
        lambda x: print("seen") or x,
        lambda x: jt.peek(x) or x,
        lambda x: x * x.numpy().sum(),
        lambda x: x * x.data[0],
        lambda x: x * len(str(x)),
        lambda x: jt.seed(3) or jt.rand(2),
        lambda x: jt.linalg.inv(jt.diag(x)),
    ],
)
@both_ways(traces=0, lazy=5)
def test_what_cannot_be_captured_runs_lazily(to_static, impure):
    converted = to_static(impure)
    for x in samples():
        yield converted(x), jt.rand(1)


@both_ways(traces=0, lazy=40)
def test_a_refusal_undoes_what_came_before(to_static):
    log, meter = [], Meter()

    @to_static
    def step(x):
        meter.count += 1
        meter.total += jt.rand(1)
        x *= 2
        log.append(meter.count)
        return x

    x = jt.array([1e-9])
    for _ in range(40):
        step(x)
    yield x, log, meter.count, meter.total


@both_ways(traces=1, lazy=1, because="out of range")
def test_a_bad_index_raises_as_it_does_lazily(to_static):
    total = jt.zeros(1)

    @to_static
    def step(x, position):
        total.assign(total + 1)
        return x[position]

    for position in (1, 7, 0):
        yield outcome(lambda p: step(jt.array(UP), jt.array(p)).numpy(), position), total.clone()


def test_a_file_that_has_changed_is_not_believed(tmp_path, monkeypatch):
    path = tmp_path / "edited_later.py"
    path.write_text("def scaled(x):\n    return x * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    scaled = importlib.import_module("edited_later").scaled
    del sys.modules["edited_later"]
    path.write_text("def scaled(x):\n    return x * 3\n")
    converted = jt.to_static(scaled)
    assert converted(jt.array(UP)).tolist() == [2, 4, 6]
    assert "has changed since" in converted.explain()


def test_lambdas_on_one_line_are_told_apart():
    functions = lambda x: x + 1, lambda x: x * 10, lambda x: (lambda y: y - 1)(x)
    results = [jt.to_static(each, full_graph=True)(jt.array(3.0)).item() for each in functions]
    assert results == [4, 30, 2]


def test_a_copy_of_a_converted_module_uses_its_own_parameters():
    converted = jt.to_static(nn.Linear(3, 2), full_graph=True)
    x = normal(2, 3)
    before, copied = converted(x).numpy(), copy.deepcopy(converted)
    copied.weight *= 0
    np.testing.assert_array_equal(converted(x).numpy(), before)
    np.testing.assert_array_equal(copied(x).numpy()[0], copied.bias.numpy())


@both_ways(traces=2)
def test_a_flag_of_the_devices_is_read(to_static):
    allowed = to_static(lambda: jt.flags.allow_winograd)
    for setting in (1, 0):
        with jt.flag_scope(allow_winograd=setting):
            result = allowed()
        yield result


@both_ways(traces=0, lazy=1, because="global setting")
def test_a_flag_that_ops_read_is_set_inside(to_static):
    def wide():
        with jt.flag_scope(auto_convert_64_to_32=0):
            return jt.array(np.ones(2))

    yield to_static(wide)()

"""Nothing that a function reads from outside goes stale, and nothing that it writes is lost."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import importlib
import math
import random
import sys
import types
import weakref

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


@both_ways(traces=1, lazy=1, because="part of another tensor")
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
    log, meter = [0], Meter()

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


GAINED = {
    "a property": ("scale", property(lambda self: 5), lambda it: it.scale),
    "a property in place of a default": ("default", property(lambda _: 5), lambda it: it.default),
    "a setter": ("new", property(lambda _: 5, lambda *_: None), lambda it: setattr(it, "new", 1)),
    "truth": ("__bool__", lambda self: False, lambda it: 1 if it else 2),
    "length": ("__len__", lambda self: 0, lambda it: 1 if it else 2),
    "equality": ("__eq__", lambda *_: True, lambda it: it == 3),
    "a fallback": ("__getattr__", lambda *_: 5, lambda it: getattr(it, "other", 1)),
    "a hook": ("__getattribute__", lambda *_: {}, lambda it: it.scale),
    "a constructor": ("__init__", lambda it: vars(it).update(n=5), lambda it: vars(type(it)())),
}


@pytest.mark.parametrize("name", GAINED)
@pytest.mark.parametrize("depth", [0, 1])
def test_a_class_gains_a_member(name, depth):
    member, value, use = GAINED[name]

    def outcomes(function):
        kind = type("Derived", (type("Base", (), {"default": 0}),), {})
        instance = kind()
        vars(instance).update(scale=1, default=2)
        own, before = vars(instance), function(instance)
        own.pop("new", None)
        setattr(kind.__mro__[depth], member, value)
        return before, function(instance), own

    assert outcomes(jt.to_static(use)) == outcomes(use)


@both_ways(traces=2)
def test_an_operator_of_tensors_is_replaced(to_static, monkeypatch):
    doubled = to_static(lambda x: x * 2)
    yield doubled(jt.array(UP))
    with monkeypatch.context() as patched:
        patched.setattr(jt.Var, "__mul__", lambda a, b: a + b)
        result = doubled(jt.array(UP))
    yield result


@pytest.mark.parametrize(
    "make",
    [lambda: " ".join("ab"), lambda: tuple(UP), lambda: (jt.ones(1),), lambda: float("1.5")],
)
def test_equal_values_may_be_one_object_or_two(make):
    a, b = make(), make()
    for function in (lambda a, b: a is b, lambda a, b: id(a) == id(b)):
        converted = jt.to_static(function)
        assert [converted(a, other) for other in (a, b, a, b)] == [True, False, True, False]


def test_a_tuple_that_is_passed_through_is_the_same():
    converted = jt.to_static(lambda pair: pair, full_graph=True)
    assert all(converted(pair) is pair for pair in [(normal(1), 2), (normal(1), 2)])


class Doubled(jt.Function):
    def execute(self, x):
        self.x = x
        return x * 2

    def grad(self, grad):
        return grad * 2


def raising_on_a_path(function, x):
    assert x.sum() > 0
    return function(x)


def wrapping(offset):
    return functools.wraps(samples)(lambda x: x + offset)


HOLDERS = {
    "a closure": (lambda held: lambda x: x + held, lambda f, x: f(x)),
    "a wrapper": (wrapping, lambda f, x: f(x)),
    "a converted closure": (lambda held: jt.to_static(lambda x: x + held), lambda f, x: f(x)),
    "a partial": (lambda held: functools.partial(jt.add, held), lambda f, x: f(x)),
    "a method": (lambda held: held.add, lambda f, x: f(x)),
    "a built-in method": (lambda held: [held].append, lambda f, x: f(x)),
    "an identity": (lambda held: [held], lambda items, x: x * (id(items) > 0)),
    "a key": (lambda held: {held: 2}, lambda table, x: sum(k * v for k, v in table.items())),
    "a refusal": (lambda held: lambda x: x + held.numpy(), lambda f, x: f(x)),
    "an error": (lambda held: lambda x: x + held, raising_on_a_path),
    "a rule": (lambda held: held, lambda held, x: jt.grad(Doubled()(x * held).sum(), x)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_capture_keeps_no_argument_alive(name):
    holding, function = HOLDERS[name]
    converted, held = jt.to_static(function), jt.array(UP)
    alive = weakref.ref(held)
    converted(holding(held), jt.array(UP))
    del held
    gc.collect()
    assert alive() is None, converted.explain()


@both_ways(traces=1, lazy=1, because="out of range")
def test_a_read_that_nothing_uses_still_raises(to_static):
    @to_static
    def checked(x, position):
        x[position + 0].item()
        return x * 2

    for position in (0, 7):
        yield outcome(checked, jt.array(UP), jt.array(position))[0]


def test_an_op_warns_in_each_call():
    @jt.to_static
    def unrelated(x, y):
        return jt.grad(x.sum(), y)

    for _ in range(3):
        with pytest.warns(UserWarning, match="does not depend") as given:
            unrelated(jt.array(UP), jt.array(UP))
        assert [each.filename for each in given] == [__file__]
    assert (unrelated.trace_count, unrelated.fallback_count) == (1, 0)
    with pytest.raises(UserWarning, match="does not depend"):
        unrelated(jt.array(UP), jt.array(UP))


@both_ways(traces=0, lazy=1, because="seeds")
def test_no_handler_catches_a_refusal(to_static):
    def seeded():
        try:
            jt.seed(3)
        except BaseException:
            return None
        return jt.rand(1)

    yield to_static(seeded)()

"""The interpreter beside Python itself. Each program is captured whole, and must give the same."""

import abc
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import logging
import math
import operator
import os
import re
import threading
import types
import typing
import weakref

import pytest
from both_ways import UP, both_ways

import jitloom as jt

pytestmark = pytest.mark.usefixtures("on_reference")

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def caught(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


# Functions


def scaled(x, gain=2, *, shift=0.5):
    return x * gain + shift


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function.__name__, function(*args, **keywords)

    return wrapper


@program
def decorators(x):
    @logged
    @logged
    def inner(y, k=3):
        """Triples."""
        return y * k

    return inner(x), inner.__name__, inner.__doc__, inner.__wrapped__(x, k=1), logged(scaled)(x)


@program
def code_objects(x):
    code = scaled.__code__
    return code.co_varnames[: code.co_argcount], "gain" in code.co_varnames, scaled.__defaults__


@program
def signatures(x):
    found = inspect.signature(scaled)
    bound = found.bind(x, shift=1)
    bound.apply_defaults()
    kinds = [each.kind is each.KEYWORD_ONLY for each in found.parameters.values()]
    of_method = inspect.signature(Square(2).grown).parameters
    return scaled(*bound.args, **bound.kwargs), kinds, list(of_method), "self" in of_method


@functools.cache
def divisors(n):
    return [k for k in range(1, n + 1) if n % k == 0]


@program
def cached_functions(x):
    return x * sum(divisors(12)), divisors(6) is divisors(6), divisors(n=4)


@program
def partials_and_getters(x):
    upper, add = operator.methodcaller("upper"), operator.methodcaller("__add__", 1)
    split = operator.methodcaller("split", " ", maxsplit=1)
    return functools.partial(scaled, shift=0)(x), upper("a"), add(x), split("a b c")


@program
def closures(x):
    total, late = 0, [lambda: n for n in range(3)]  # noqa: B023 - they share `n`

    def add(k):
        nonlocal total
        total += k
        return total

    return x * add(1) * add(2), [each() for each in late]


@program
def names_of_functions(x):
    def outer():
        return lambda: None

    grown = CONFIG.grown
    code, rebound = grown.__code__, Square.area.__get__(Square(x))
    assert type(outer).__name__ == "function"
    return outer().__qualname__, grown.__name__, code.co_argcount, grown.__doc__, rebound()


@program
def operators_as_functions(x):
    tests = operator.not_(x.sum() > 0), operator.is_(x, x), operator.is_not(x, None)
    return tests, operator.contains([1], 1), operator.truth([x]), operator.abs(-x)


@program
def annotations(x):
    return typing.cast(typing.Optional[int], 3), isinstance(3, typing.Union[int, str])  # noqa: UP007, UP045


# Generators


def echo(log):
    try:
        got = yield 1
        while got is not None:
            got = yield got * 2
    except KeyError:
        yield "caught"
    finally:
        log.append("closed")
    return "done"


@program
def sending_and_throwing(x):
    log = []
    first, second = echo(log), echo(log)
    seen = [next(first), first.send(x), first.throw(KeyError("k")), next(first, "end")]
    next(second)
    second.close()
    return seen, log, caught(next, second), caught(next, [1])


@program
def delegating(x):
    def outer(log):
        yield from echo(log)
        result: str = yield from echo(log)
        yield result

    log = []
    return list(outer(log)), log


@program
def the_value_of_a_generator(x):
    items = echo([])
    next(items)
    try:
        next(items)
    except StopIteration as stop:
        return stop.value


@program
def a_generator_that_leaks_its_end(x):
    def leaking():
        yield next(iter(()))

    return caught(list, leaking()), caught(list, (next(iter(())) for _ in "a"))


@program
def a_comprehension_that_leaks_its_end(x):
    return caught(lambda: [next(iter(())) for _ in "a"])


@program
def kinds_of_iterators(x):
    items, mapped = echo([]), map(abs, [])
    return iter(items) is items, [*map(inspect.isgenerator, (items, mapped))], type(mapped)


@program
def iterating_a_callable(x):
    items = [3, 2, 0, 1]
    return list(iter(items.pop, 2))


@program
def more_iterators(x):
    small = lambda n: n < 3  # noqa: E731
    first, second = itertools.tee([x, 2 * x])
    return (
        list(itertools.starmap(scaled, [(x, 1), (x, 3)])),
        list(itertools.takewhile(small, [1, 5, 2])),
        list(itertools.dropwhile(small, [1, 5, 2])),
        list(itertools.filterfalse(small, [1, 5, 2])),
        list(itertools.compress([x, 1, 2], [1, 0, 1])),
        [(key, list(group)) for key, group in itertools.groupby([1, 2, 5, 1], small)],
        list(itertools.combinations_with_replacement("ab", 2)),
        [*first, *second],
    )


# Context managers and errors


@contextlib.contextmanager
def noting(log, name):
    log.append(f"enter {name}")
    try:
        yield name
    except KeyError:
        log.append("swallowed")
    finally:
        log.append(f"leave {name}")


@program
def managers_from_generators(x):
    log = []
    with noting(log, "a") as a, contextlib.nullcontext(x) as y, noting(log, "b"):
        log.append((a, y + 1))
        raise KeyError(a)
    with contextlib.suppress(ValueError), noting(log, "c"):
        raise ValueError("passes through")
    return log, noting(log, "d")(scaled)(x)


@program
def exit_stacks(x):
    log = []
    with contextlib.ExitStack() as stack:
        for name in "ab":
            stack.enter_context(noting(log, name))
        stack.callback(log.append, "callback")
    return log


@program
def exit_stacks_that_unwind(x):
    log = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(noting(log, "a"))
        raise KeyError("k")
    return log


class MissingError(LookupError):
    def __init__(self, name):
        super().__init__(f"no {name}")
        self.name = name


@program
def chained_errors(x):
    try:
        try:
            raise KeyError("a")
        except KeyError as error:
            raise MissingError("b") from error
    except LookupError as error:
        return str(error), error.name, type(error.__cause__).__name__, error.__context__.args


@program
def raising_again_in_a_callee(x):
    def again():
        raise

    try:
        raise KeyError("a")
    except KeyError:
        return caught(again)


MODE = contextvars.ContextVar("mode", default="plain")
LOCAL = threading.local()
LOCAL.depth = 1


@program
def context_variables(x):
    before, token = MODE.get(), MODE.set("fast")
    try:
        return before, MODE.get(), LOCAL.depth, getattr(LOCAL, "width", None)
    finally:
        MODE.reset(token)


# Objects


class Shape(abc.ABC):
    sides: typing.ClassVar = {"square": 4}

    @abc.abstractmethod
    def area(self): ...

    def grown(self, by=1):
        return type(self)(self.side + by)


class Square(Shape):
    def __init__(self, side):
        self.side = side

    def __repr__(self):
        return f"Square({self.side})"

    def area(self):
        return self.side**2

    @functools.cached_property
    def rim(self):
        return self.side * self.sides["square"]


@program
def classes(x):
    square = Square(x).grown()
    names = Square.__name__, type(square).__qualname__, str(Square), [*map(str, Square.__mro__)]
    return square.area(), square.rim, names, issubclass(Square, Shape), caught(Shape)


@program
def text_of_objects(x):
    square = Square(2)
    return f"{square} {square!r:>12} {square!s}", str(square), repr(square), str(b"a", "ascii")


@dataclasses.dataclass
class Output:
    logits: typing.Any
    extras: list = dataclasses.field(default_factory=list)
    label: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class WrappedOutput(collections.OrderedDict):
    logits: typing.Any = None

    def __post_init__(self):
        for field in dataclasses.fields(self):
            self[field.name] = getattr(self, field.name)


def keeping(init):
    return functools.wraps(init)(lambda self, **fields: init(self, **fields))


WrappedOutput.__init__ = keeping(WrappedOutput.__init__)


@program
def records(x):
    output = dataclasses.replace(Output(x), extras=[1])
    return output, WrappedOutput(logits=x), dataclasses.is_dataclass(output)


@program
def records_as_dicts(x):
    return dataclasses.asdict(Output(1, [Output(2)])), dataclasses.astuple(Output(3))


@program
def equal_records(x):
    return Output(1) == Output(1, label="a"), Output(1) != Output(2), Output(1) == 1


class Pair(typing.NamedTuple):
    first: typing.Any
    second: int = 2


@program
def named_tuples(x):
    pair = Pair(x)
    return pair._replace(second=3), pair._asdict(), Pair._make([1, 2]), pair._fields


class Kind(enum.Enum):
    MEAN = "mean"
    SUM = "sum"


@program
def enums(x):
    return Kind("sum").name, Kind["MEAN"].value, [*Kind, *Kind.__members__], f"{Kind.SUM}"


CONFIG = Square([1, {"a": (2, [3])}])


@program
def shallow_copies(x):
    twin = copy.copy(CONFIG)
    twin.extra = x
    return twin.side is CONFIG.side, list(vars(twin)), copy.copy([x]), copy.copy(CONFIG.side[1])


@program
def the_state_of_an_object(x):
    square = Square(2)
    return square.__getstate__(), square.__getstate__() is vars(square)


@program
def deep_copies(x):
    twin = copy.deepcopy(CONFIG)
    twin.side[1]["a"][1].append(4)
    return twin.side, CONFIG.side, copy.deepcopy({"k": {1, 2}, "o": collections.OrderedDict(a=1)})


class Options(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class Keywords(typing.TypedDict):
    gain: int


OPTIONS, WEAK = Options(gain=2), weakref.ref(CONFIG)


@program
def borrowed_special_methods(x):
    own = Options()
    own.scaled = x * OPTIONS.gain
    return dict(own), own.missing, Keywords(gain=1)


@program
def finding_objects(x):
    squares = [Square(1), CONFIG, None]
    return squares.index(WEAK()), squares.count(None), caught(squares.index, Square(1))


@program
def namespaces(x):
    space = types.SimpleNamespace(a=x)
    space.b = 2
    del space.a
    return vars(space), hasattr(space, "a")


# Containers, text and numbers


@program
def queues(x):
    window = collections.deque([1, 2], maxlen=3)
    window.append(x)
    window.extend([4])
    window.appendleft(0)
    window.rotate()
    return window.popleft(), len(window), window[-1], list(window), bool(window)


@program
def counting_and_grouping(x):
    groups = collections.defaultdict(list)
    groups["a"].append(x)
    counts = collections.Counter("abca")
    assert groups.default_factory is list
    return dict(groups), counts.most_common(1), dict(collections.defaultdict(int, a=1))


@program
def layered_dicts(x):
    chain = collections.ChainMap({"a": 1}, {"a": 2, "b": x})
    ordered = collections.OrderedDict.fromkeys("abc")
    ordered.move_to_end("a")
    return chain["a"], chain.get("b"), dict(collections.UserDict(a=1)), ordered.popitem(last=False)


@program
def searching_and_sorting(x):
    pairs = [(2, x), (1, -x)]
    pairs.sort(key=lambda pair: pair[0])
    return pairs, bisect.bisect([1, 4, 9], 5), heapq.nsmallest(1, [3, 1]), max("ab", key=ord)


@program
def comparing_containers(x):
    return {"a": 1} == {"a": 1}, [1, 2] < [1, 3], {1} <= {1, 2}, {"a": x} != {}, (1,) * 2 + (2,)


@program
def strings(x):
    name = "layer.{}.{kind}".format(3, kind="q")
    return name.split("."), "-".join(str(n) for n in x.shape), "%s:%d" % (name, 2)  # noqa: UP031


@program
def patterns(x):
    found = re.match(r"(\w+)\.(\d+)", "layer.3")
    return found[1], found.groups(), re.sub(r"\d", "n", "a1"), re.compile("a").findall("aba")


@program
def numbers(x):
    return math.gcd(4, 6), pow(2, 5, 7), int("ff", 16), (5).bit_length(), round(2.567, 1)


@program
def the_environment(x):
    logging.getLogger(__name__).debug("%s", x)
    return os.environ.get("JITLOOM_NO_SUCH_NAME", "unset"), os.getenv("PATH")


@pytest.mark.parametrize("function", PROGRAMS)
@both_ways()
def test_a_program_is_captured_whole(to_static, function):
    converted = to_static(function, full_graph=True)
    for gain in (1, 2):
        yield converted(jt.array(UP) * gain)

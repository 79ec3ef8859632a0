"""A capture means what the running Python means, in whatever its versions have changed."""

import functools
import importlib.util
import linecache
import math
import sys

import pytest
from both_ways import UP, both_ways, samples

import jitloom as jt

pytestmark = pytest.mark.usefixtures("on_reference")

SUMS = {
    "tenths": lambda x, k: sum([0.1] * 10),
    "a float start": lambda x, k: sum([1.0, -1e100], start=1e100),
    "ints among floats": lambda x, k: sum([1e17, 3 + k, -1e17, True]),
    "a number that varies": lambda x, k: sum(each for each in (1e100, k + 0.5, -1e100)),
    "elements": lambda x, k: sum([1e100, x[0].item(), -1e100]),
    "of two types": lambda x, k: sum([0.5, 1e100, 1.5 if x.sum() > 0 else 0, -1e100]),
    "infinite": lambda x, k: sum([math.inf, x[0].item(), 1.0]),
    "a negative zero": lambda x, k: sum([-abs(x[0].item()) * 0], -0.0),
    "complex": lambda x, k: sum([1e100j, 1j, -1e100j]),
    "before an array": lambda x, k: sum([1e30, 1.0, -1e30, x[0], 1.0]).item(),
}


@pytest.mark.parametrize("name", SUMS)
def test_sum_rounds_as_python_does(name):
    converted = jt.to_static(SUMS[name], full_graph=True)
    for k, x in enumerate(samples()):
        assert repr(converted(x, k)) == repr(SUMS[name](x, k))
    assert converted.fallback_count == 0


def test_sum_of_a_list_whose_length_depends_on_data():
    def tenths(x):
        parts = []
        while len(parts) < x.item():
            parts.append(0.1)
        return sum(parts)

    converted = jt.to_static(tenths, full_graph=True)
    for count in map(jt.array, (10, 3, 0, 30)):
        assert repr(converted(count)) == repr(tenths(count))


class Whole:
    def __index__(self):
        return 2

    def __float__(self):
        return 7.0


class Members:
    bound = functools.partial(lambda *args: len(args), 0)
    chained = classmethod(property(lambda cls: 3))


def or_its_error(function):
    try:
        return function()
    except (AttributeError, TypeError, ValueError) as error:
        return type(error).__name__


CHANGED = {
    "map": lambda k: list(map(max, [1, 2], [k], strict=True)),
    "map that fits": lambda k: list(map(max, [1], [k], strict=True)),
    "reduce": lambda k: functools.reduce(max, [1, 2], initial=k),
    "placeholder": lambda k: functools.partial(lambda *args: args, functools.Placeholder, 1)(k),
    "partial as a method": lambda k: Members().bound(k),
    "class property": lambda k: Members.chained == 3,
    "slice as a key": lambda k: {slice(k + 1): 5}.get(slice(1 + k)),
    "int": lambda k: int(Whole()),
    "pow": lambda k: math.pow(-8, 1 / 3),
    "sum of text": lambda k: sum(["a"], ""),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", CHANGED)
def test_builtins_take_and_refuse_what_python_does(name):
    function = CHANGED[name]
    converted = jt.to_static(lambda k: or_its_error(lambda: function(k)))
    for k in (3, 4, 5):
        assert converted(k) == or_its_error(functools.partial(function, k))


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs type parameters")
@both_ways(traces=0, lazy=1, because="type parameters")
def test_a_type_parameter_hides_a_global(to_static, tmp_path):
    text = "T = 1\ndef outer():\n    def inner[T](): return T == 1\n    return inner()\n"
    yield to_static(imported(tmp_path / "generic.py", text).outer)()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("return x * 2", "return x * 3"),
        ("return x * 2.5", "return x * 3.5"),
        ("return x * -n", "return x * ~n"),
        ("return x * +n", "return x * -n"),
        ("return x * (n and 4)", "return x * (n or  4)"),
        ("return x * len(f'{str(n)!r}')", "return x * len(f'{str(n)!s}')"),
        ("return x * len([n, n])", "return x * len({n, n})"),
        ("return (lambda: x * 2)()", "return (lambda: x * 3)()"),
        ("assert n == 1; return x", "assert n == 2; return x"),
        ("assert n; return x * 2", "assert n; return x * 3"),
    ],
)
def test_no_edit_of_a_file_is_believed(tmp_path, before, after):
    path, start = tmp_path / "edited.py", "def edited(x, n=1):\n    "
    edited = imported(path, start + before).edited
    path.write_text(start + after)
    converted = jt.to_static(edited)
    assert converted(jt.array(UP)).tolist() == edited(jt.array(UP)).tolist()
    assert "has changed since" in converted.explain()


def test_a_cell_of_a_notebook_is_compiled_statement_by_statement(monkeypatch):
    lines = ["import math\n", "def scaled(x: Unknown):\n", "    return x * math.sqrt(4)\n"]
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, lines, "<cell>"))
    flags, names = importlib.import_module("__future__").annotations.compiler_flag, {"math": math}
    exec(compile("\n" + "".join(lines[1:]), "<cell>", "exec", flags), names)
    assert jt.to_static(names["scaled"], full_graph=True)(jt.array(UP)).tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    "fail", [lambda: max([]), lambda: (lambda a: a)(), lambda: Members.absent, lambda: {}["key"]]
)
@pytest.mark.parametrize("show", [str, lambda error: error.args, lambda error: f"{error}"])
def test_a_caught_error_has_the_words_of_this_python(fail, show):
    def worded():
        try:
            fail()
        except Exception as error:
            return show(error)

    assert jt.to_static(worded)() == worded()

"""How a capture treats one of jitloom's functions follows from its marks, not from its module."""

import operator
import types

import pytest

import jitloom as jt
from jitloom._capture.interpreter import calls
from jitloom._engine import purity

pytestmark = pytest.mark.usefixtures("on_reference")


def doubled(x):
    return x + x


@pytest.mark.parametrize("module", ["jitloom._engine.tensor.x", "jitloom.nn.x", "jitloom.cli.x"])
@pytest.mark.parametrize(
    ("mark", "is_interpreted"),
    [
        (purity.pure, False),
        (purity.intrinsic, False),
        (purity.impure, True),
        (lambda function: function, True),
    ],
)
def test_a_function_is_treated_alike_in_any_module(monkeypatch, module, mark, is_interpreted):
    moved = mark(types.FunctionType(doubled.__code__, globals()))
    moved.__module__ = module
    interpreted, definition_of = [], calls.definition_of
    monkeypatch.setattr(
        calls, "definition_of", lambda each: interpreted.append(each) or definition_of(each)
    )
    result = jt.to_static(lambda x: moved(x), full_graph=True)(jt.array([1.0, 2.0]))
    assert result.tolist() == [2.0, 4.0]
    assert (moved in interpreted) == is_interpreted


def test_a_pure_method_that_cannot_run_natively_is_interpreted():
    synced = jt.to_static(lambda x: (x + 1).sync() * 2, full_graph=True)
    assert synced(jt.array([1.0, 2.0])).tolist() == [4.0, 6.0]


def test_a_module_class_is_made_inside_a_capture():
    scaled = jt.to_static(lambda x, k: jt.make_module(operator.mul)(k)(x), full_graph=True)
    for k in (2.0, 3.0, 4.0):
        assert scaled(jt.array([1.0, k]), k).tolist() == [k, k * k]
    assert (scaled.trace_count, scaled.fallback_count) == (2, 0)

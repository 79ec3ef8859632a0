"""Editors read the source and run none of it, so what they show must be written there."""

import ast
import importlib
import inspect
import pkgutil
from functools import cache
from pathlib import Path

import pytest

import jitloom as jt
from jitloom import init, nn

FOR_IMPORT_ONLY = {"cli", "torch"}
MODULES = sorted(
    {each.name for each in pkgutil.iter_modules(jt.__path__) if each.name[0] != "_"}
    - FOR_IMPORT_ONLY
)


@cache
def source_of(module):
    return ast.parse(Path(importlib.import_module(module).__file__).read_text("utf-8"))


def written_docstring(value):
    """Of any definition of its name: there are several for an overload or a property."""
    nodes = [source_of(value.__module__)]
    for name in value.__qualname__.split("."):
        nodes = [each for node in nodes for each in node.body if getattr(each, "name", "") == name]
    return any(map(ast.get_docstring, nodes))


def imports_in(node):
    found = (each for each in ast.walk(node) if isinstance(each, ast.ImportFrom))
    return [alias for each in found if each.module != "__future__" for alias in each.names]


@pytest.mark.parametrize("owner", [jt, jt.Var, nn, nn.Module, init], ids=lambda x: x.__name__)
def test_each_function_has_a_def_with_a_docstring(owner):
    names = getattr(owner, "__all__", None) or [name for name in dir(owner) if name[0] != "_"]
    members = {name: getattr(owner, name) for name in names if name != "compile_options"}
    members = {name: inspect.unwrap(getattr(x, "fget", x)) for name, x in members.items()}
    defined = {n: x for n, x in members.items() if inspect.isfunction(x) or inspect.isclass(x)}
    assert len(defined) > 20
    assert [name for name, value in defined.items() if not written_docstring(value)] == []


def test_the_lazy_names_are_declared():
    tree = source_of("jitloom")
    declared = {alias.name for alias in imports_in(tree) if alias.asname == alias.name}
    declared |= {each.target.id for each in ast.walk(tree) if isinstance(each, ast.AnnAssign)}
    declared |= set(vars(importlib.import_module("jitloom._names")))
    assert {*dir(jt), *MODULES} - declared == set()


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_what_it_imports_for_others(name):
    """In an installed package, an import counts as private unless it is marked as an export."""
    module, tree = importlib.import_module(f"jitloom.{name}"), source_of(f"jitloom.{name}")
    used = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
    plain = {each.asname or each.name for each in imports_in(tree) if each.asname != each.name}
    offered = {each for each in plain - used if each[0] not in "_*"}
    assert offered - set(getattr(module, "__all__", ())) == set()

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
    """By its path, since the module object of a public path may be a private one."""
    path = Path(jt.__path__[0], *module.split(".")[1:])
    file = path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")
    return ast.parse(file.read_text("utf-8"))


def static_names(module, *, for_star=False):
    """The names that an editor finds in a module, or by a star import of it."""
    names, listed = set(), set()
    for node in ast.walk(source_of(module)):
        match node:
            case ast.Assign([ast.Name("__all__")], ast.List() as more) | ast.AugAssign(
                ast.Name("__all__"), _, ast.List() as more
            ):
                listed.update(ast.literal_eval(more))
            case ast.ImportFrom(origin, [ast.alias("*")]):
                names |= static_names(origin, for_star=True)
            case ast.alias(name, asname):
                names.add(asname or name)
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                names.add(name)
    return listed if for_star and listed else names


@cache
def documented():
    """The name of each function and class with a docstring, and the docstring."""
    trees = [ast.parse(p.read_text("utf-8")) for p in Path(jt.__path__[0]).rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    defined = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {(node.name, text) for node in defined if (text := ast.get_docstring(node))}


def written_docstring(value):
    return (value.__name__, inspect.cleandoc(value.__doc__ or "")) in documented()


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
    declared |= static_names("jitloom._jittor.names")
    assert {*dir(jt), *MODULES} - declared == set()


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_what_it_imports_for_others(name):
    """In an installed package, an import counts as private unless it is marked as an export."""
    module, tree = importlib.import_module(f"jitloom.{name}"), source_of(f"jitloom.{name}")
    assert set(getattr(module, "__all__", ())) - static_names(f"jitloom.{name}") == set()
    used = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
    plain = {each.asname or each.name for each in imports_in(tree) if each.asname != each.name}
    offered = {each for each in plain - used if each[0] not in "_*"}
    assert offered - set(getattr(module, "__all__", ())) == set()

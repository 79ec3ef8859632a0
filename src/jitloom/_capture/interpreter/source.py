"""The syntax tree of a function, if its file still says what the function does."""

from __future__ import annotations
import __future__

import ast
import linecache
import os
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.ir.capture import GraphBreak

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda
_PACKAGE = __file__.rsplit(os.sep, 3)[0] + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NAME_FIELDS = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


@dataclass(frozen=True)
class Definition:
    node: FunctionNode
    locals: frozenset[str]
    globals: frozenset[str]
    is_generator: bool


class _Rewriter(NamedTuple):
    rewrite: Callable[..., None]
    config: object


def is_user_code(code: CodeType) -> bool:
    """Whether it is neither jitloom's nor the standard library's."""
    name = code.co_filename
    is_standard = name.startswith(("<frozen ", _STANDARD_LIBRARY)) and "-packages" not in name
    return not is_standard and not is_library_file(name)


def is_library_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def full_name(function: Any) -> str:
    """The qualified name with its module. A user's wrapper keeps its own module despite `wraps`."""
    module = function.__module__
    is_wrapper = type(function) is FunctionType and "__wrapped__" in vars(function)
    if is_wrapper and is_user_code(function.__code__):
        module = function.__globals__.get("__name__")
    return f"{module}.{function.__qualname__}"


def enclosing_definition(function: Any) -> Any:
    """The top-level class or function that it is written in, which may be itself."""
    if not hasattr(function, "__code__"):  # it has a cache
        function = function.__wrapped__
    return function.__globals__.get(function.__code__.co_qualname.partition(".")[0])


def is_ours(function_or_class: Any) -> bool:
    return full_name(function_or_class).startswith("jitloom.")


def definition_of(function: FunctionType) -> Definition:
    code = function.__code__
    is_frozen = code.co_filename.startswith("<frozen ")
    filename = function.__globals__.get("__file__", "") if is_frozen else code.co_filename
    linecache.lazycache(filename, function.__globals__)
    pytest = function.__globals__.get("@pytest_ar")  # which rewrites a test file's assertions
    config = pytest and getattr(function.__globals__.get("__loader__"), "config", None)
    found = _find(code, filename, pytest and _Rewriter(pytest.rewrite_asserts, config))
    if isinstance(found, str):
        raise GraphBreak(f"the source of {function.__qualname__} {found}")
    return found


@lru_cache(maxsize=2048)
def _find(code: CodeType, filename: str, rewriter: _Rewriter | None) -> Definition | str:
    """The definition, or what is wrong with the source."""
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename))
    if not text:
        return "is not available"
    try:
        candidates = _functions(text).get((code.co_name, code.co_firstlineno), [])
        node = _narrowest(code, candidates)
        if node is None or not (is_library_file(filename) or _agrees(code, text, rewriter)):
            return "has changed since it was run"
    except (SyntaxError, ValueError):
        return "has changed since it was run"
    return analysed(node)


@lru_cache(maxsize=128)
def _functions(text: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """The function nodes by name and first line, with private names mangled as CPython does."""
    found: dict[tuple[str, int], list[FunctionNode]] = {}
    with warnings.catch_warnings(action="ignore"):
        stack: list[tuple[Any, str]] = [(ast.parse(text), "")]
    while stack:
        node, owner = stack.pop()
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *[each.lineno for each in node.decorator_list]])
            found.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.ClassDef):
            owner = node.name.lstrip("_")
        elif owner and (field := _NAME_FIELDS.get(type(node))):
            name = getattr(node, field)
            if name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{owner}{name}")
        stack += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def _narrowest(code: CodeType, candidates: list[FunctionNode]) -> FunctionNode | None:
    """Of several lambdas on one line, the innermost that holds all of the code."""
    if len(candidates) < 2:
        return next(iter(candidates), None)
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]

    def holds(node: Any) -> bool:
        body = node.body
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(first <= start and end <= last for start, end in spans)

    holding = [node for node in candidates if spans and holds(node)]
    return max(holding, key=lambda node: node.col_offset, default=None)


def _agrees(code: CodeType, text: str, rewriter: _Rewriter | None) -> bool:
    """Whether compiling `text` gives this very code: its bytecode, constants, names and positions.

    A notebook compiles each statement on its own, which gives other bytecode than a file's.
    """
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | code.co_flags & __future__.annotations.compiler_flag
    return any(code in _compiled(text, flags, rewriter, n) for n in (None, code.co_firstlineno))


@lru_cache(maxsize=32)
def _compiled(
    text: str, flags: int, rewriter: _Rewriter | None, line: int | None
) -> list[CodeType]:
    """All code of `text`, or of the statement that holds `line`."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        if rewriter is not None:
            rewriter.rewrite(tree, text.encode(), None, rewriter.config)
        if line is not None:
            tree.body = [each for each in tree.body if (each.end_lineno or 0) >= line][:1]
        found = [compile(tree, "", "exec", flags, dont_inherit=True)]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _own_nodes(roots: list[Any]) -> Iterator[Any]:
    """The nodes that run in one function's frame, and not in that of a nested function."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        if isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            stack += ast.iter_child_nodes(node)


@lru_cache(maxsize=4096)
def analysed(node: FunctionNode) -> Definition:
    bound = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    declared: dict[type, set[str]] = {ast.Global: set(), ast.Nonlocal: set()}
    is_generator = False
    for each in _own_nodes(node.body if isinstance(node.body, list) else [node.body]):
        match each:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.MatchMapping(rest=str(name)):
                bound.add(name)
            case ast.alias():
                bound.add(each.asname or each.name.partition(".")[0])
            case ast.Global() | ast.Nonlocal():
                declared[type(each)].update(each.names)
            case ast.Yield() | ast.YieldFrom():
                is_generator = True
            case _ if isinstance(getattr(each, "name", None), str):
                bound.add(each.name)
    outer = declared[ast.Global] | declared[ast.Nonlocal]
    return Definition(node, frozenset(bound - outer), frozenset(declared[ast.Global]), is_generator)

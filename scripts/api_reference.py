"""Write the API reference from the docstrings: a Markdown page for each public module."""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import jitloom


class Written(str):
    """Appears in a signature as it is, without quotes."""

    __repr__ = str.__str__


def public_modules(name: str = "jitloom") -> Iterator[tuple[str, ModuleType]]:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        print(f"{name} is left out, since {error.name} is not installed.")
        return
    yield name, module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        inner = f"{name}.{found.name}"
        is_published = module.__name__ == name or hasattr(sys.modules.get(inner), "__all__")
        if is_published and not found.name.startswith("_"):
            yield from public_modules(inner)


def public_members(module: ModuleType) -> dict[str, Any]:
    """Those in `__all__`, or else those that jitloom defines."""
    names = getattr(module, "__all__", None) or [
        name for name, value in vars(module).items() if name[0] != "_" and _is_ours(value)
    ]
    members = {name: getattr(module, name) for name in sorted(names, key=str.casefold)}
    return {name: value for name, value in members.items() if not inspect.ismodule(value)}


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "jitloom"


class Reference:
    """What has several names is described under the first, and the others link to it."""

    def __init__(self) -> None:
        self._links: dict[int, tuple[str, Any]] = {}

    def page(self, title: str, module: ModuleType) -> str:
        members = public_members(module)
        parts = [f"# {title}", inspect.getdoc(module) or ""]
        parts.append(" · ".join(f"[`{name}`](#{name})" for name in members))
        for name, value in members.items():
            parts.append(f'## <a id="{name}"></a>`{name}`')
            if id(value) in self._links:
                parts.append(f"The same as {self._links[id(value)][0]}.")
                continue
            if _is_ours(value):
                self._links[id(value)] = f"[`{title}.{name}`]({title}.md#{name})", value
            parts += self._entry(name, value)
        return "\n\n".join(filter(None, parts)) + "\n"

    def _entry(self, name: str, value: Any) -> list[str]:
        if not _is_ours(value) and not callable(value):
            return [f"`{value!r}`" if isinstance(value, int | float | str | None) else ""]
        parts = [f"```python\n{_signature(name, value)}\n```"] if callable(value) else []
        parts.append(_docstring(value))
        kind = value if inspect.isclass(value) else type(value)
        return parts + (list(self._class_members(kind)) if _is_ours(kind) else [])

    def _class_members(self, kind: type) -> Iterator[str]:
        """Those of a base that has been described are left to it."""
        members: dict[str, Any] = {}
        for base in filter(_is_ours, kind.__mro__):
            if base is not kind and id(base) in self._links:
                yield f"It also has the members of {self._links[id(base)][0]}."
                break
            members = {**vars(base), **_attribute_docstrings(base), **members}
        for name in sorted(name for name in members if name[0] != "_"):
            member = getattr(members[name], "__func__", members[name])
            if isinstance(member, Written):
                heading, text = name, str(member)
            elif isinstance(member, property):
                heading, text = name, _docstring(member)
            elif inspect.isroutine(member):
                heading, text = _signature(name, member), _docstring(member)
            else:
                heading, text = name, ""
            yield f"- `{heading}`\n\n{textwrap.indent(text, '  ')}".rstrip()


def _signature(name: str, function: Any) -> str:
    def plain(annotation: Any) -> Any:
        if not isinstance(annotation, str):
            return annotation
        return Written(re.sub(r"\bV\b", "Var", annotation.replace("VarLike[V]", "VarLike")))

    def brief(default: Any) -> Any:
        has_address = " at 0x" in repr(default)
        return Written(getattr(default, "__name__", "...")) if has_address else default

    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return f"{name}(...)"
    parameters = [
        each.replace(annotation=plain(each.annotation), default=brief(each.default))
        for each in signature.parameters.values()
    ]
    result = signature.empty if inspect.isclass(function) else plain(signature.return_annotation)
    return f"{name}{signature.replace(parameters=parameters, return_annotation=result)}"


def _docstring(value: Any) -> str:
    """Its own: an inherited one describes something else."""
    return inspect.cleandoc(value.__doc__) if isinstance(value.__doc__, str) else ""


@cache
def _class_definitions() -> dict[tuple[str, str], ast.ClassDef]:
    """By name and docstring, since a public class's `__module__` is not the file that it is in."""
    files = sorted(Path(jitloom.__file__).parent.rglob("*.py"), reverse=True)
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    return {(x.name, ast.get_docstring(x) or ""): x for x in nodes if isinstance(x, ast.ClassDef)}


@cache
def _attribute_docstrings(kind: type) -> dict[str, Written]:
    """The strings that follow assignments in a class or its methods, which Python does not keep."""
    tree = _class_definitions().get((kind.__name__, inspect.cleandoc(kind.__doc__ or "")))
    if tree is None:
        return {}
    found = {}
    scopes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.FunctionDef))
    for pair in (pair for scope in scopes for pair in pairwise(scope.body)):
        match pair:
            case (
                ast.AnnAssign(target=target) | ast.Assign(targets=[target]),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                found[ast.unparse(target).removeprefix("self.")] = Written(inspect.cleandoc(text))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/reference"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    reference, index = Reference(), ["# API reference\n", "| Module | Contents |", "|---|---|"]
    for name, module in public_modules():
        summary = (inspect.getdoc(module) or "").partition("\n")[0]
        (folder / f"{name}.md").write_text(reference.page(name, module), "utf-8")
        index.append(f"| [{name}]({name}.md) | {summary} |")
    (folder / "README.md").write_text("\n".join(index) + "\n", "utf-8")
    print(f"Wrote {folder / 'README.md'}")


if __name__ == "__main__":
    main()

"""What dill's pickles ask for.

dill names a built-in type by a call, and stores a script's own classes and functions as code.
Here each of those becomes a name, like any other global, and none of the code is looked at.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jitloom.checkpoint._builder import Builder
from jitloom.checkpoint._errors import damaged
from jitloom.checkpoint._placeholder import Global, Placeholder

_RENAMED_TYPES = {
    "PartialType": ("functools", "partial"),
    "SliceType": ("builtins", "slice"),
    "SimpleNamespace": ("types", "SimpleNamespace"),
}
_RANGE = re.compile(r"range\((-?\d{1,19}), (-?\d{1,19})(?:, (-?\d{1,19}))?\)")
_PARTS_OF_CODE = (
    *("_create_cell", "_create_code", "_create_dtypemeta", "_create_typing_tuple", "_getattr"),
    *("_get_attr", "_create_lock", "_create_rlock", "_create_weakref", "_create_weakproxy"),
)
_PARTS_OF_CLASSES = (
    *("builtins.property", "builtins.staticmethod", "builtins.classmethod", "builtins.object"),
    "re._compile",
)


def dill_functions(builder: Builder) -> dict[str, Callable[..., Any]]:
    def built_in_type(name: Any) -> Any:
        return builder.find(*_RENAMED_TYPES.get(_text(name), ("builtins", name)))

    def own_class(_: Any, name: Any, bases: Any, members: Any) -> Any:
        return builder.find(members.get("__module__", "__main__"), name)

    def own_function(code: Any, namespace: Any, name: Any = "", *_: Any) -> Placeholder:
        return Placeholder(f"the function {_text(name)}")

    def array(build: Any, args: Any, state: Any, *_: Any) -> Any:
        return builder.set_state(builder.call(build, args), state)

    def from_repr(text: Any) -> Any:
        if match := _RANGE.fullmatch(_text(text)):
            return range(*map(int, filter(None, match.groups())))
        if text in ("Ellipsis", "NotImplemented"):
            return builder.find("builtins", text)
        return builder.call(Global("eval"), ())

    def set_attribute(owner: Any, *_: Any) -> None:
        """How it completes a class or a closure."""
        if not isinstance(owner, Placeholder):
            builder.call(Global("setattr"), ())

    def annotation(name: str, first: Any, *rest: Any) -> Any:
        """`int | None` or `List[int]`, in the signature of a function."""
        if type(first) is Global and first.name.startswith(("typing.", "_operator.or_")):
            return Placeholder(first.name, rest)
        return builder.call(Global(name), ())

    helpers: dict[str, Callable[..., Any]] = {
        "_load_type": built_in_type,
        "_create_type": own_class,
        "_create_namedtuple": lambda name, fields, module, *_: builder.find(module, name),
        "_create_function": own_function,
        "_setattr": set_attribute,
        "_create_array": array,
        "_eval_repr": from_repr,
        "_import_module": lambda name, *_: Global(_text(name)),
    }
    inert = *(f"dill._dill.{name}" for name in _PARTS_OF_CODE), *_PARTS_OF_CLASSES
    return {
        **{f"dill._dill.{name}": function for name, function in helpers.items()},
        **{name: partial(_inert, name) for name in inert},
        "builtins.setattr": set_attribute,
        "builtins.reduce": partial(annotation, "reduce"),  # as protocol 2 spells it
        "_functools.reduce": partial(annotation, "reduce"),
        "_operator.getitem": partial(annotation, "getitem"),
        "types.new_class": lambda name, *_: builder.find("__main__", name),
    }


def _inert(name: str, *args: Any) -> Placeholder:
    return Placeholder(name, args)


def _text(name: Any) -> str:
    if type(name) is not str or len(name) > 1000:
        raise damaged("its pickle names a global by something other than a name")
    return name

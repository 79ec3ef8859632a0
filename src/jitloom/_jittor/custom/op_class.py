"""An op that is written as a C++ class against op.h."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char, c_char_p, c_double, c_int64, c_void_p
from typing import Any, Literal, NamedTuple, TypeAlias

from jitloom._engine.errors import CompileError, ShapeError
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._jittor.custom import frame
from jitloom._jittor.custom.code import HostRunner
from jitloom._jittor.custom.frame import Array, Descriptor
from jitloom._jittor.custom.preprocessor import (
    Macros,
    closing,
    line_marker,
    parameters,
    quoting,
    without_comments,
)
from jitloom._jittor.custom.toolchain import entry_point, preamble

Kind: TypeAlias = Literal["var", "vars", "ints", "name", "text", "float", "int"]

_INTEGER = r"(?:bool|size_t|index_t|u?int\d*(?:_t)?|(?:unsigned|long|short|int)+)"
_KINDS: dict[Kind, str] = {
    "var": r"Var\*",
    "vars": r"vector<Var\*>",
    "ints": rf"NanoVector|vector<{_INTEGER}>",
    "name": "NanoString",
    "text": "string",
    "float": r"float(32|64)?|double",
    "int": _INTEGER,
}
_INSTANCE = "auto* instance = (jittor::detail::Instance*)jitloom_frame->context;"


class Parameter(NamedTuple):
    name: str
    kind: Kind
    type: str
    default: str | None


class _Argument(ctypes.Structure):
    _fields_ = (
        ("is_given", c_int64),
        ("whole", c_int64),
        ("real", c_double),
        ("text", c_char_p),
        ("items", POINTER(c_int64)),
    )


class _Instance(ctypes.Structure):
    _fields_ = (
        ("arguments", POINTER(_Argument)),
        ("op", c_void_p),
        ("output_count", c_int64),
        ("outputs", POINTER(Descriptor) * 64),
        ("definitions", c_char * 2048),
    )


class OpClass:
    """`texts` are the headers and then the source, by file name. With `wrap` they are put inside
    the namespace."""

    def __init__(
        self, name: str, texts: Mapping[str, str], options: tuple[str, ...], *, wrap: bool
    ) -> None:
        self.name, self.texts, self.options, self.wrap = name, texts, options, wrap
        self.class_name = "".join(word[:1].upper() + word[1:] for word in name.split("_")) + "Op"
        declarations = without_comments("\n".join(texts.values()))
        self.parameters = self._parameters(declarations)
        self._is_jit = bool(re.search(r"jit_run\b", declarations))
        self._runs: dict[tuple[str, str], int] = {}
        with quoting(texts):
            self._manager = self._compile_manager()

    def _parameters(self, text: str) -> list[Parameter]:
        """Those of the first constructor."""
        start = re.search(rf"(?<![~\w]){self.class_name}\s*\(", text)
        end = start and closing(text, start.end() - 1)
        if not re.search(rf"\b(struct|class)\s+{self.class_name}\b", text) or not start or not end:
            raise CompileError(
                f"The op {self.name!r} needs a struct {self.class_name} with a constructor."
            )
        found: list[Parameter] = []
        for type, name, default in parameters(text[start.end() : end]):
            bare = re.sub(r"\bconst\b|\b\w+::|[&\s]", "", type)
            kind = next((k for k, pattern in _KINDS.items() if re.fullmatch(pattern, bare)), None)
            if kind is None:
                raise CompileError(
                    f"{self.class_name} has a parameter of type {type}, which Python cannot pass.",
                    hint="Use Var*, vector<Var*>, NanoVector, NanoString, string or a number.",
                )
            found.append(Parameter(name or f"argument{len(found)}", kind, type, default))
        return found

    def _unit(self, index: str, definitions: str, macros: Macros | None) -> str:
        parts = [preamble(index, "host.h", "op.h"), definitions]
        names = "|".join(re.escape(label.rpartition("/")[2]) for label in self.texts)
        for label, text in self.texts.items():
            text = re.sub(rf'(?m)^[ \t]*#\s*(include\s*"(.*/)?({names})"|pragma\s+once)', "", text)
            text = macros.expand(text, label) if macros else f"{line_marker(1, label)}{text}\n"
            parts.append(_in_namespace(text) if self.wrap else text)
        return "".join(parts)

    def _compile_manager(self) -> int:
        """The entry point that makes an instance, runs one that is not compiled, or ends one."""
        arguments = []
        for number, each in enumerate(self.parameters):
            given, type = f"instance->arguments[{number}]", f"std::decay_t<{each.type}>"
            value = f"{given}.as<{type}>()"
            default = f"{given}.is_given ? {value} : []() -> {type} {{ return {each.default}; }}()"
            arguments.append(value if each.default is None else default)
        statements = f"""{_INSTANCE}
            if (jitloom_frame->data.count("run")) instance->op->run();
            else if (instance->op) delete instance->op;
            else instance->op = new {self.class_name}({", ".join(arguments)}), instance->describe();
        """
        return entry_point(self._unit("long long", "", None), statements, self.options)

    def _jit_entry(self, key: str, index: str) -> int:
        if (key, index) not in self._runs:
            pairs = re.findall(r"[«\[](\w+)[:=]([^«\[\]]*)", key)
            values = {"JIT": "1", "JIT_cpu": "1", **dict(pairs)}
            definitions = "".join(f"#define {name} {value}\n" for name, value in values.items())
            statements = f"{_INSTANCE} static_cast<{self.class_name}*>(instance->op)->jit_run();"
            with quoting(self.texts):
                unit = self._unit(index, definitions, Macros(values))
                self._runs[key, index] = entry_point(unit, statements, self.options)
        return self._runs[key, index]

    def __call__(self, arrays: Sequence[Array], arguments: Mapping[str, Any]) -> list[Array]:
        """An argument that is a Var is given as its position in `arrays`."""
        table = frame.descriptors(arrays)
        packed = [_packed(each, arguments, table) for each in self.parameters]
        instance = _Instance((_Argument * len(packed))(*packed))
        try:
            frame.enter(self.name, self._manager, context=instance)
            described = [each.contents for each in instance.outputs[: instance.output_count]]
            outputs = [self._allocate(each) for each in described]
            address = self._manager
            if self._is_jit:
                index = frame.index_type([each.shape for each in (*arrays, *outputs)])
                address = self._jit_entry(instance.definitions.decode(), index)
            with frame.profiled(self.name, "\n".join(self.texts.values()), arrays, outputs):
                frame.enter(self.name, address, data={"run": 1}, context=instance)
            return frame.with_final_shapes(self.name, [*table, *described], arrays, outputs)
        finally:
            if instance.op:
                frame.enter(self.name, self._manager, context=instance)

    def _allocate(self, output: Descriptor) -> Array:
        if not output.is_shaped and not output.rank:
            raise ShapeError(f"{self.name} has an output whose shape infer_shape did not set.")
        array = HostRunner().new_array(output.shape, dtype_named(output.dtype.decode()))
        output.describe(array)
        return array


def _in_namespace(text: str) -> str:
    """Includes are repeated outside it, so that their guards make those inside empty."""
    includes = re.findall(r"(?m)^[ \t]*#\s*include\s*<(?!cu[db]|thrust)[^>]*>", text)
    return "\n".join([*includes, f"namespace jittor {{{text}}}", ""])


def _packed(
    parameter: Parameter, arguments: Mapping[str, Any], table: ctypes.Array[Descriptor]
) -> _Argument:
    if parameter.name not in arguments:
        return _Argument()
    value = arguments[parameter.name]
    match parameter.kind:
        case "var":
            return _Argument(True, whole=ctypes.addressof(table[value]))
        case "vars" | "ints":
            items = (
                value if parameter.kind == "ints" else [ctypes.addressof(table[n]) for n in value]
            )
            return _Argument(True, whole=len(items), items=(c_int64 * len(items))(*items))
        case "name" | "text":
            return _Argument(True, text=value.encode())
        case "float":
            return _Argument(True, real=value)
    return _Argument(True, whole=value)

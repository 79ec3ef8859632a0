"""An op that is written as a C++ class against op.h."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_double, c_int64, c_void_p
from typing import Any, Literal, NamedTuple, TypeAlias

from jitloom._engine.backends import device_named
from jitloom._engine.errors import CompileError, GradientError, JitloomError
from jitloom._engine.ir.dtypes import DType, dtype_named
from jitloom._engine.ir.node import Shape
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
from jitloom._jittor.var import Var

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
        ("kind", c_int64),
        ("whole", c_int64),
        ("real", c_double),
        ("text", c_char_p),
        ("items", POINTER(c_int64)),
    )


_ABSENT, _VAR, _VARS, _INTS, _TEXT, _TEXTS, _FLOAT, _INT, _BOOL = range(9)
"""The kinds of `Argument` in op.h."""
_Maker = CFUNCTYPE(c_void_p, c_char_p, c_int64, POINTER(_Argument))


class _Instance(ctypes.Structure):
    _fields_ = (
        ("arguments", POINTER(_Argument)),
        ("op", c_void_p),
        ("output_count", c_int64),
        ("outputs", POINTER(Descriptor) * 64),
        ("definitions", c_char * 2048),
        ("maker", _Maker),
        *((name, c_void_p) for name in ("out", "dout", "v")),
        ("v_index", c_int64),
        ("gradient", c_void_p),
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
        self.is_jit = bool(re.search(r"jit_run\b", declarations))
        self.has_gradient = bool(re.search(r"\bVarPtr\s+(\w+::)?grad\s*\(", declarations))
        self._runs: dict[tuple[str, str], int] = {}
        with quoting(texts):
            self.manager = self._compile_manager()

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
        """The entry point that makes an instance, runs or differentiates one, or ends one."""
        arguments = []
        for number, each in enumerate(self.parameters):
            given, type = f"instance->arguments[{number}]", f"std::decay_t<{each.type}>"
            value = f"{given}.as<{type}>()"
            default = f"{given}.kind ? {value} : []() -> {type} {{ return {each.default}; }}()"
            arguments.append(value if each.default is None else default)
        statements = f"""{_INSTANCE}
            if (jitloom_frame->data.count("run")) instance->op->run();
            else if (jitloom_frame->data.count("grad")) instance->differentiate();
            else if (instance->op) delete instance->op;
            else instance->op = new {self.class_name}({", ".join(arguments)}), instance->describe();
        """
        return entry_point(self._unit("long long", "", None), statements, self.options)

    def jit_entry(self, key: str, index: str) -> int:
        if (key, index) not in self._runs:
            pairs = re.findall(r"[«\[](\w+)[:=]([^«\[\]]*)", key)
            values = {"JIT": "1", "JIT_cpu": "1", **dict(pairs)}
            definitions = "".join(f"#define {name} {value}\n" for name, value in values.items())
            statements = f"{_INSTANCE} static_cast<{self.class_name}*>(instance->op)->jit_run();"
            with quoting(self.texts):
                unit = self._unit(index, definitions, Macros(values))
                self._runs[key, index] = entry_point(unit, statements, self.options)
        return self._runs[key, index]


class Instance:
    """One call's C++ object. An argument that is a Var is given as its position in `arrays`."""

    def __init__(self, op: OpClass, arrays: Sequence[Array], arguments: Mapping[str, Any]) -> None:
        self.op, self._arrays, self._inputs = op, arrays, frame.descriptors(arrays)
        packed = [_packed(each, arguments, self._inputs) for each in op.parameters]
        self._state = state = _Instance((_Argument * len(packed))(*packed))
        weakref.finalize(self, _destroy, op, state, self._inputs).atexit = False
        frame.enter(op.name, op.manager, context=state)
        self._outputs = [each.contents for each in state.outputs[: state.output_count]]

    def run(self) -> list[Array]:
        """An output that was given no shape has one element, as in Jittor."""
        op, arrays, described = self.op, self._arrays, [*self._inputs, *self._outputs]
        outputs = [new_array(x.shape or (1,), dtype_named(x.dtype.decode())) for x in self._outputs]
        for descriptor, array in zip(self._outputs, outputs, strict=True):
            descriptor.describe(array)
        address = op.manager
        if op.is_jit:
            index = frame.index_type([each.shape for each in (*arrays, *outputs)])
            address = op.jit_entry(self._state.definitions.decode(), index)
        with frame.profiled(op.name, "\n".join(op.texts.values()), arrays, outputs):
            frame.enter(op.name, address, data={"run": 1}, context=self._state)
        self._arrays = ()  # `grad` sees shapes and dtypes alone
        for descriptor in described:
            descriptor.address = None
        return frame.with_final_shapes(op.name, described, arrays, outputs)

    def gradient(
        self,
        inputs: Sequence[Var],
        outputs: Sequence[Var],
        position: int,
        number: int,
        seed: Var,
        find: Callable[[str], Callable[..., Any]],
    ) -> Var | None:
        """Call `grad` for an input and an output. `find` gives the ops that it makes, by name."""
        pairs = zip((*self._inputs, *self._outputs), (*inputs, *outputs), strict=True)
        known = {ctypes.addressof(descriptor): x for descriptor, x in pairs}
        made: list[Descriptor] = []
        failures: list[BaseException] = []

        def address_of(x: Var) -> int:
            made.append(descriptor := _shape_of(x))
            known[ctypes.addressof(descriptor)] = x
            return ctypes.addressof(descriptor)

        def make(name: bytes, count: int, arguments: Any) -> int | None:
            try:
                result = find(name.decode())(*[_unpacked(x, known) for x in arguments[:count]])
                return address_of(result if isinstance(result, Var) else result[0])
            except BaseException as error:  # it cannot pass through C++
                failures.append(error)
                return None

        state, maker = self._state, _Maker(make)
        state.maker, state.dout, state.v_index = maker, address_of(seed), position
        state.out, state.v = map(ctypes.addressof, (self._outputs[number], self._inputs[position]))
        try:
            frame.enter(self.op.name, self.op.manager, data={"grad": 1}, context=state)
        except JitloomError:
            if not failures:
                raise
            raise failures.pop() from None
        finally:
            state.maker = _Maker()
        return _known(state.gradient, known) if state.gradient else None


def _destroy(op: OpClass, state: _Instance, *needed: object) -> None:
    if state.op:
        frame.enter(op.name, op.manager, context=state)


def new_array(shape: Shape, dtype: DType, start: Array | None = None) -> Array:
    """One on the host that holds zeros, or a copy of `start`."""
    runner, nbytes = HostRunner(), frame.capacity_of(shape) * dtype.itemsize
    memory = device_named("cpu").pool.allocate(nbytes)
    if start is None:
        runner.fill(memory.address, 0, nbytes)
    else:
        runner.copy(memory.address, start.memory.address, nbytes)
    return Array(memory, shape, dtype)


def _shape_of(x: Var) -> Descriptor:
    descriptor = Descriptor(num=x.numel(), size=x.nbytes, is_shaped=1, rank=x.ndim)
    descriptor.extents[: x.ndim], descriptor.dtype = x.shape, str(x.dtype).encode()
    return descriptor


def _known(address: int, known: Mapping[int, Var]) -> Var:
    if address not in known:
        raise GradientError("grad used a Var that is no input, output or result of its own call.")
    return known[address]


def _unpacked(argument: _Argument, known: Mapping[int, Var]) -> Any:
    kind, whole = argument.kind, argument.whole
    if kind in (_VARS, _INTS):
        items = argument.items[:whole] if whole else []
        return items if kind == _INTS else [_known(each, known) for each in items]
    if kind in (_TEXT, _TEXTS):
        text = argument.text.decode()
        return text if kind == _TEXT else text.split("\x1f")[:-1]
    if kind == _VAR:
        return _known(whole, known)
    return argument.real if kind == _FLOAT else bool(whole) if kind == _BOOL else whole


def _in_namespace(text: str) -> str:
    """Includes are repeated outside it, so that their guards make those inside empty."""
    includes = re.findall(r"(?m)^[ \t]*#\s*include\s*<(?!cu[db]|thrust)[^>]*>", text)
    return "\n".join([*includes, f"namespace jittor {{{text}}}", ""])


def _packed(
    parameter: Parameter, arguments: Mapping[str, Any], table: ctypes.Array[Descriptor]
) -> _Argument:
    if parameter.name not in arguments:
        return _Argument(_ABSENT)
    value = arguments[parameter.name]
    match parameter.kind:
        case "var":
            return _Argument(_VAR, whole=ctypes.addressof(table[value]))
        case "vars" | "ints":
            items = (
                value if parameter.kind == "ints" else [ctypes.addressof(table[n]) for n in value]
            )
            return _Argument(_INTS, whole=len(items), items=(c_int64 * len(items))(*items))
        case "name" | "text":
            return _Argument(_TEXT, text=value.encode())
        case "float":
            return _Argument(_FLOAT, real=value)
    return _Argument(_INT, whole=value)

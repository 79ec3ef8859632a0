"""A model in C: its instructions as statements on top of library.c, and its header."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from jitloom._capture.function import ConversionError
from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._capture.serialize.stages import Stage
from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.ir.dtypes import DTYPES
from jitloom._interop.exported_model import ExportedModel, Operand, walk
from jitloom._interop.native import instruction_sets, sampling
from jitloom._interop.native.literals import dtype_code, initializer, integers, number, string
from jitloom._interop.native.tables import VariantWriter
from jitloom._interop.native.variants import variants_of
from jitloom._interop.native.weights import WeightSection

_UNSAFE_IN_COMMENTS = re.compile(r"[^ -~]|[*\\/]")


def _shipped(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


class ProgramWriter:
    def __init__(
        self,
        model: ExportedModel,
        prefix: str,
        specialize: Sequence[Mapping[str, int]],
        section: WeightSection,
    ) -> None:
        self._model, self._prefix, self._section = model, prefix, section
        self._exact = sampling.stage_sizes(
            model, [sampling.named_start(model, each) for each in specialize]
        )
        self._samples = sampling.stage_sizes(model, sampling.all_starts(model))
        moved = {a for each in walk(model.block) if each[0] == "move" for a, _ in each[1]}
        self._fixed = {x.variable: x for x in model.weights if x.variable not in moved}
        self.variants = VariantWriter(self._fixed, section)
        self._definitions: list[str] = []
        self._used: set[int] = set()
        """The variables that the statements need."""
        self._most_pending = len(model.outputs)

    def source(self) -> str:
        """It makes the plans, and fills the section of weights."""
        model = self._model
        try:
            statements = [*self._inputs(), *self._block(model.block), *self._outputs()]
        except OverflowError as error:
            raise ConversionError(f"{model.name} cannot be exported, because {error}.") from None
        statements = [*self._weights(), *statements]
        target = instruction_set()
        lacking = "".join(
            f"!{instruction_sets.FEATURE_TESTS[name]} ? {string(name)} : "
            for name in sorted(instruction_sets.features(target))
        )
        macros = {
            "EXPORTED(name)": f"{self._prefix}_##name",
            "NAME": string(self._prefix),
            "INSTRUCTION_SET": string(instruction_sets.name_of(target)),
            "MISSING_FEATURE": f"({lacking}0)",
            "INPUTS": len(model.inputs),
            "OUTPUTS": len(model.outputs),
            "VARIABLES": max(self._used, default=0) + 1,
            "MOST_PENDING": self._most_pending,
            "MOST_WORDS": self.variants.most_words,
            "MOST_SLOTS": self.variants.most_slots,
            "HOST_OPS": ", ".join(f"OP_{name}" for name in FUNCTIONS),
            "DTYPES": initializer(
                f"[{dtype_code(x)}] = {{{string(x.name)}, {x.itemsize}}}" for x in DTYPES.values()
            ),
        }
        parts = [
            "#define _GNU_SOURCE",
            header("cpu/runner.c"),
            "#pragma GCC visibility push(default)",
            self.header(),
            "#pragma GCC visibility pop",
            "#define INLINE static inline\ntypedef int64_t index_t;\ntypedef uint64_t uindex_t;",
            header("index.h"),
            *[f"#define {name} {value}" for name, value in macros.items()],
            *map(_shipped, ("numbers.h", "library.c")),
            *[f"HIDDEN kernel_t {each.name};" for each in self.variants.kernels],
            *self._definitions,
            "static void program(context_t *c) {",
            *statements,
            "}\n",
        ]
        return "\n".join(parts)

    def header(self) -> str:
        model, lines = self._model, ["Inputs:"]
        for n, (name, spec, _, _) in enumerate(model.inputs):
            shape = ", ".join("?" if x is None else str(x) for x in spec.named_shape)
            lines.append(f"  {n}: {name}, {spec.dtype}[{shape}]")
        lines += "Outputs:", *[f"  {n}: {each.name}" for n, each in enumerate(model.outputs)]
        return Template(_shipped("interface.h.in")).substitute(
            name=self._prefix,
            instruction_set=instruction_sets.name_of(instruction_set()),
            ports="\n".join(f" * {_UNSAFE_IN_COMMENTS.sub('_', x)}" for x in lines),
            inputs=len(model.inputs),
            outputs=len(model.outputs),
        )

    def _variable(self, variable: int) -> int:
        self._used.add(variable)
        return variable

    def _number(self, operand: Operand) -> str:
        how, content = operand
        return number(content) if how == "value" else f"c->at[{self._variable(content)}].number"

    def _value(self, operand: Operand) -> str:
        how, content = operand
        if how == "value":
            return f"(value_t){{{number(content)}}}"
        return f"c->at[{self._variable(content)}]"

    def _weights(self) -> Iterator[str]:
        """Those that no stage has in its table."""
        for weight in self._model.weights:
            if weight.variable in self._used:
                array, offset = weight.array, self._section.plain(weight)
                type = f"{dtype_code(array.dtype.name)}, {array.ndim}, {integers(array.shape)}"
                value = self._value(("variable", weight.variable))
                yield f"create_array(&{value}, {type}, jitloom_weights + {offset});"

    def _inputs(self) -> Iterator[str]:
        for n, (name, spec, variable, extents) in enumerate(self._model.inputs):
            shape = integers(-1 if x is None else x for x in spec.shape)
            wanted = string(f"{spec.dtype}{list(spec.named_shape)}".replace("'", ""))
            type = f"{dtype_code(spec.dtype)}, {len(spec.shape)}, {shape}"
            yield f"check_input(c->inputs + {n}, {string(name)}, {wanted}, {type});"
            if variable is not None:
                yield f"bind_input(&c->at[{self._variable(variable)}], c->inputs + {n});"
            for axis, target in enumerate(extents):
                if target is not None:
                    extent = self._number(("variable", target))
                    names = f"{string(name)}, {string(str(spec.named_shape[axis]))}"
                    yield f"bind_extent(&{extent}, c->inputs[{n}].shape[{axis}], {names});"
        if self._model.random:
            key, position = (self._number(("variable", n)) for n in self._model.random)
            yield f"{key} = random_key(), {position} = integer(0);"

    def _outputs(self) -> Iterator[str]:
        for n, (_, operand) in enumerate(self._model.outputs):
            yield f"set_output(&c->pending[{n}], {self._value(operand)});"

    def _block(self, block: Sequence[Any]) -> Iterator[str]:
        for instruction in block:
            match instruction:
                case "stage", *_, stage:
                    yield self._stage(stage)
                case "calculate", name, operands, target:
                    args = f"(number_t[]){initializer(map(self._number, operands))}"
                    result = self._number(("variable", target))
                    yield f"{result} = calculate(OP_{name}, {len(operands)}, {args});"
                case "read", source, target:
                    array = self._value(("variable", source))
                    yield f"{self._number(('variable', target))} = only_element({array}.array);"
                case "require", test, expected, error, message:
                    status = "BAD_INDEX" if error is IndexError else "FAILED"
                    text = string(f"{error.__name__}: {message}")
                    failure = f'fail(JITLOOM_{status}, "%s", {text});'
                    yield f"if ({self._truth(test)} != {int(expected)}) {failure}"
                case "move", moves:
                    self._most_pending = max(self._most_pending, len(moves))
                    for n, (_, source) in enumerate(moves):
                        yield f"c->pending[{n}] = shared({self._value(source)});"
                    for n, (target, _) in enumerate(moves):
                        yield f"commit(c, {n}, {self._variable(target)});"
                case "if", test, then, otherwise:
                    yield from (f"if ({self._truth(test)}) {{", *self._block(then), "} else {")
                    yield from (*self._block(otherwise), "}")
                case "loop", test, body, back_edge:
                    yield from ("for (;;) {", *self._block(body))
                    yield from (f"if (!{self._truth(test)}) break;", *self._block(back_edge), "}")

    def _truth(self, variable: int) -> str:
        return f"truth({self._number(('variable', variable))})"

    def _stage(self, stage: Stage) -> str:
        self._used.update(stage.outputs, [n for n in stage.inputs if n not in self._fixed])
        self._most_pending = max(self._most_pending, len(stage.outputs))
        names = []
        for variant in variants_of(stage, self._exact[stage], self._samples[stage]):
            names.append(f"variant{len(self._definitions)}")
            self._definitions.append(self.variants.definition(names[-1], stage, variant))
        sizes = integers(f"{self._number(('variable', n))}.integer" for n in stage.sizes)
        return f"run_stage(c, (variant_t *[]){initializer([*names, 0])}, {sizes});"

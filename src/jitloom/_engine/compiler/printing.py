"""The IR at each level as text, for people to read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.nest import ExternCall, LoopProgram, Nest, Stage, Stages, Store
from jitloom._engine.compiler.terms import Buffer, Term
from jitloom._engine.ir.expr import Atom, Axis, Function, Index, Lookup, Mask, to_infix
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import Reindex, ReindexReduce


def format_ir(ir: Graph | Stages | LoopProgram) -> str:
    return "\n".join(_Printer().lines(ir))


class _Printer:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}
        self.values: dict[Node | Term, str] = {}

    def lines(self, ir: Graph | Stages | LoopProgram) -> Iterator[str]:
        if isinstance(ir, Graph):
            yield from map(self.node, ir.nodes)
            yield f"return {self.names(ir.outputs)}"
            return
        yield f"inputs {', '.join(map(self.buffer, ir.inputs))}"
        if isinstance(ir, Stages):
            for stage in ir.stages:
                yield from self.stage(stage) if isinstance(stage, Stage) else [self.extern(stage)]
        else:
            for number, kernel in enumerate(ir.kernels):
                yield f"kernel {number}: {kernel.schedule or ''}".rstrip()
                yield from [self.extern(kernel.extern)] if kernel.extern else ()
                if nest := kernel.schedule.nest if kernel.schedule else kernel.nest:
                    yield from self.nest(nest)
                for theirs, own in kernel.renamed.items():
                    yield f"    with {self.buffer(own)} for {self.buffer(theirs)}"
            for buffer, place in ir.memory.places.items():
                yield f"{self.buffer(buffer)} in {place.region} {place.number} + {place.offset}"
        yield f"return {', '.join(map(self.buffer, ir.outputs))}"

    def names(self, values: Iterable[Node | Term]) -> str:
        return ", ".join(self.values.setdefault(each, f"%{len(self.values)}") for each in values)

    def buffer(self, buffer: Buffer) -> str:
        return self.buffers.setdefault(buffer, f"b{len(self.buffers)}")

    def node(self, node: Node) -> str:
        op, suffix = node.primitive, ""
        name = str(op)
        if isinstance(op, Reindex | ReindexReduce):
            name = "reindex" if isinstance(op, Reindex) else f"reindex_reduce {op.op}"
            suffix = f" at {self.at(op.map.index, op.map.mask)}"
        return f"{self.names([node])}: {node.type} = {name} {self.names(node.args)}{suffix}".strip()

    def extern(self, call: ExternCall) -> str:
        operands = ", ".join(map(self.buffer, call.reads))
        return f"  {self.buffer(call.buffer)} = {call.primitive} {operands}"

    def stage(self, stage: Stage) -> Iterator[str]:
        store = Store(stage.buffer, stage.offset, stage.value, stage.mask, stage.op)
        return self.nest(Nest(stage.axes, stage.reduced, (store,), stage.split, base=stage.base))

    def nest(self, nest: Nest) -> Iterator[str]:
        self.values = {}
        yield f"  for {nest.loops_text}" + (f" onto {self.buffer(nest.base)}" if nest.base else "")
        for term in nest.terms:
            yield f"    {self.names([term])}: {term.dtype} = {self.term(term)}"
        for store in nest.stores:
            place = self.buffer(store.buffer) + self.at([store.offset], store.mask)
            yield f"    {place} {store.combine or ''}= {self.names([store.value])}"

    def term(self, term: Term) -> str:
        match term:
            case terms.Literal():
                return term.constant.text
            case terms.Load():
                return self.buffer(term.buffer) + self.at([term.offset], term.mask)
            case terms.Apply():
                return f"{term.op} {self.names(term.args)}"
            case terms.Accumulator():
                return f"reduce {term.op} {self.names(term.args)}"
        operands = self.names(term.args) or self.at(term.indices)
        return f"{type(term).__name__.lower()} {operands}"

    def at(self, index: Sequence[Index], mask: Mask = ()) -> str:
        where = " and ".join(f"{to_infix(each, self.atom)} >= 0" for each in mask)
        listed = ", ".join(to_infix(each, self.atom) for each in index)
        return f"[{listed}] if {where}" if where else f"[{listed}]"

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, terms.Indirect):
            return self.names([atom.term])
        if isinstance(atom, Function):
            return f"{atom.name}({self.at(atom.args)[1:-1]})"
        if isinstance(atom, Lookup):
            return f"lookup{atom.operand}{self.at(atom.args)}"
        return atom.name if isinstance(atom, Axis) else atom.key

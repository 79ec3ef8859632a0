"""Drop the instructions that neither the result nor an effect nor an assumption depends on."""

from __future__ import annotations

from dataclasses import replace

from jitloom._capture.program.instructions import (
    Array,
    Assume,
    Block,
    Edge,
    HostOp,
    If,
    Instruction,
    Item,
    Loop,
    Moves,
    Op,
    Unread,
    Variable,
    Warn,
    reads,
    writes,
)
from jitloom._capture.program.numbers import hint_of
from jitloom._capture.program.program import Program
from jitloom._capture.program.shapes import DynamicCall
from jitloom._engine.ir.capture import Uncapturable


def eliminate_dead_code(program: Program) -> Program:
    live, count = program.live_out(), -1
    while count != len(live):  # a loop's last instruction may feed its first
        count, block = len(live), _sweep(program.block, live)
    for each in live:
        if type(each) is Array and each.problem:
            raise Uncapturable(each.problem)
    return replace(program, block=block)


def _sweep(block: Block, live: set[Variable]) -> Block:
    """Adds to `live` what the kept instructions read."""
    kept = []
    for each in reversed(block):
        if type(each) is If:
            each = If(each.condition, _sweep(each.then, live), _sweep(each.otherwise, live))
            is_live = bool(each.then or each.otherwise)
        elif type(each) is Loop:
            back_edge = _sweep(each.back_edge, live)
            each = Loop(_sweep(each.body, live), each.condition, back_edge)
            is_live = bool(each.body or each.back_edge)
        elif type(each) is Moves:
            each = Moves([move for move in each.moves if move.target in live])
            is_live = bool(each.moves)
        else:
            is_live = _has_side_effect(each) or not live.isdisjoint(writes(each))
        if not is_live and type(each) is Op and (checks := _only_checks(each)):
            each, is_live = checks, True
        if is_live:
            live.update(reads(each))
            kept.append(each)
    return kept[::-1]


def _has_side_effect(instruction: Instruction) -> bool:
    if type(instruction) is Op:
        return instruction.call.start is not None  # the other ranks wait for a collective
    if type(instruction) is HostOp:
        return instruction.may_raise
    return type(instruction) in (Assume, Item, Warn)  # a read raises if an index is bad


def _only_checks(op: Op) -> Op | None:
    """What is left of an unused op: the checks that the function makes at the call.

    It may also have used shapes that vary, which only a replay's trace of the op checks.
    """
    checked = {n for check in op.call.checks if check for n in check.operands}
    if not checked and not isinstance(op.call, DynamicCall):
        return None
    operands = [
        x if n in checked else Unread(x.array.type) if type(x) is Edge else hint_of(x)
        for n, x in enumerate(op.operands)
    ]
    return Op(op.call, operands, op.outputs, op.site, is_always_run=bool(checked))

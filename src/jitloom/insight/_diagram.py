"""A plan as a graph of the user's ops, boxed by the kernels that they are fused into.

It is drawn beside the kernels' source, as one HTML page that loads nothing.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from itertools import accumulate
from typing import NamedTuple

from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.executable import PlanRun
from jitloom._engine.runtime.pending import PendingGraph
from jitloom._engine.runtime.value import TupleItem, Value
from jitloom.insight import _origins
from jitloom.insight._origins import buffer_accesses, short_line, source_at
from jitloom.insight._tables import counted, in_units

MAX_OUTPUTS = 2


class Vertex(NamedTuple):
    name: str
    result: str
    line: str
    is_input: bool


class VertexId(NamedTuple):
    box: int
    vertex: int


@dataclass
class Box:
    """A kernel. An op appears in every kernel that does a part of it, or repeats it."""

    title: str
    vertices: list[Vertex]
    written_bytes: int | None
    edges: list[tuple[VertexId, VertexId]] = field(default_factory=list)
    """Those that end in this box."""


def diagram(run: PlanRun, pending: PendingGraph) -> list[Box]:
    accesses = buffer_accesses(run)
    boxes: list[Box] = []
    members: list[list[Value]] = []
    for number, fused in enumerate(_origins.fused_ops(run)):
        ops = [pending.calls[n] for n in fused.numbers]
        if accesses:
            inputs = [pending.leaves[n] for n in accesses[number].inputs]
            producers = [each.writer for each in accesses[number].reads]
        else:
            inputs = [x for op in ops for x in op.args if x.call is None]
            producers = _producers_by_op(ops, members)
        values = [*dict.fromkeys(x for x in inputs if not x.type.weak), *ops]
        members.append(values)
        written = sum(each.nbytes for each in accesses[number].writes) if accesses else None
        title = _origins.signature(fused.leading) if fused.leading else "copy"
        title = f"{fused.library_call} for {title}" if fused.library_call else title
        boxes.append(Box(title, [_vertex(value) for value in values], written))
        for producer in dict.fromkeys([*producers, number]):
            pairs = _links(members[producer], values, within=producer == number)
            boxes[-1].edges += [(VertexId(producer, a), VertexId(number, b)) for a, b in pairs]
    return boxes


def _operands(value: Value) -> list[Value]:
    """An op with several outputs is one vertex."""
    return [arg.args[0] if isinstance(arg.call, TupleItem) else arg for arg in value.args]


def _producers_by_op(ops: Sequence[Value], earlier: Sequence[list[Value]]) -> list[int]:
    """With no buffers to go by: the last kernel of each of the ops, and of each that they read."""
    wanted = {x for op in ops for x in (op, *_operands(op)) if x.call is not None}
    last = {x: n for n, values in enumerate(earlier) for x in values if x in wanted}
    return sorted(last.values())


def _links(sources: list[Value], targets: list[Value], *, within: bool) -> list[tuple[int, int]]:
    """The edges from the vertices of one kernel to those of another, or of the same."""
    pairs = [
        (a, b)
        for b, target in enumerate(targets)
        for a, source in enumerate(sources)
        if source in _operands(target) and (within or (source.call and source not in targets))
    ]
    ops = [b for b, target in enumerate(targets) if target.call is not None]
    if not ops or not sources:
        return pairs
    if within:  # an input may be read through a view that needs no work
        linked = {a for a, _ in pairs}
        return pairs + [(a, ops[0]) for a in range(ops[0]) if a not in linked]
    continued = [(sources.index(targets[b]), b) for b in ops if targets[b] in sources]
    return pairs or continued[-1:] or [(len(sources) - 1, ops[0])]


def _vertex(value: Value) -> Vertex:
    line = _origins.line_of(value.site)
    if not isinstance(value.call, Call):
        return Vertex("input", str(value.type), line, is_input=True)
    types = [str(type) for type in value.call.outputs if type is not None]
    result = ", ".join(types[:MAX_OUTPUTS] + ["…"] * (len(types) > MAX_OUTPUTS))
    return Vertex(value.call.op.name, result, line, is_input=False)


HEAD, ROW, FOOT, GAP = 30, 22, 6, 10
"""The heights of a box's parts in pixels. They are fixed, so that edges can be drawn from them."""
GUTTER, INDENT = 56, 46
"""Edges swing out into the gutter, from dots that are indented into the boxes."""

_TOKEN = re.compile(
    r"(?P<comment>//[^\n]*|/\*.*?\*/)"
    r"|(?P<keyword>\b(?:for|if|else|while|return|const|void|static|extern|restrict|__global__)\b)"
    r"|(?P<number>\b\d[\w.]*)",
    re.DOTALL,
)


def page(summary: str, boxes: Sequence[Box], sources: Sequence[str]) -> str:
    """Every piece of text is escaped where it enters the markup."""
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    sizes = {"head": HEAD, "row": ROW, "foot": FOOT, "gap": GAP, "gutter": GUTTER, "indent": INDENT}
    variables = "".join(f"--{name}:{pixels}px;" for name, pixels in sizes.items())
    distinct = {source: number for number, source in enumerate(dict.fromkeys(sources))}
    kernels = "".join(_box(n, box, distinct[sources[n]]) for n, box in enumerate(boxes))
    details = "".join(_details(number, boxes) for number in range(len(boxes)))
    listings = "".join(
        f'<pre id="source-{n}" hidden><code>{_highlighted(source)}</code></pre>'
        for source, n in distinct.items()
    )
    nothing = "" if boxes else '<p class="note">Everything has been computed already.</p>'
    return f"""<!DOCTYPE html>
<html lang="en" style="{variables}">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>jitloom: {escape(summary)}</title>
<style>{style}</style>
<header><h1>{escape(summary)}</h1>
<p class="note">Each box is a kernel, in the order of running. Choose one to see its code.</p>
</header>
<nav aria-label="Kernels"><div class="graph">{kernels}{_drawing(boxes)}</div>{nothing}</nav>
<main>{details}{listings}</main>
<script>{script}</script>
</html>
"""


def inline(html: str, boxes: Sequence[Box]) -> str:
    """The page for a notebook, in a frame that keeps its style and script to itself."""
    height = min(max(_tops(boxes)[-1] + 100, 420), 640)
    return (
        f'<iframe title="jitloom: kernels" sandbox="allow-scripts" srcdoc="{escape(html)}" '
        f'style="width:100%;height:{height}px;border:1px solid #8884;border-radius:6px"></iframe>'
    )


def _box(number: int, box: Box, source: int) -> str:
    written = "" if box.written_bytes is None else f"writes {in_units(box.written_bytes)}"
    return (
        f'<button class="kernel" id="kernel-{number}" data-source="{source}">'
        f'<span class="head"><b>{number}</b><span class="wide">{escape(box.title)}</span>'
        f"<small>{written}</small></span>{''.join(map(_row, box.vertices))}</button>"
    )


def _row(vertex: Vertex) -> str:
    return (
        f'<span class="row{" input" * vertex.is_input}"><span>{escape(vertex.name)}</span>'
        f'<small class="wide">{escape(vertex.result)}</small>'
        f"<small>{escape(short_line(vertex.line))}</small></span>"
    )


def _tops(boxes: Sequence[Box]) -> list[int]:
    """Of each box, and then the height of all."""
    return [0, *accumulate(HEAD + ROW * len(box.vertices) + FOOT + GAP for box in boxes)]


def _drawing(boxes: Sequence[Box]) -> str:
    tops, x = _tops(boxes), GUTTER + INDENT - 12

    def y(spot: VertexId) -> float:
        return tops[spot.box] + HEAD + ROW * (spot.vertex + 0.5)

    def edge(start: VertexId, end: VertexId) -> str:
        # The further an edge goes, the wider it swings, so that edges nest and never coincide.
        skipped = (y(end) - y(start)) / ROW - 1
        if start.box == end.box:
            swing = (INDENT + 6) * skipped / (skipped + 2)
            path = f"C{x - swing:.0f} {y(start)} {x - swing:.0f} {y(end)} {x} {y(end)}"
        else:
            swing = INDENT - 8 + (GUTTER - 6) * skipped / (skipped + 40)
            bend = min(swing, (y(end) - y(start)) / 2)
            path = (
                f"q{-swing:.1f} 0 {-swing:.1f} {bend:.1f}V{y(end) - bend:.1f}"
                f"Q{x - swing:.1f} {y(end)} {x} {y(end)}"
            )
        return f'<path data-from="{start.box}" data-to="{end.box}" d="M{x} {y(start)}{path}"/>'

    edges = "".join(edge(*each) for box in boxes for each in box.edges)
    dots = "".join(
        f'<circle class="{"input" * vertex.is_input}" cx="{x}" cy="{y(VertexId(b, v))}" r="4"/>'
        for b, box in enumerate(boxes)
        for v, vertex in enumerate(box.vertices)
    )
    return f'<svg aria-hidden="true" width="{x + 6}" height="{tops[-1]}">{edges}{dots}</svg>'


def _details(number: int, boxes: Sequence[Box]) -> str:
    box = boxes[number]
    producers = sorted({start.box for start, _ in box.edges} - {number})
    later = enumerate(boxes[number + 1 :], number + 1)
    readers = [n for n, each in later if any(start.box == number for start, _ in each.edges)]
    links = "".join(
        f"<span>{verb} {''.join(f'<button data-kernel={n}>{n}</button>' for n in numbers)}</span>"
        for verb, numbers in (("reads", producers), ("feeds", readers))
        if numbers
    )
    ops = [vertex for vertex in box.vertices if not vertex.is_input]
    lines = "".join(
        f'<dt title="{escape(line)}">{escape(short_line(line))}</dt>'
        f"<dd>{escape(source_at(line))}</dd>"
        for line in dict.fromkeys(op.line for op in ops)
    )
    return (
        f'<section id="details-{number}" hidden><h2>Kernel {number}: {escape(box.title)}</h2>'
        f'<p class="note links"><span>{counted(len(ops), "op")}</span>{links}</p>'
        f"<dl>{lines}</dl></section>"
    )


def _highlighted(source: str) -> str:
    pieces, position = [], 0
    for token in _TOKEN.finditer(source):
        plain, position = source[position : token.start()], token.end()
        pieces.append(f'{escape(plain)}<i class="{token.lastgroup}">{escape(token[0])}</i>')
    return "".join([*pieces, escape(source[position:])])

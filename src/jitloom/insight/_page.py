"""Draw a diagram beside its kernels' source, as one HTML page that loads nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape
from importlib import resources
from itertools import accumulate

from jitloom.insight._diagram import Box, Spot, Vertex
from jitloom.insight._origins import short_line, source_at
from jitloom.insight._tables import counted, in_units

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

    def y(spot: Spot) -> float:
        return tops[spot.box] + HEAD + ROW * (spot.vertex + 0.5)

    def edge(start: Spot, end: Spot) -> str:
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
        f'<circle class="{"input" * vertex.is_input}" cx="{x}" cy="{y(Spot(b, v))}" r="4"/>'
        for b, box in enumerate(boxes)
        for v, vertex in enumerate(box.vertices)
    )
    return f'<svg aria-hidden="true" width="{x + 6}" height="{tops[-1]}">{edges}{dots}</svg>'


def _details(number: int, boxes: Sequence[Box]) -> str:
    box = boxes[number]
    feeders = sorted({start.box for start, _ in box.edges} - {number})
    later = enumerate(boxes[number + 1 :], number + 1)
    readers = [n for n, each in later if any(start.box == number for start, _ in each.edges)]
    links = "".join(
        f"<span>{verb} {''.join(f'<button data-kernel={n}>{n}</button>' for n in numbers)}</span>"
        for verb, numbers in (("reads", feeders), ("feeds", readers))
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

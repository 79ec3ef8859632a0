"""Just enough reading of C++ to find brackets and commas, keeping every line where it is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jitloom._engine.errors import CompileError

LITERAL = r"""R"(?P<mark>\w*)\((?s:.*?)\)(?P=mark)"|"(?:\\.|[^"\\\n])*"|'(?:\\.\w*|[^'\\\n])'"""
_COMMENT = re.compile(rf"{LITERAL}|(?P<comment>//[^\n]*|/\*(?s:.*?)\*/)")
_PUNCTUATION = re.compile(rf"{LITERAL}|[][(){{}}<>,]")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


def without_comments(text: str) -> str:
    def blank(match: re.Match[str]) -> str:
        return " " + "\n" * match[0].count("\n") if match["comment"] else match[0]

    return _COMMENT.sub(blank, text)


def closing(text: str, start: int) -> int | None:
    """Where the bracket that opens at `start` is closed."""
    depth = 0
    for match in _PUNCTUATION.finditer(text, start):
        depth += (match[0] in _OPENING) - (match[0] in _CLOSING)
        if depth == 0:
            return match.start()
    return None


def split_commas(text: str, *, angles: bool = False) -> list[str]:
    """The parts between the outermost commas. With `angles`, < and > are brackets too."""
    parts, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        depth += (match[0] in _OPENING) - (match[0] in _CLOSING)
        depth += angles * ((match[0] == "<") - (match[0] == ">"))
        if match[0] == "," and depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]


def parameters(text: str) -> list[tuple[str, str, str | None]]:
    """The type, the name ("" for none) and the default of each entry of a parameter list."""
    found = []
    for entry in split_commas(text, angles=True) if text.strip() not in ("", "void") else ():
        declaration, equals, default = (part.strip() for part in entry.partition("="))
        named = re.fullmatch(r"(?s)(.*[\s*&>.])(\w+)\s*(?:\[.*\])?", declaration)
        if named and named[2] not in ("int", "long", "short", "char", "float", "double", "bool"):
            found.append((named[1].strip(), named[2], default if equals else None))
        else:
            found.append((declaration, "", default if equals else None))
    return found


def line_marker(line: int, label: str) -> str:
    """Makes the compiler count what follows as that line of the text called `label`."""
    quoted = label.replace("\\", "\\\\").replace('"', '\\"')
    return f'\n#line {line} "{quoted}"\n'


@contextmanager
def quoting(texts: Mapping[str, str]) -> Iterator[None]:
    """Start a compile error with the lines of `texts`, by label, that it complains of."""
    try:
        yield
    except CompileError as error:
        labels = "|".join(map(re.escape, texts))
        pattern = rf"(?m)^({labels})[:(](\d+)\b(?!.*\b(?:note|warning)\b)"
        quotes = [
            f"{label}, line {number}: {line.strip()}"
            for label, number in dict.fromkeys(re.findall(pattern, str(error)))
            for line in texts[label].split("\n")[int(number) - 1 : int(number)]
        ]
        raise CompileError("\n".join([*quotes[:5], str(error)])) from None

"""Just enough parsing of C++: brackets, commas and top-level declarations.

Every rewrite keeps each line where it is, so that the compiler's errors name the user's lines.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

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


DIRECTIVE = r"(?m:^[ \t]*#(?:\\\n|[^\n])*)"

_GAP = re.compile(r"(?:\s|;|(?:public|private|protected)\s*:)*")
_STOP = re.compile(r"[;{(\[]")
_TEMPLATE = re.compile(r"template\s*<")
_ATTRIBUTE = re.compile(r"\b(?:alignas|__align__|__launch_bounds__|__attribute__)\s*\(.*?\)+")


@dataclass(frozen=True)
class Item:
    """A declaration or a statement. Its `head` is all that comes before its brace or semicolon."""

    start: int
    brace: int | None
    end: int
    head: str

    @property
    def template(self) -> str:
        """The list of template parameters, with its keyword and brackets, or ""."""
        if _TEMPLATE.match(self.head):
            for end, character in enumerate(self.head, 1):
                prefix = self.head[:end]
                if character == ">" and prefix.count("<") == prefix.count(">"):
                    return prefix
        return ""

    @property
    def declarator(self) -> str:
        return _ATTRIBUTE.sub("", self.head[len(self.template) :]).strip()

    @property
    def is_function(self) -> bool:
        is_other = re.match(r"(typedef|using|static_assert)\b", self.declarator)
        return not is_other and bool(re.match(r"[^=(]*(operator\W+)?\(", self.declarator))

    @property
    def is_class(self) -> bool:
        keyword = re.match(r"(typedef\s+)?(struct|class|union|enum)\b", self.declarator)
        return bool(keyword) and not self.is_function


def masked(text: str) -> str:
    """`text` with spaces in place of its literals and preprocessor lines."""
    return re.sub(f"{DIRECTIVE}|{LITERAL}", lambda match: re.sub(".", " ", match[0]), text)


def items(mask: str, start: int, end: int) -> Iterator[Item]:
    """The outermost items in a span of masked text. A bracket left open takes all the rest."""
    while (start := _GAP.match(mask, start, end).end()) < end:  # type: ignore[union-attr]
        position, item = start, None
        while item is None:
            stop = _STOP.search(mask, position, end)
            if stop is None or stop[0] == ";":
                position = stop.end() if stop else end
                item = Item(start, None, position, mask[start:position].rstrip(";"))
                break
            position = (closing(mask, stop.start()) or end - 1) + 1
            is_initialiser = re.match(r"\s*[,{]", mask[position:end]) and re.search(
                r"\)\s*:", mask[start : stop.start()]
            )
            if stop[0] == "{" and not is_initialiser:
                item = Item(start, stop.start(), position, mask[start : stop.start()])
        if item.brace and (item.is_class or item.head.rstrip().endswith("=")):
            semicolon = mask.find(";", item.end, end)
            item = Item(start, item.brace, max(semicolon + 1, item.end), item.head)
        yield item
        start = item.end


def blanked(text: str) -> str:
    """Only the line breaks of `text`, and the preprocessor lines that what follows may need."""

    def replacement(match: re.Match[str]) -> str:
        is_needed = re.match(r"\s*#(?!\s*(pragma|include))", match[0])
        return match[0] if is_needed else "\n" * match[0].count("\n")

    return re.sub(rf"{DIRECTIVE}|[^\n]+", replacement, text)

"""The declarations of a piece of C++, found by its brackets alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from jitloom._engine.backends.custom.text import LITERAL, closing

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
                if character == ">" and self.head.count("<", 0, end) == self.head.count(
                    ">", 0, end
                ):
                    return self.head[:end]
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
    """The outermost items in a stretch of masked text. A bracket left open takes all the rest."""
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

    def kept(match: re.Match[str]) -> str:
        is_needed = re.match(r"\s*#(?!\s*(pragma|include))", match[0])
        return match[0] if is_needed else "\n" * match[0].count("\n")

    return re.sub(rf"{DIRECTIVE}|[^\n]+", kept, text)

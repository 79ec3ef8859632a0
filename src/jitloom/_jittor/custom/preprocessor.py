"""Jittor's @ macros, and just enough parsing of C++ for them: brackets, commas and declarations.

Every rewrite keeps each line where it is, so that the compiler's errors name the user's lines.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from jitloom._engine.errors import CompileError, IndexSyntaxError
from jitloom._engine.ir.index_parser import Scope, parse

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


MAX_REPEATS = 10_000
MAX_NESTED_REPEATS = 100_000
MAX_CHARACTERS = 1 << 24

_MACRO = re.compile(rf"{LITERAL}|@(?P<name>@|\w*)")
_MEMBER = re.compile(r"\b(\w+)(_p|_type|_dim|_shape\d+|_stride\d+)\b")


class _Piece(NamedTuple):
    text: str
    line: int


class Macros:
    """`values` are what `@name` gives. `ranks` name the arrays that `@name(i, j)` may read.

    Without `ranks`, as in the source of an op class, `@x(i)` is `xp[i * xstride0]` for any x.
    """

    def __init__(self, values: Mapping[str, str], ranks: Mapping[str, int] | None = None) -> None:
        self.values = dict(values)
        self.ranks = ranks
        self.aliases: dict[str, str] = {}
        self._declared: set[str] = set()
        self._label = ""
        self._repeats = 1
        """The product of the trip counts of the loops that are being expanded."""
        self._directives: dict[str, Callable[[list[_Piece]], str]] = {
            "alias": self._alias,
            "define": self._define,
            "expand_macro": self._expand_macro,
            "for": self._for,
            "if": self._if,
            "is_def": lambda args: str(int(self._word(args[0]) in self.values)),
            "strcmp": self._strcmp,
        }

    def expand(self, text: str, label: str) -> str:
        """`label` is the file name that the compiler's messages give the text."""
        self._label = label
        try:
            expanded = self._expanded(_Piece(without_comments(text), 1))
        except RecursionError:
            self._fail(1, "the macros are nested too deeply")
        return line_marker(1, label) + _MEMBER.sub(lambda m: self._resolved(m[0]), expanded) + "\n"

    def _fail(self, line: int, problem: str) -> NoReturn:
        raise CompileError(f"{self._label}:{line}: error: {problem}")

    def _resolved(self, name: str) -> str:
        member = _MEMBER.fullmatch(name)
        if member and member[1] in self.aliases:
            return self.aliases[member[1]] + member[2]
        return name

    def _expanded(self, piece: _Piece) -> str:
        text, parts, done = piece.text, [], 0
        for match in _MACRO.finditer(text):
            if match["name"] is not None and match.start() >= done:
                parts.append(text[done : match.start()])
                line = piece.line + text.count("\n", 0, match.end())
                result, done = self._macro(text, match, line)
                parts.append(result)
                if len(result) > MAX_CHARACTERS:
                    self._fail(piece.line, f"a macro gives over {MAX_CHARACTERS:,} characters")
        return "".join([*parts, text[done:]])

    def _macro(self, text: str, match: re.Match[str], line: int) -> tuple[str, int]:
        """What the macro at `match` gives, and where it ends."""
        name, start = self._resolved(match["name"]), match.end()
        if name == "@":
            return "", start
        if name in self.values:
            return self.values[name], start
        member = _MEMBER.fullmatch(name)
        if member and member[1] in (self.ranks or ()):
            return name, start
        start = len(text) - len(text[start:].lstrip(" ")) if name else start
        if not text.startswith(("(", "{") if not name else "(", start):
            self._fail(line, f"@{name} is not defined")
        end = closing(text, start)
        if end is None:
            self._fail(line, f"the bracket of @{name} is never closed")
        inside = _Piece(text[start + 1 : end], line)
        if not name:
            result = str(self._number(inside))
        elif name in self._directives:
            result = self._directives[name](_arguments(inside))
        else:
            return self._element(name, inside), end + 1
        last = line + inside.text.count("\n")
        return result + self._marker(inside, last), end + 1

    def _marker(self, piece: _Piece, line: int) -> str:
        """None is needed within one line, and none can stand within a #define."""
        is_needed = "\n" in piece.text and "\\\n" not in piece.text
        return line_marker(line, self._label) if is_needed else ""

    def _body(self, pieces: list[_Piece], whole: list[_Piece]) -> str:
        if not pieces:
            return ""
        start = self._marker(_joined(whole), pieces[0].line)
        return start + self._expanded(_joined(pieces))

    def _word(self, piece: _Piece) -> str:
        return re.sub(r"(?m)^#line .*", "", self._expanded(piece)).strip()

    def _number(self, piece: _Piece) -> int:
        text = re.sub(
            r"\w+", lambda m: self.values.get(self._resolved(m[0]), m[0]), self._word(piece)
        )
        try:
            number = Scope({"true": 1, "false": 0}, (), "a macro").resolve(parse(text))
        except IndexSyntaxError:
            number = None
        if not isinstance(number, int):
            self._fail(piece.line, f"{text!r} is not an integer that is known when compiling")
        return int(number)

    def _count(self, name: str, args: list[_Piece], least: int) -> None:
        if len(args) < least:
            self._fail(args[0].line, f"@{name} takes {least} arguments, but got {len(args)}")

    def _element(self, name: str, inside: _Piece) -> str:
        subscripts = [self._expanded(each) for each in _arguments(inside) if each.text.strip()]
        array = name
        if self.ranks is not None:
            target = self.aliases.get(name, name)
            if target not in self.ranks:
                known = ", ".join([*self.ranks, *self.aliases])
                self._fail(inside.line, f"@{name} is not defined; the arrays are {known}")
            if len(subscripts) != self.ranks[target]:
                self._fail(
                    inside.line,
                    f"@{name} has {self.ranks[target]} axes, but got {len(subscripts)} subscripts",
                )
            array = f"{target}_"
        terms = [f"({each})*{array}stride{axis}" for axis, each in enumerate(subscripts)]
        return f"{array}p[{'+'.join(terms) or 0}]"

    def _alias(self, args: list[_Piece]) -> str:
        self._count("alias", args, 2)
        name, target = self._word(args[0]), self._word(args[1])
        target = self.aliases.get(target, target)
        if target not in (self.ranks or ()):
            self._fail(args[1].line, f"@alias names {target}, which is no input or output")
        if name in self._declared and self.aliases[name] != target:
            self._fail(args[0].line, f"{name} is already an alias of {self.aliases[name]}")
        self._declared.add(name)
        self.aliases[name] = target
        return ""

    def _define(self, args: list[_Piece]) -> str:
        name = self._word(args[0])
        value = self._word(_joined(args[1:])) if args[1:] else ""
        self.values[name] = value = value.replace("\n", " ")
        return f"\n#define {name} {value}{line_marker(args[0].line, self._label)}"

    def _expand_macro(self, args: list[_Piece]) -> str:
        return f"{self._word(args[0])}({', '.join(map(self._word, args[1:]))})"

    def _strcmp(self, args: list[_Piece]) -> str:
        self._count("strcmp", args, 2)
        a, b = self._word(args[0]), self._word(args[1])
        return str((a > b) - (a < b))

    def _if(self, args: list[_Piece]) -> str:
        self._count("if", args, 2)
        return self._body(args[1:2] if self._number(args[0]) else args[2:], args)

    def _for(self, args: list[_Piece]) -> str:
        self._count("for", args, 4)
        name, step, body = args[0].text.strip(), 1, args[3:]
        if len(args) > 4 and re.fullmatch(r"\s*[-+]?\d+\s*", args[3].text):
            step, body = self._number(args[3]), args[4:]
        numbers = range(self._number(args[1]), self._number(args[2]), step or 1)
        if step == 0 or numbers[MAX_REPEATS:]:
            self._fail(args[0].line, f"@for would repeat more than {MAX_REPEATS} times")
        outer, self._repeats = self._repeats, self._repeats * len(numbers)
        if self._repeats > MAX_NESTED_REPEATS:
            self._fail(args[0].line, f"nested @for would repeat over {MAX_NESTED_REPEATS} times")
        shadowed, parts = self.values.pop(name, None), []
        for number in numbers:
            self.values[name] = str(number)
            parts.append(self._body(body, args))
        self._repeats = outer
        self.values.pop(name, None)
        if shadowed is not None:
            self.values[name] = shadowed
        return "".join(parts)


def _arguments(inside: _Piece) -> list[_Piece]:
    pieces, line = [], inside.line
    for text in split_commas(inside.text):
        pieces.append(_Piece(text, line))
        line += text.count("\n")
    return pieces


def _joined(pieces: list[_Piece]) -> _Piece:
    return _Piece(",".join(piece.text for piece in pieces), pieces[0].line)

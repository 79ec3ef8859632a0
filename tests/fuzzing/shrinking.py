"""Make a failing case as small as it can be while it fails in the same way."""

import re
from dataclasses import replace

from fuzzing.checking import UnfitError


def simpler(case):
    lines = case.lines
    if case.order:
        yield replace(case, order=case.order - 1)
    for at in reversed(range(len(lines))):
        before, (name, _, source), after = lines[:at], lines[at].partition(" = "), lines[at + 1 :]
        if not re.fullmatch(r"t\d+", name):
            if not name.startswith("del "):
                yield replace(case, lines=before + after)
            continue
        later = tuple(line for line in after if line != f"del {name}")
        operands = dict.fromkeys(re.findall(r"\bt\d+", source))
        yield replace(case, lines=before + later)
        for operand in operands:
            passed_on = [re.sub(rf"\b{name}\b", operand, line) for line in later]
            if len(later) == len(after):  # it was a result, so now its operand is
                passed_on = [line for line in passed_on if line != f"del {operand}"]
            yield replace(case, lines=(*before, *passed_on))
    for at, size in enumerate(case.sizes):
        for smaller in sorted({1, 2, size // 2, size * 7 // 8}):
            if 0 < smaller < size:
                yield replace(case, sizes=(*case.sizes[:at], smaller, *case.sizes[at + 1 :]))


def shrink(case, complain, attempts=150):
    """`complain(case)` gives None, or a text whose first word is the kind of failure."""

    def kind(candidate):
        try:
            return (complain(candidate) or "").partition(":")[0]
        except UnfitError:
            return ""

    wanted, tried = kind(case), {case}
    while wanted:
        for candidate in simpler(case):
            if candidate not in tried and len(tried) <= attempts:
                tried.add(candidate)
                if kind(candidate) == wanted:
                    case = candidate
                    break
        else:
            break
    return case

"""Comparing the keys and shapes of a state dict with those of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

_MAX_LISTED = 12
"""How many keys of each kind a message spells out."""


def qualified(prefix: str, name: str) -> str:
    """The key of the member `name` of the module at `prefix`."""
    return f"{prefix}.{name}" if prefix else name


class Slot(NamedTuple):
    """One tensor of a model. A tied tensor has several names, any of which loads it."""

    names: Sequence[str]
    shape: Shape
    required: bool = True


class KeyReport(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]
    misshapen_keys: dict[str, tuple[Shape, Shape]]
    """The state dict's shape, then the model's."""

    def describe(self) -> str:
        """One line for each kind of mismatch, and one for a prefix that would fix them."""
        shapes = self.misshapen_keys.items()
        kinds = {
            "missing": self.missing_keys,
            "unexpected": self.unexpected_keys,
            "wrong shape": [f"{k} is {list(got)}, not {list(want)}" for k, (got, want) in shapes],
        }
        lines = [f"{kind} ({len(keys)}): {_listed(keys)}" for kind, keys in kinds.items() if keys]
        advice = _prefix_advice(self.missing_keys, self.unexpected_keys)
        return "\n".join(f"  {line}" for line in (*lines, advice) if line)


def compare_keys(slots: Collection[Slot], given: Mapping[str, Shape | None]) -> KeyReport:
    """`given` has the shape under each key, or None where that is not an array."""
    shapes = {name: slot.shape for slot in slots for name in slot.names}
    arrays = {key: shape for key, shape in given.items() if shape is not None}
    return KeyReport(
        [s.names[0] for s in slots if s.required and not any(name in arrays for name in s.names)],
        [key for key in given if key not in shapes or key not in arrays],
        {key: (got, shapes[key]) for key, got in arrays.items() if shapes.get(key, got) != got},
    )


def _listed(keys: Sequence[str]) -> str:
    rest = f" and {len(keys) - _MAX_LISTED} more" if len(keys) > _MAX_LISTED else ""
    return ", ".join(keys[:_MAX_LISTED]) + rest


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut `key` after a dot."""
    return ((key[: n + 1], key[n + 1 :]) for n, letter in enumerate(key) if letter == ".")


def _prefix_advice(missing: Sequence[str], unexpected: Sequence[str]) -> str:
    absent, extra = set(missing), set(unexpected)
    fixes = Counter(
        f"Removing the prefix {prefix!r} from"
        for key in unexpected
        for prefix, rest in _splits(key)
        if rest in absent
    ) + Counter(
        f"Adding the prefix {prefix!r} to"
        for key in missing
        for prefix, rest in _splits(key)
        if rest in extra
    )
    if not fixes:
        return ""
    fix, count = fixes.most_common(1)[0]
    return f"{fix} the keys would match {count} of the missing."

"""Small random changes to text and bytes, for fuzzing parsers."""

import os

ROUNDS = int(os.environ.get("JITLOOM_FUZZ_ROUNDS", "300"))


def mutated(original, pieces, draw):
    """`original` with a few spans cut, repeated, or replaced by one of `pieces`."""
    for _ in range(draw.choice([1, 1, 2, 4])):
        start = draw.randrange(len(original) + 1)
        end = start + draw.choice([0, 1, 1, 2, 8])
        span, piece = original[start:end], draw.choice(pieces)
        new = draw.choice([span[:0], span * 2, piece, piece, piece + span, piece * 300])
        original = original[:start] + new + original[end:]
    return original

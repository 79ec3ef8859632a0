"""The errors for a file that is refused."""

from __future__ import annotations

import pickle

from jitloom._engine.errors import JitloomError

TRUST = "If you trust the file, pass weights_only=False."


class CheckpointError(JitloomError, ValueError):
    """A file that cannot be read safely and exactly, or content that a format cannot hold."""


class UntrustedError(CheckpointError, pickle.UnpicklingError):
    """A file that could be read, if its code were allowed to run."""


def damaged(detail: str) -> CheckpointError:
    return CheckpointError(f"The file is damaged: {detail}.")


def truncated(detail: str) -> CheckpointError:
    return CheckpointError(
        f"The file is truncated or damaged: {detail}.",
        hint="A download, a copy or a save may have been cut short.",
    )


def brief(text: object, limit: int = 160) -> str:
    """Text that came from a file, made fit for a message."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return shown + "..." * (len(whole) > limit)

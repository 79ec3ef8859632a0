"""What `importlib.metadata` finds under the name "torch", while jitloom stands in for it."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import Any

from jitloom.torch.version import __version__


class Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: torch\nVersion: {__version__}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[2] / path  # type: ignore[no-any-return]

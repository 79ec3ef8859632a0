"""Where a checkpoint is: a path, or a file on the Hugging Face Hub."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from jitloom.checkpoint._errors import CheckpointError

_HUB = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>(?>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+)))?/(?P<file>.+)"
)
"""Any other slash in a revision is spelled %2F."""
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://")


@dataclass(frozen=True)
class Local:
    path: Path

    def fetch(self) -> Path:
        return self.path

    def beside(self, name: str) -> Local:
        return Local(self.path.parent / name)


@dataclass(frozen=True)
class OnHub:
    repository: str
    revision: str | None
    file: str
    kind: str | None
    """Of repository, if the address names one."""

    def fetch(self) -> Path:
        try:
            import huggingface_hub  # noqa: PLC0415 - an extra
        except ImportError as error:
            raise CheckpointError(
                "hf:// needs the package huggingface_hub.", hint="Run: pip install huggingface_hub"
            ) from error
        options: dict[str, Any] = {"revision": self.revision and unquote(self.revision)}
        if self.kind:
            options["repo_type"] = self.kind
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.file, **options))
        except Exception as error:  # the kinds differ with the library's release and HTTP client
            raise CheckpointError(
                f"{self.file} cannot be fetched from {self.repository}: {error}"
            ) from error

    def beside(self, name: str) -> OnHub:
        return replace(self, file=posixpath.join(posixpath.dirname(self.file), name))


def is_path(file: object) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def name_of(file: object) -> str:
    """Of a path, or of a file object that knows its own; else empty."""
    name = file if is_path(file) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def is_url(name: str) -> bool:
    return _SCHEME.match(name) is not None


def locate(name: str) -> Local | OnHub:
    if match := _HUB.fullmatch(name):
        return OnHub(**match.groupdict())
    if is_url(name):
        raise CheckpointError(
            "Only addresses of the form hf://owner/name/file are fetched.",
            hint="Download the file, and pass its path.",
        )
    return Local(Path(name))

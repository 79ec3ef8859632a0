"""Fetching a published file, which is kept only if it is whole and as published."""

from __future__ import annotations

import hashlib
import http.client
import urllib.request
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from jitloom._engine.atomic_file import replacing

TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20


def download(
    url: str, target: Path, checksum: str, algorithm: str = "md5", progress: bool = True
) -> None:
    """`checksum` is the published digest, or the start of it. Any failure is an `OSError`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(target) as file:
            digest = _fetch(url, file, algorithm, target.name if progress else None)
            if not digest.startswith(checksum):
                kind = algorithm.upper()
                raise OSError(f"its {kind} checksum is {digest}, where {checksum} was due")
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.request.HTTPError):
            error.close()
        raise OSError(
            f"{url} could not be downloaded: {error}. You can put the file at {target} yourself."
        ) from None


def _fetch(url: str, file: BinaryIO, algorithm: str, title: str | None) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        total = getattr(response, "length", None)  # only HTTP announces one
        with tqdm(total=total, desc=title, unit="B", unit_scale=True, disable=not title) as bar:
            while chunk := response.read(_CHUNK):
                digest.update(chunk)
                bar.update(file.write(chunk))
        if total and response.length:
            raise OSError(f"the connection closed {response.length:,} bytes early")
    return digest.hexdigest()

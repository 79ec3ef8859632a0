"""Fetching a published file, which is kept only if it is whole and as published."""

from __future__ import annotations

import hashlib
import http.client
import urllib.request
import uuid
from pathlib import Path

from tqdm import tqdm

TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20


def download(
    url: str, target: Path, checksum: str, algorithm: str = "md5", progress: bool = True
) -> None:
    """`checksum` is the published digest, or the start of it. Any failure is an `OSError`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.part")
    try:
        digest = _fetch(url, partial, algorithm, target.name if progress else None)
        if not digest.startswith(checksum):
            raise OSError(f"its {algorithm.upper()} checksum is {digest}, where {checksum} was due")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.request.HTTPError):
            error.close()
        raise OSError(
            f"{url} could not be downloaded: {error}. You can put the file at {target} yourself."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def _fetch(url: str, path: Path, algorithm: str, title: str | None) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        total = getattr(response, "length", None)  # only HTTP announces one
        with tqdm(total=total, desc=title, unit="B", unit_scale=True, disable=not title) as bar:
            while chunk := response.read(_CHUNK):
                digest.update(chunk)
                bar.update(file.write(chunk))
        if total and response.length:
            raise OSError(f"the connection closed {response.length:,} bytes early")
    return digest.hexdigest()

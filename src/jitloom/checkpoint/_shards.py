"""An index of shards: JSON whose `weight_map` gives the file of each tensor."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from jitloom.checkpoint._errors import CheckpointError, brief, damaged, truncated


def weight_map(text: bytes) -> dict[str, str]:
    try:
        index = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise truncated(f"it starts like JSON, but is not ({brief(error)})") from None
    files = index.get("weight_map")
    if not isinstance(files, dict):
        raise CheckpointError(
            "It is JSON without a weight_map, so not a checkpoint or an index of shards: "
            f"'{brief(text[:80].decode(errors='replace'))}'."
        )
    for name, file in files.items():
        if not (isinstance(file, str) and file.isprintable() and 0 < len(file) < 256):
            raise damaged(f"its weight_map gives no file name for {brief(name)}")
        if file.startswith("/") or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"The shard {file} lies outside the folder of its index.")
    return {name: str(PurePosixPath(file)) for name, file in files.items()}


def merge(files: dict[str, str], read_shard: Callable[[str], Any]) -> dict[str, Any]:
    """In the order of the index, followed by whatever else the shards hold."""
    shards = {file: read_shard(file) for file in dict.fromkeys(files.values())}
    merged = {}
    for name, file in files.items():
        if not isinstance(shards[file], dict) or name not in shards[file]:
            raise damaged(f"{brief(name)} is missing from the shard {file}")
        merged[name] = shards[file][name]
    for shard in shards.values():
        merged |= {name: tensor for name, tensor in shard.items() if name not in merged}
    return merged

"""Nested content as named tensors and a JSON description, which is how safetensors holds it.

docs/checkpoints.md specifies the description. Files depend on it, so it may only be extended.
"""

from __future__ import annotations

import base64
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from jitloom.checkpoint._builder import Builder
from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._limits import MAX_DEPTH, too_deep
from jitloom.checkpoint._tensor import Tensor

VERSION = 1
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()} | {tuple: "tuple", set: "set"}
_RESERVED = "__metadata__"


def flatten(content: Any) -> tuple[dict[str, Tensor], str | None]:
    """Takes plain content. A dict of named tensors needs no description."""
    if type(content) in (dict, OrderedDict) and all(
        type(name) is str and name != _RESERVED and isinstance(x, Tensor)
        for name, x in content.items()
    ):
        return content, None
    tensors: dict[str, Tensor] = {}

    def encode(node: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(node, Tensor):
            name = wanted = ".".join(map(str, path)) or "tensor"
            while name in tensors or name == _RESERVED:
                name = f"{wanted}~{len(tensors)}" if name == wanted else f"{name}~"
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, dict):
            pairs = [[encode(k, (*path, "key")), encode(x, (*path, k))] for k, x in node.items()]
            return {_TAGS[type(node)]: pairs}
        if isinstance(node, list | tuple | set):
            items = [encode(x, (*path, n)) for n, x in enumerate(node)]
            return items if isinstance(node, list) else {_TAGS[type(node)]: items}
        if isinstance(node, bytes):
            return {"bytes": base64.b64encode(node).decode()}
        if isinstance(node, complex):
            return {"complex": [repr(node.real), repr(node.imag)]}
        return {"float": repr(node)} if type(node) is float and not math.isfinite(node) else node

    description = {"version": VERSION, "content": encode(content, ())}
    return tensors, json.dumps(description, separators=(",", ":"))


def unflatten(tensors: Mapping[str, Any], description: str, context: Context) -> Any:
    unused, builder = dict(tensors), Builder(context, {})

    def decode(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep()
        if type(node) is list:
            return [decode(x, depth + 1) for x in node]
        if type(node) is not dict:
            return node
        ((tag, body),) = node.items()
        if tag in _MAPPINGS:
            result = _MAPPINGS[tag]()
            builder.set_items(result, decode([x for k, v in body for x in (k, v)], depth))
            return result
        match tag:
            case "tensor":
                return unused.pop(body)
            case "tuple":
                return tuple(decode(list(body), depth))
            case "set":
                builder.add(result := set(), decode(list(body), depth))
                return result
            case "bytes":
                return base64.b64decode(body, validate=True)
            case "complex":
                return complex(*map(float, body))
            case "float":
                return float(body)
        raise ValueError(f"unknown tag {tag}")

    try:
        parsed = json.loads(description)
        if parsed["version"] != VERSION:
            raise CheckpointError("A later release of jitloom wrote it.", hint="Upgrade jitloom.")
        content = decode(parsed["content"], 0)
    except CheckpointError:
        raise
    except RecursionError:
        raise too_deep() from None
    except KeyError:
        pass  # a tool has removed or renamed tensors, and kept the metadata
    except (ArithmeticError, TypeError, ValueError) as error:
        raise damaged(f"the description of its content is unusable ({brief(error)})") from None
    else:
        if not unused:
            return content
    context.notes.append("Its tensors no longer match their description, so they come flat.")
    return tensors

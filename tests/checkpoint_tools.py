"""What the tests of checkpoints share."""

import argparse
import io
import zipfile

import numpy as np
import torch

import jitloom as jt
from jitloom._jittor.files import StoredTensor

TORCH_DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
)


def random_bits(dtype, *shape):
    """Any bit pattern, so that NaNs and the extremes are among the elements."""
    dtype, generator = getattr(torch, dtype), torch.Generator().manual_seed(len(dtype))
    top = 2 if dtype == torch.bool else 256
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(top, size, dtype=torch.uint8, generator=generator).view(dtype)


def exactly(node):
    """Content in a form that is equal only if the kinds, the order and all the bits are."""
    if isinstance(node, torch.Tensor):
        flat = node.detach().resolve_conj().resolve_neg().flatten()
        data = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy()
        dtype = str(node.dtype).removeprefix("torch.")
        return "tensor", dtype, tuple(node.shape) or (1,), data.tobytes()
    if isinstance(node, jt.Var | StoredTensor):
        assert node.numpy().dtype.name == str(node.dtype)
        return "tensor", str(node.dtype), tuple(node.shape) or (1,), node.numpy().tobytes()
    if isinstance(node, np.ndarray):
        elements = exactly(node.tolist()) if node.dtype == object else node.tobytes()
        return "array", node.dtype, node.shape, elements
    if isinstance(node, dict):
        return "dict", [(exactly(key), exactly(value)) for key, value in node.items()]
    if isinstance(node, argparse.Namespace):
        return "namespace", exactly(vars(node))
    if type(node) in (list, tuple):
        return type(node), [exactly(item) for item in node]
    return type(node), repr(node) if isinstance(node, float | complex) else node


def torch_bytes(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


def legacy_bytes(content, **options):
    return torch_bytes(content, _use_new_zipfile_serialization=False, **options)


def load_bytes(data, **options):
    return jt.load(io.BytesIO(data), **options)


def zipped(records, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced

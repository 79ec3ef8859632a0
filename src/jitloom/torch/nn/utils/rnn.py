"""Batches of sequences of different lengths: padded, or packed time by time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional import pad


def invert_permutation(permutation: Tensor | None) -> Any:
    return None if permutation is None else torch.tensor(np.argsort(permutation.tolist()))


class _Packed(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Packed):
    """`data` has the first step of every sequence, longest first, then each second, and so on."""

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Any = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> PackedSequence:
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        return PackedSequence(self.data.to(*args, **kwargs), *self[1:])

    def cuda(self) -> PackedSequence:
        return self.to("cuda")

    def cpu(self) -> PackedSequence:
        return self.to("cpu")

    def double(self) -> PackedSequence:
        return self.to(torch.float64)

    def float(self) -> PackedSequence:
        return self.to(torch.float32)


def _counts(lengths: Any) -> list[int]:
    return [int(n) for n in (lengths.tolist() if isinstance(lengths, Tensor) else lengths)]


def _coordinates(packed: PackedSequence) -> tuple[Any, Any]:
    """For each row of the data, its time and its sequence's place in the batch."""
    sizes = np.array(packed.batch_sizes.tolist())
    times, ranks = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    order = packed.sorted_indices
    return times, ranks if order is None else np.array(order.tolist())[ranks]


def _pack_like(padded: Tensor, packed: PackedSequence) -> PackedSequence:
    """The rows of [time, batch, ...] that `packed` has."""
    times, samples = _coordinates(packed)
    rows = torch.tensor(times * padded.shape[1] + samples)
    return PackedSequence(padded.flatten(0, 1).index_select(0, rows), *packed[1:])


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    padded = input.transpose(0, 1) if batch_first else input
    counts = np.array(_counts(lengths))
    if counts.shape != padded.shape[1:2] or counts.min() < 1 or counts.max() > len(padded):
        raise ShapeError(
            f"An input of shape {list(input.shape)} needs a length from 1 to {len(padded)} for "
            f"each sequence, but got {counts.tolist()}."
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise ShapeError("The lengths must not increase.", hint="Or pass enforce_sorted=False.")
    sizes = torch.tensor((counts > np.arange(counts.max())[:, None]).sum(1), device="cpu")
    order = None if enforce_sorted else torch.tensor(np.argsort(-counts, kind="stable"))
    return _pack_like(padded, PackedSequence(padded, sizes, order))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Any, Any]:
    """The padded batch, in its first order, and the lengths."""
    times, samples = _coordinates(sequence)
    lengths = np.bincount(samples)
    steps = lengths.max() if total_length is None else total_length
    if steps < lengths.max():
        raise ValueError(f"total_length={steps} is less than the longest, {lengths.max()}.")
    rows = np.full((steps, len(lengths)), -1)
    rows[times, samples] = range(len(times))
    data = sequence.data
    found = data[torch.tensor(np.maximum(rows, 0))]
    is_padding = torch.tensor((rows < 0).reshape(rows.shape + (1,) * (data.ndim - 1)))
    padded = found.masked_fill(is_padding, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(lengths, device="cpu")


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences of [length, ...], each padded to the longest."""
    check_choice("pad_sequence", "padding_side", padding_side, ("right", "left"))
    parts = list(sequences)
    if not parts or any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        raise ShapeError("pad_sequence needs one sequence or more, which differ in length only.")
    longest, axis = max(map(len, parts)), 0 if batch_first else 1

    def sides(part: Tensor) -> tuple[int, int]:
        return (0, longest - len(part)) if padding_side == "right" else (longest - len(part), 0)

    rest = parts[0].ndim - 1
    if any(part.requires_grad or part.is_complex() for part in parts):
        padded = [pad(part, (0, 0) * rest + sides(part), value=padding_value) for part in parts]
        return torch.stack(padded, axis)
    # Data: every mixture of lengths would need a plan, and copying on the host needs none.
    first = parts[0]._read()
    batch = np.full((len(parts), longest, *first.shape[1:]), padding_value).astype(first.dtype)
    for row, part in zip(batch, parts, strict=True):
        row[sides(part)[0] :][: len(part)] = part._read()
    return torch.tensor(np.ascontiguousarray(batch.swapaxes(0, axis)), device=parts[0].device)


def unpad_sequence(padded_sequences: Tensor, lengths: Any, batch_first: bool = False) -> list[Any]:
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[:length] for row, length in zip(rows, _counts(lengths), strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [*map(len, sequences)]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Any]:
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


publish_module(globals())

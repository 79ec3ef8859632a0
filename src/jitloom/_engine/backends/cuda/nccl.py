"""Collectives between GPUs by NCCL, on a stream of their own so that kernels run meanwhile."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from jitloom._engine.backends.cuda.driver import Event, Library, driver
from jitloom._engine.backends.cuda.steps import CudaLibraryCall, LibraryStep, Prepared
from jitloom._engine.backends.world import WORLD
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.ir.collective import Ranks, Start, Wait
from jitloom._engine.ir.expr import Index

_TYPE_ENUM = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64"
_DATA_TYPES = {name: n for n, name in enumerate(_TYPE_ENUM.split())}
_BYTES = _DATA_TYPES["uint8"]
_OPS = {"add": 0, "mul": 1, "maximum": 2, "minimum": 3}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_ARRAYS = [c_void_p, c_void_p, c_size_t, c_int]  # sent, received, count, data type
_QUEUE = [c_void_p, c_void_p]  # communicator, stream
_SIGNATURES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [ctypes.POINTER(UniqueId)],
    "ncclCommInitRank": [ctypes.POINTER(c_void_p), c_int, UniqueId, c_int],
    "ncclAllReduce": [*_ARRAYS, c_int, *_QUEUE],
    "ncclReduce": [*_ARRAYS, c_int, c_int, *_QUEUE],
    "ncclReduceScatter": [*_ARRAYS, c_int, *_QUEUE],
    "ncclBroadcast": [*_ARRAYS, c_int, *_QUEUE],
    "ncclAllGather": [*_ARRAYS, *_QUEUE],
}


class Nccl(Library):
    hint = "Each rank needs a GPU of its own. With NCCL_DEBUG=WARN, NCCL says more."

    def __init__(self) -> None:
        super().__init__("nccl", "nvidia-nccl-cu13", _SIGNATURES, "ncclGetErrorString")
        self.stream = driver().new_stream()
        self._communicators: dict[Ranks, c_void_p] = {}
        self.ends: dict[int, Event] = {}
        """The completion event of each collective in flight, by the address of its result."""

    def _communicator(self, ranks: Ranks) -> c_void_p:
        """All members make it at the group's first collective."""
        if ranks not in self._communicators:
            made, name, (rank, size) = c_void_p(), UniqueId(), WORLD.place_in(ranks)
            if rank == 0:
                self.ncclGetUniqueId(ctypes.pointer(name))
            shared = WORLD.communicator.groups[ranks].objects.bcast(bytes(name))
            name = UniqueId.from_buffer_copy(shared)
            self.ncclCommInitRank(ctypes.pointer(made), size, name, rank)
            self._communicators[ranks] = made
        return self._communicators[ranks]

    def queue(self, start: Start, own: int, result: int, nbytes: int) -> None:
        """In place: `own` is this rank's `nbytes` within the result."""
        collective = start.collective
        rank, size = WORLD.place_in(collective.ranks)
        queue = self._communicator(collective.ranks), int(self.stream)
        if collective.kind == "all_gather":
            self.ncclAllGather(own, result, nbytes, _BYTES, *queue)
        elif collective.kind == "broadcast":
            self.ncclBroadcast(own, result, nbytes, _BYTES, collective.root, *queue)
        else:
            count = nbytes // start.dtype.itemsize
            how = _DATA_TYPES[start.dtype.name], _OPS[collective.op]
            if collective.kind == "all_reduce":
                self.ncclAllReduce(own, result, count, *how, *queue)
            elif collective.kind == "reduce_scatter":
                share = result + rank * (nbytes // size)
                self.ncclReduceScatter(own, share, count // size, *how, *queue)
            else:
                self.ncclReduce(own, result, count, *how, collective.root, *queue)
                if rank != collective.root:
                    driver().cuMemsetD8Async(result, 0, nbytes, self.stream)


nccl = cache(Nccl)


@dataclass(frozen=True)
class _NcclStart(CudaLibraryCall):
    nbytes: tuple[Index, ...]
    """Of the result, and of each part."""

    can_be_captured = False  # NCCL wants all ranks to capture alike, but their plans may differ

    @property
    def sizes(self) -> list[Index]:
        return list(self.nbytes)

    def prepare(self, sizes: Sequence[int]) -> Prepared:
        def call(result: int, *parts: int) -> None:
            fingerprint, start = WORLD.next_collective()
            ranks = start.collective.ranks
            WORLD.communicator.match(fingerprint, ranks)  # a mismatch would hang the GPUs
            gpu, library, (rank, members) = driver(), nccl(), WORLD.place_in(ranks)
            is_gather = start.collective.kind == "all_gather"
            nbytes = sizes[0] // members if is_gather else sizes[0]
            own = end = result + is_gather * rank * nbytes
            for address, size in zip(parts[:-1], sizes[1:], strict=True):
                if address != end:  # a lone part may lie there already
                    gpu.cuMemcpyDtoDAsync(end, address, size, gpu.stream)
                end += size
            Event(gpu).record().block(library.stream)
            library.queue(start, own, result, nbytes)
            library.ends[result] = Event(gpu).record(library.stream)

        return Prepared(call, 0)


@dataclass(frozen=True)
class _NcclWait(CudaLibraryCall):
    can_be_captured = False

    def prepare(self, sizes: Sequence[int]) -> Prepared:
        return Prepared(lambda result, _: nccl().ends.pop(result).block(driver().stream), 0)


def collective_step(stage: ExternCall, primitive: Start | Wait) -> LibraryStep:
    if isinstance(primitive, Wait):
        return LibraryStep(_NcclWait(), [stage.buffer])
    buffers = [stage.buffer, *stage.reads[: primitive.parts]]
    return LibraryStep(_NcclStart(tuple([each.nbytes for each in buffers])), [*buffers])

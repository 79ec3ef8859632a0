"""A double of NCCL, which carries the elements between the ranks' processes by MPI."""

# ruff: noqa: N802 - NVIDIA's names

import ctypes
import functools
import importlib
import os
from ctypes import POINTER, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from emulated_gpu.memory import Span
from emulated_gpu.rules import require
from emulated_gpu.streams import Work

DTYPES = (
    np.int8,
    np.uint8,
    np.int32,
    np.uint32,
    np.int64,
    np.uint64,
    np.float16,
    np.float32,
    np.float64,
    bfloat16,
)
OPS = np.add, np.multiply, np.fmax, np.fmin  # as CUDA's, which drop a NaN


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@dataclass
class Communicator:
    ranks: Any
    """Of mpi4py."""


class Nccl:
    PREFIX, STATUS_TEXT = "nccl: ", "ncclGetErrorString"
    STATUSES = {  # noqa: RUF012
        "UNHANDLED_CUDA_ERROR": 1,
        "INTERNAL_ERROR": 3,
        "INVALID_ARGUMENT": 4,
        "INVALID_USAGE": 5,
    }

    def __init__(self, machine):
        self.machine = machine
        self._issued = set()

    def ncclGetUniqueId(self, name: POINTER(UniqueId)):
        # A C string would end at once. The second byte says where the ranks meet.
        name.contents.internal[:] = bytes([0, _mpi().COMM_WORLD.rank]) + os.urandom(126)
        self._issued.add(bytes(name.contents))

    def ncclCommInitRank(self, made: POINTER(c_void_p), count: c_int, name: UniqueId, rank: c_int):
        self.machine.require_context("UNHANDLED_CUDA_ERROR")
        ranks = self._rendezvous(name, count, rank)
        require((rank, count) == (ranks.rank, ranks.size), "INVALID_ARGUMENT", "ranks are distinct")
        own = bytes(name), bytes(name) in self._issued, self.machine.driver.retained
        names, are_issued, devices = zip(*ranks.allgather(own), strict=True)
        is_shared = len(set(names)) == 1 and any(are_issued)
        require(is_shared, "INVALID_ARGUMENT", "all ranks give the id that one of them made")
        require(len(set(devices)) == count, "INVALID_USAGE", "each rank has a GPU of its own")
        made[0] = self.machine.register(Communicator(ranks))

    def _rendezvous(self, name, count, rank):
        world, host = _mpi().COMM_WORLD, name.internal[1]
        if world.rank == host:
            found = sorted([(rank, host), *(world.recv(tag=1) for _ in range(count - 1))])
            members = [member for _, member in found]
            for member in set(members) - {host}:
                world.send(members, member, tag=2)
        else:
            world.send((rank, world.rank), host, tag=1)
            members = world.recv(source=host, tag=2)
        return world.Create_group(world.group.Incl(members))

    def ncclReduceScatter(
        self,
        sent: c_void_p,
        received: c_void_p,
        count: c_size_t,
        data_type: c_int,
        op: c_int,
        communicator: c_void_p,
        stream: c_void_p,
    ):
        ranks = self.machine.find(communicator, Communicator, "INVALID_ARGUMENT").ranks
        call = _Call(self.machine, communicator, stream, sent, count * ranks.size, data_type)
        shares = _reduced(op, call.exchange("reduce_scatter", op)).reshape(ranks.size, count)
        call.deliver(received, shares[ranks.rank], in_place_at=-ranks.rank * shares[0].nbytes)

    def ncclAllReduce(
        self,
        sent: c_void_p,
        received: c_void_p,
        count: c_size_t,
        data_type: c_int,
        op: c_int,
        communicator: c_void_p,
        stream: c_void_p,
    ):
        call = _Call(self.machine, communicator, stream, sent, count, data_type)
        call.deliver(received, _reduced(op, call.exchange("all_reduce", op)))

    def ncclReduce(
        self,
        sent: c_void_p,
        received: c_void_p,
        count: c_size_t,
        data_type: c_int,
        op: c_int,
        root: c_int,
        communicator: c_void_p,
        stream: c_void_p,
    ):
        call = _Call(self.machine, communicator, stream, sent, count, data_type, root)
        result = _reduced(op, call.exchange("reduce", op, root))
        if call.ranks.rank == root:
            call.deliver(received, result)

    def ncclBroadcast(
        self,
        sent: c_void_p,
        received: c_void_p,
        count: c_size_t,
        data_type: c_int,
        root: c_int,
        communicator: c_void_p,
        stream: c_void_p,
    ):
        call = _Call(self.machine, communicator, stream, sent, count, data_type, root)
        call.deliver(received, call.exchange("broadcast", root)[root])

    def ncclAllGather(
        self,
        sent: c_void_p,
        received: c_void_p,
        count: c_size_t,
        data_type: c_int,
        communicator: c_void_p,
        stream: c_void_p,
    ):
        call = _Call(self.machine, communicator, stream, sent, count, data_type)
        result = np.concatenate(call.exchange("all_gather"))
        call.deliver(received, result, in_place_at=call.ranks.rank * call.sent.nbytes)


def _mpi():
    return importlib.import_module("mpi4py.MPI")


def _reduced(op, arrays):
    require(0 <= op < len(OPS), "INVALID_ARGUMENT", "the operation is known")
    return functools.reduce(OPS[op], arrays)


class _Call:
    """It reads as early as its stream allows and writes as late, so a missing wait shows."""

    def __init__(self, machine, communicator, stream, sent, count, data_type, root=0):
        machine.require_context("UNHANDLED_CUDA_ERROR")
        self.machine, self.stream = machine, machine.stream(stream, "INVALID_ARGUMENT")
        self.ranks = machine.find(communicator, Communicator, "INVALID_ARGUMENT").ranks
        require(0 <= data_type < len(DTYPES), "INVALID_ARGUMENT", "the data type is known")
        require(0 <= root < self.ranks.size, "INVALID_ARGUMENT", "the root is a rank")
        self.dtype = np.dtype(DTYPES[data_type])
        self.sent = Span(sent or 0, count * self.dtype.itemsize)
        machine.memory.check(self.sent, "INVALID_ARGUMENT", "what is sent")

    def exchange(self, *settings):
        """What each rank has sent."""
        self.stream.run_until(self.stream.queued)
        own = (*settings, self.dtype.name, self.sent.nbytes, self.stream.capture is not None)
        calls, contents = zip(*self.ranks.allgather((own, self.sent.bytes().copy())), strict=True)
        require(len(set(calls)) == 1, "INVALID_USAGE", f"all ranks make the same call: {calls}")
        require(not own[-1], "INVALID_USAGE", "this double is not captured in a graph")
        return [content.view(self.dtype) for content in contents]

    def deliver(self, address, result, in_place_at=0):
        received = Span(address or 0, result.nbytes)
        is_in_place = self.sent.address == received.address + in_place_at
        is_allowed = is_in_place or not received.overlaps(self.sent)
        require(is_allowed, "INVALID_ARGUMENT", "the buffers are apart, or exactly in place")

        def run():
            received.bytes()[:] = result.view(np.uint8)

        self.machine.queue(self.stream, Work("a collective", run, [received]), "INVALID_ARGUMENT")

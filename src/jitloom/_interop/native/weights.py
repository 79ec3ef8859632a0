"""The weights in a library: each in the forms that its kernels read, and every form once."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.cpu.host import host_instruction_set, instruction_set
from jitloom._engine.backends.cpu.plan import CommandTemplate
from jitloom._engine.backends.cpu.runner import CommandBuffer, Runner
from jitloom._engine.backends.memory import CACHE_LINE, HOST_POOL
from jitloom._engine.ir.expr import hint
from jitloom._interop.exported_model import Weight
from jitloom._interop.native.instruction_sets import features


class WeightSection:
    """Appends to `file` what is asked for, and gives its offset there."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[Hashable, int] = {}
        self._runner = Runner(HOST_POOL)
        if not features(target := instruction_set()) <= features(host_instruction_set()):
            # The same source and vector width give the same layout without the instructions.
            builder = self._runner.builder
            builder.command = [word for word in builder.command if word not in target.flags]

    def plain(self, weight: Weight) -> int:
        if weight.variable not in self._offsets:
            self._offsets[weight.variable] = self._appended(_bytes_of(weight.array))
        return self._offsets[weight.variable]

    def packed(self, weight: Weight, template: CommandTemplate, number: int) -> int:
        """The result of one of the template's prepacks, whose sizes are all fixed."""
        _, name, _, _, (_, _, _, *arguments) = template.prepacks[number]
        if (key := (weight.variable, name, *arguments)) not in self._offsets:
            self._offsets[key] = self._appended(self._pack(weight.array, template, number))
        return self._offsets[key]

    def _appended(self, data: NDArray[np.uint8]) -> int:
        if (key := hashlib.sha256(data.data).digest()) not in self._offsets:
            self._offsets[key] = self._file.tell()
            self._file.write(data.data)
            # A kernel may read one whole vector from the last element.
            self._file.write(bytes(CACHE_LINE + -len(data) % CACHE_LINE))
        return self._offsets[key]

    def _pack(
        self, array: NDArray[Any], template: CommandTemplate, number: int
    ) -> NDArray[np.uint8]:
        """Run that command alone, on a frame that has only its slots."""
        source, _, at, _, (nbytes, tasks, *_) = template.prepacks[number]
        words = template.words
        command = [words[0], 1, *words[at : at + 5 + 2 * hint(words[at + 2])]]
        plain, packed = HOST_POOL.allocate(array.nbytes), HOST_POOL.allocate(hint(nbytes))
        plain.block.owner[: array.nbytes] = _bytes_of(array)
        result: NDArray[np.uint8] = packed.block.owner[:nbytes]
        result[:] = 0  # what the command leaves out would be this process's old data
        slots: list[Any] = [0] * hint(words[at + 3])
        slots[source], slots[-2:] = plain, (packed, tasks)
        kernels = [(2, dict(template.kernels)[at])]
        frame = f"{1 + len(slots)}q"
        buffer = CommandBuffer(np.array(command, np.int64), kernels, frame, 0, [], None, [], 1)
        self._runner.prepare(buffer, self._runner.link(kernels), _ignore)(slots, _ignore)
        return result.copy()


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _ignore(_: object) -> None:
    pass

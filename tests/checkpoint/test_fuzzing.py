"""Seeded mutations of valid files. JITLOOM_FUZZ_ROUNDS sets how many each sample gets."""

import argparse
import contextlib
import io
import json
import os
import pathlib
import pickle
import pickletools
import random
import re
import signal
import tracemalloc
import warnings
import zipfile
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
from checkpoint_tools import legacy_bytes, torch_bytes, unzipped, zipped

import jitloom as jt
import jitloom.torch
from jitloom._jittor.files import StoredTensor
from jitloom.checkpoint import ModulePlaceholder
from jitloom.checkpoint._context import FREE_BYTES, Survey

ROUNDS = int(os.environ.get("JITLOOM_FUZZ_ROUNDS", "200"))
HANG_SECONDS = 30
EXTREMES = 0, 1, 2, 127, 255, 65535, (1 << 31) - 1, (1 << 32) - 1, 1 << 40, (1 << 64) - 1


def written(write, *args, **options):
    file = io.BytesIO()
    write(file, *args, **options)
    return file.getvalue()


def samples():
    base = torch.arange(12.0).reshape(3, 4)
    with warnings.catch_warnings(action="ignore"):
        scales = torch.ones(3), torch.zeros(3, dtype=torch.int64)
        encoded = [base.to_sparse(), base.to_sparse_csr(), torch.complex(base, base).conj()]
        encoded += [torch.quantize_per_tensor(base, 0.5, 1, torch.qint8), torch.Size([2])]
        encoded += [torch.quantize_per_channel(base, *scales, 0, torch.qint8), torch.device("cpu")]
        encoded = torch_bytes(encoded)
    tensors = {"a": base.t(), "b": torch.nn.Parameter(base[1]), "c": base.to(torch.uint16)}
    arrays = {"a": np.ones((2, 3), "f4").T, "b": np.array(["x"]), "c": np.array([{}, 1], object)}
    records = np.zeros(1, [("a", "i2", (2,)), ("b", "M8[s]")])
    data = [{1, 2}, Counter("ab"), deque([b"x"]), argparse.Namespace(out=pathlib.Path("a")), 1j]
    data += [arrays, records, np.float32(1), np.str_("x")]
    ours = {"w": jt.array([[1.0, 2.0]]), "x": [jt.array([1], "int8"), {(1,): {2}}, b"x", 1j]}
    marked = OrderedDict(a=torch.nn.Buffer(base[1:]), b=torch.nn.Parameter(base))
    marked._metadata, marked["b"].scale = {"": {"version": 1}}, base[0, 0]

    def save(file, format):
        jt.save(ours, file, format=format)

    return {
        "zip": torch_bytes(tensors),
        "deflated": zipped(unzipped(torch_bytes(tensors)), zipfile.ZIP_DEFLATED),
        "encoded": encoded,
        "attributes": torch_bytes(marked),
        "module": torch_bytes(torch.nn.Sequential(torch.nn.Linear(1, 1))),
        "legacy": renumbered(legacy_bytes(tensors)),
        "inline": renumbered(pickle.dumps(base)),
        "pickle 0": pickle.dumps(data, 0),
        "pickle 2": pickle.dumps(data, 2),
        "pickle 5": pickle.dumps(data, 5),
        "jittor": written(save, "pkl")[:-28],
        "safetensors": written(save, "safetensors"),
        "npz": zipped(unzipped(written(np.savez, **arrays))),
        "index": json.dumps({"weight_map": {"a": "shard", "b": "shard"}}).encode(),
    }


def renumbered(legacy):
    """The keys of legacy storages are addresses, which would differ from run to run."""
    keys = dict.fromkeys(re.findall(rb"\d{8,}", legacy))
    for n, key in enumerate(keys):
        legacy = legacy.replace(key, b"%0*d" % (len(key), n))
    return legacy


def mutate_bytes(data, chance):
    data, at = bytearray(data), chance.randrange(len(data) + 1)
    span = slice(at, at + chance.choice([1, 1, 2, 4, 8, 30]))
    match chance.randrange(6):
        case 0:
            data[span] = chance.randbytes(len(data[span]))
        case 1:
            data[span] = chance.choice(EXTREMES).to_bytes(30, "little")[: len(data[span])]
        case 2:
            data[span] = (byte ^ 1 << chance.randrange(8) for byte in data[span])
        case 3:
            del data[span]
        case 4:
            data[at:at] = data[chance.randrange(len(data) + 1) :][: chance.randrange(20)]
        case 5:
            data[span] = chance.choices(b'0123456789-[]{}",e', k=len(data[span]))
    return bytes(data)


def mutate_opcodes(data, chance):
    """Leaves the framing whole, so that the change reaches what the pickle builds."""
    stream, starts = io.BytesIO(data), []
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        while True:
            starts.extend(start for _, _, start in pickletools.genops(stream))
    if len(starts) < 2:
        return mutate_bytes(data, chance)
    opcodes = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    number = pickle.dumps(chance.choice(EXTREMES) * chance.choice([1, -1]), 2)[2:-1]
    other = chance.choice([number, chance.choice(opcodes), chance.choice(b"N ) ] } \x88".split())])
    at = chance.randrange(len(opcodes))
    opcodes[at] = chance.choice([other, opcodes[at] + pickle.POP + other])
    return b"".join(opcodes)


def mutate(data, chance):
    if data.startswith(b"PK") and chance.random() < 0.7:
        with contextlib.suppress(Exception):  # an earlier mutation may have broken the zip
            records = unzipped(data)
            name = chance.choice([*records, *[name for name in records if "pkl" in name] * 20])
            records[name] = mutate(records[name], chance)
            return zipped(records)
    is_pickle = data.startswith((b"\x80", b"("))
    return (mutate_opcodes if is_pickle and chance.random() < 0.7 else mutate_bytes)(data, chance)


def open_and_read(path):
    """Whether it loads. Whatever does load must be readable too."""
    try:
        content = jt.load(path)
        if isinstance(content, ModulePlaceholder):
            content = content.state_dict()
    except jt.CheckpointError:
        return False
    for leaf in Survey(content).leaves:
        if isinstance(leaf, jt.Var | StoredTensor):
            assert leaf.numpy().shape == tuple(leaf.shape)
    return True


@pytest.fixture
def watched():
    def hung(*_):
        pytest.fail("a reader hangs")

    previous = signal.signal(signal.SIGVTALRM, hung)
    tracemalloc.start()
    yield
    tracemalloc.stop()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


SAMPLES = samples()


@pytest.mark.parametrize("name", ["zip", "attributes"])
def test_pytorchs_load_opens_or_refuses_a_mutated_file(name, watched):
    for round in range(ROUNDS):
        chance = random.Random(f"{name} {round}")
        data = mutate(SAMPLES[name], chance) if round else SAMPLES[name]
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
        with contextlib.suppress(*(jt.CheckpointError, NotImplementedError) if round else ()):
            for leaf in Survey(jitloom.torch.load(io.BytesIO(data))).leaves:
                if isinstance(leaf, jitloom.torch.Tensor):
                    assert leaf.detach().numpy().shape == leaf.shape


@pytest.mark.filterwarnings("ignore:Loaded ")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_loads_or_is_refused(name, tmp_path, watched):
    (tmp_path / "shard").write_bytes(SAMPLES["zip"])
    (path := tmp_path / "file").write_bytes(SAMPLES[name])
    assert open_and_read(path)
    refused = 0
    for round in range(ROUNDS):
        chance, data = random.Random(f"{name} {round}"), SAMPLES[name]
        for _ in range(chance.choice([1, 1, 1, 2, 4])):
            data = mutate(data, chance)
        path.write_bytes(data)
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
        refused += not open_and_read(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * FREE_BYTES, f"round {round}"
    assert refused

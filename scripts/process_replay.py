"""Process replay: show whether a change alters the generated C and CUDA.

    python scripts/process_replay.py record [pytest arguments]
    python scripts/process_replay.py diff OLD [NEW]

`record` runs the tests and the benchmark's rows, and stores each graph that reaches a compiler.
`diff` plans those graphs for the CPU and for CUDA under both commits, which needs no GPU, and
compares the kernels. Each commit reads the graphs with its own copy of this file, so its names may
change freely as long as `CONSTRUCTORS` keeps its keys.
"""

import argparse
import difflib
import gzip
import hashlib
import io
import json
import os
import pickle
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from importlib import import_module
from pathlib import Path

from jitloom._engine.backends import device_named
from jitloom._engine.ir.collective import Collective, Start, Wait
from jitloom._engine.ir.dtypes import DType, dtype_named
from jitloom._engine.ir.elementwise import OPS, CheckIndex, Elementwise
from jitloom._engine.ir.expr import Axis, Expr, Function, Lookup, Symbol, polynomial
from jitloom._engine.ir.fourier import Fourier
from jitloom._engine.ir.graph import Graph, Input
from jitloom._engine.ir.node import ArrayType, Constant, Node, Parameter, Stored
from jitloom._engine.ir.reindex import IndexMap, IndexValue, Reindex, ReindexReduce, Reshape
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce
from jitloom._engine.ir.sizes import collect_guards

ROOT = Path(__file__).resolve().parents[1]
DEVICES = "cpu", "cuda"
FOLDER_VARIABLE = "JITLOOM_RECORDED_GRAPHS"
BENCHMARK_STEPS = 3
"""The first step of training has its own plan, since it also makes the optimiser's state."""

CONSTRUCTORS = {
    "argsort": ArgSort,
    "axis": Axis,
    "check": CheckIndex,
    "collective": Collective,
    "constant": Constant,
    "dtype": dtype_named,
    "elementwise": OPS.__getitem__,
    "fourier": Fourier,
    "function": Function,
    "index": IndexValue,
    "lookup": Lookup,
    "map": IndexMap,
    "parameter": Parameter,
    "polynomial": polynomial,
    "prefix": PrefixReduce,
    "reindex": Reindex,
    "reindex_reduce": ReindexReduce,
    "reshape": Reshape,
    "start": Start,
    "stored": Stored,
    "symbol": Symbol,
    "type": ArrayType,
    "wait": Wait,
}
_KEYS = {constructor: key for key, constructor in CONSTRUCTORS.items()}


class _Pickler(pickle.Pickler):
    """Writes the IR as calls of `CONSTRUCTORS`, with no module, class or field names."""

    def persistent_id(self, item):
        return _KEYS.get(item) if callable(item) else None

    def reducer_override(self, item):
        match item:
            case Expr():
                return item.__reduce__()
            case ArrayType():
                return ArrayType, (item.extents, item.dtype, item.weak)
            case DType():
                return dtype_named, (item.name,)
            case Elementwise():
                return CONSTRUCTORS["elementwise"], (item.name,)
        if type(item) in _KEYS:
            return type(item), tuple(getattr(item, f.name) for f in fields(item) if f.init)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key):
        return CONSTRUCTORS[key]


def encode(graph):
    nodes = sorted({*graph.nodes, *(each.node for each in graph.inputs)}, key=lambda n: n.serial)
    number = {node: n for n, node in enumerate(nodes)}.__getitem__
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.fast = True  # without a memo, equal graphs give equal bytes
    pickler.dump(
        (
            [(node.primitive, [*map(number, node.args)], node.type, node.origin) for node in nodes],
            [(number(each.node), each.order, each.donated) for each in graph.inputs],
            [*map(number, graph.nodes)],
            [*map(number, graph.outputs)],
        )
    )
    return file.getvalue()


def decode(data):
    rows, inputs, order, outputs = _Unpickler(io.BytesIO(data)).load()
    nodes = []
    for primitive, args, type, origin in rows:
        nodes.append(Node(primitive, tuple(nodes[n] for n in args), type, origin))
    return Graph(
        tuple(Input(nodes[n], layout, donated) for n, layout, donated in inputs),
        [nodes[n] for n in order],
        tuple(nodes[n] for n in outputs),
    )


def start_recording(folder):
    def recording(plan):
        def recorded_plan(device, graph):
            data = encode(graph)
            name = f"{hashlib.sha256(data).hexdigest()[:16]}.graph"
            (folder / name).write_bytes(gzip.compress(data, 1))
            return plan(device, graph)

        return recorded_plan

    for name in DEVICES:
        kind = type(device_named(name))
        kind.plan = recording(kind.plan)


def pytest_configure():
    """`record` loads this file as a plugin, so that each of pytest's workers records."""
    start_recording(Path(os.environ[FOLDER_VARIABLE]))


def record(folder, benchmark, pytest_arguments):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {FOLDER_VARIABLE: str(folder.resolve()), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "pytest", "-p", Path(__file__).stem, *pytest_arguments]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode
    if benchmark:
        start_recording(folder)
        sys.path.insert(0, str(ROOT))
        for workload in import_module("benchmarks.workloads").CPU.values():
            step = import_module("benchmarks.contenders").make_step(workload)
            for _ in range(BENCHMARK_STEPS):
                step()
    print(f"{len(list(folder.glob('*.graph')))} graphs are in {folder}.")
    return status


def generated(graph, device):
    """The plan as text: its layouts and kernels, or its refusal."""
    try:
        with collect_guards():
            plan = device_named(device).plan(graph)
            return "\n".join([f"// layouts {plan.orders}", *(k.source for k in plan.kernels)])
    except Exception as error:
        return f"// raises {type(error).__name__}"


def generate(paths):
    texts = {}
    for path in map(Path, paths):
        for device in DEVICES:
            graph = decode(gzip.decompress(path.read_bytes()))
            texts[f"{path.stem} on {device}"] = generated(graph, device)
    return texts


def generate_at(commit, paths):
    """`generate` in a process that has the sources of `commit`, or of the working tree."""
    with tempfile.TemporaryDirectory() as scratch:
        tree = ROOT if commit is None else Path(scratch)
        if commit is not None:
            command = ["git", "archive", commit, "src", "scripts"]
            with tarfile.open(
                fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))
            ) as tar:
                tar.extractall(tree, filter="data")
        environment = {
            "PYTHONPATH": str(tree / "src"),
            "JITLOOM_CACHE": str(Path(scratch, "cache")),
        }
        output = subprocess.check_output(
            [sys.executable, tree / "scripts" / Path(__file__).name, "generate"],
            input=json.dumps([str(path) for path in paths]).encode(),
            env=os.environ | environment,
        )
    return json.loads(output)


_NAME = re.compile(r"\b([A-Za-z_]\w*)")
_HASH = re.compile(r"(?<=_)[0-9a-f]{16}\b")


def compare(old, new):
    """The keys whose texts differ beyond names, and how often each name was replaced.

    A name counts as replaced only if no new text has it, and if no old text has its successor.
    So `exp` turning into `log` is a difference.
    """
    old, new = ({k: _NAME.split(_HASH.sub("", v)) for k, v in each.items()} for each in (old, new))
    old_names, new_names = ({n for t in each.values() for n in t[1::2]} for each in (old, new))
    different, renamed = [], Counter()
    for key, before in old.items():
        after = new[key]
        pairs = {(a, b) for a, b in zip(before[1::2], after[1::2], strict=False) if a != b}
        is_one_to_one = len(pairs) == len(dict(pairs)) == len({b for _, b in pairs})
        are_replaced = all(a not in new_names and b not in old_names for a, b in pairs)
        if before[::2] == after[::2] and is_one_to_one and are_replaced:
            renamed.update(pairs)
        else:
            different.append(key)
    return different, renamed


def diff(folder, old_commit, new_commit, sample, shown):
    paths = sorted(folder.resolve().glob("*.graph"))[:sample]  # named by hash, so in no order
    if not paths:
        sys.exit(f"There are no graphs in {folder}. Run `record` first.")
    with ThreadPoolExecutor() as pool:
        old, new = pool.map(lambda commit: generate_at(commit, paths), (old_commit, new_commit))
    different, renamed = compare(old, new)
    for key in sorted(different, key=lambda key: len(old[key]))[:shown]:
        lines = [_HASH.sub("", texts[key]).splitlines() for texts in (old, new)]
        print(*difflib.unified_diff(*lines, key, key, lineterm=""), sep="\n")
    for (before, after), count in renamed.most_common():
        print(f"{before} is now {after} in {count} plans")
    refused = sum(text.startswith("// raises") for text in new.values())
    print(f"{len(different)} of {len(old)} plans differ beyond names; {refused} raise.")
    return bool(different)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--graphs", type=Path, default=ROOT / "build" / "graphs", help="a folder")
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record", help="store the graphs; the rest goes to pytest")
    recording.add_argument("--no-benchmark", action="store_true")
    diffing = commands.add_parser("diff", help="compare the kernels of two commits")
    diffing.add_argument("old")
    diffing.add_argument("new", nargs="?", help="by default the working tree")
    diffing.add_argument("--sample", type=int, help="use only this many graphs")
    diffing.add_argument("--show", type=int, default=5, help="print this many differences")
    commands.add_parser("generate", help="what `diff` runs under each commit")
    given, rest = parser.parse_known_args()
    if given.command == "record":
        return record(given.graphs, not given.no_benchmark, rest)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if given.command == "diff":
        return diff(given.graphs, given.old, given.new, given.sample, given.show)
    return json.dump(generate(json.load(sys.stdin)), sys.stdout)


if __name__ == "__main__":
    sys.exit(main())

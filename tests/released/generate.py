"""Writes the archive of what one version of jitloom stores, for later versions to open.

    PYTHONPATH=<its src>:tests python -m released.generate tests/released/<version>.tar.xz

An archive is never written again: the files in it are what users have.
"""

import importlib
import io
import json
import pickle
import pickletools
import pkgutil
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

from released import objects

import jitloom as jt
import jitloom.torch as torch


def _through_file(suffix, save, load):
    def dumps(content):
        with tempfile.TemporaryDirectory() as folder:
            save(content, path := Path(folder, f"file{suffix}"))
            return path.read_bytes()

    return dumps, lambda stored: load(io.BytesIO(stored))


def _trusting(load):
    return lambda file: load(file, weights_only=False)


WAYS = {
    "pickle": (pickle.dumps, pickle.loads),
    "jt.pkl": _through_file(".pkl", jt.save, _trusting(jt.load)),
    "jt.pth": _through_file(".pth", jt.save, jt.load),
    "jt.safetensors": _through_file(".safetensors", jt.save, jt.load),
    "torch.pth": _through_file(".pth", torch.save, _trusting(torch.load)),
    "torch.safetensors": _through_file(".safetensors", torch.save, torch.load),
}
"""Each way to store an object: a function to bytes, and one from bytes."""


def result_of(name, content):
    objects.seed()
    return objects.plain(objects.CASES[name][1](content))


def store(name):
    """The bytes of a case, for each way that can store it."""
    objects.seed()
    content, stored = objects.CASES[name][0](), {}
    for way, (dumps, _) in WAYS.items():
        if way == "pickle" or way.partition(".")[0] == name.partition(".")[0]:
            try:
                stored[way] = dumps(content)
            except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError):
                continue
    return stored


def globals_in(stored):
    """The classes and functions that a file names, each as `module:name`."""
    if zipfile.is_zipfile(io.BytesIO(stored)):
        stored = zipfile.ZipFile(io.BytesIO(stored)).read("archive/data.pkl")
    elif not stored.startswith(pickle.PROTO) or stored[8:9] == b"{":
        return set()
    found, pushed, memo = set(), [], {}
    for opcode, argument, _ in pickletools.genops(stored):
        if opcode.name == "GLOBAL":
            found.add(argument.replace(" ", ":"))
        elif opcode.name == "STACK_GLOBAL":
            found.add(":".join(pushed[-2:]))
        if opcode.name == "MEMOIZE":
            memo[len(memo)] = pushed[-1]
        elif opcode.name != "FRAME":
            pushed.append(memo.get(argument) if opcode.name.endswith("GET") else argument)
    return found


def public_objects():
    """The classes and functions of the public modules, by the public `module:name` of each."""
    names = [each.name for each in pkgutil.walk_packages(jt.__path__, "jitloom.")]
    public = [name for name in names if "._" not in name and ".static" not in name]
    for path in "jitloom", *public:
        module = importlib.import_module(path)
        exported = getattr(module, "__all__", None)
        is_package = hasattr(module, "__path__")
        for name in exported or [name for name in dir(module) if name[0] != "_"]:
            found = getattr(module, name)
            home = getattr(found, "__module__", None) or ""
            is_own = exported or is_package or home == module.__name__
            if callable(found) and is_own and home.startswith("jitloom"):
                yield f"{path}:{name}", found


def nameable():
    """What a pickle of each public class and function names, by its public path."""
    for path, found in public_objects():
        try:
            yield path, sorted(globals_in(pickle.dumps(found)))
        except (pickle.PicklingError, AttributeError, TypeError):
            continue


def branching(x):
    for _ in range(2):
        x = x * 2 if x.sum() > 3 else x + 1
    return x


def saved_graphs():
    """Each saved graph, with its input."""
    nn = jt.nn
    convolutional = nn.Sequential(
        nn.Conv(4, 4, 3, padding=1), nn.BatchNorm(4), nn.GELU(), nn.MaxPool2d(2), nn.Softmax(1)
    )
    for name, function, shape in [
        ("net", objects.JittorNet().eval(), [4, 4]),
        ("convolutional", convolutional.eval(), [2, 4, 4, 4]),
        ("branching", branching, [2, 2]),
        ("sorting", lambda x: jt.argsort(x.cumsum(0), 1)[1], [3, 3]),
        ("random", lambda x: x + jt.rand(2), [3, 2]),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "graph.jit")
            jt.jit.save(function, path, [jt.InputSpec([None, *shape[1:]])])
            yield name, path.read_bytes(), shape


def run_graph(stored, shape):
    objects.seed()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "graph.jit")).write_bytes(stored)
        return objects.plain(jt.jit.load(path)(jt.array(objects.values(*shape))))


def main(target):
    files, results, graphs = {}, {}, {}
    for name in objects.CASES:
        for way, stored in store(name).items():
            try:
                result = result_of(name, WAYS[way][1](stored))
            except Exception as error:
                print(f"{name} by {way} does not open in its own version: {error!r:.150}")
            else:
                files[f"{name}/{way}"] = stored
                results.setdefault(name, {})[way] = result
        if name not in results:
            print(f"{name} cannot be stored")
    for name, stored, shape in saved_graphs():
        files[f"graphs/{name}"], graphs[name] = stored, (shape, run_graph(stored, shape))
    manifest = {"results": results, "graphs": graphs, "paths": dict(nameable())}
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(target, "x:xz") as archive:
        for name, stored in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(stored)
            archive.addfile(member, io.BytesIO(stored))


if __name__ == "__main__":
    with jt.flag_scope(device="reference"), warnings.catch_warnings(action="ignore"):
        main(sys.argv[1])

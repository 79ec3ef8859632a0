"""What earlier versions stored opens, and gives the results that it gave in them."""

import inspect
import json
import pickle
import pkgutil
import re
import subprocess
import sys
import tarfile
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
from released import generate, objects

import jitloom as jt
import jitloom.torch as torch


def unpack(path):
    with tarfile.open(path) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    return json.loads(files.pop("manifest.json")) | {"files": files}


ARCHIVES = {path.name[:7]: unpack(path) for path in sorted(Path(__file__).parent.glob("*.tar.xz"))}
WITHDRAWN = r"torch:is_shared$|_methods:Node$|_hooks:Hooked$"
"""A function that PyTorch lacks, and two abstract classes: no stored object holds one."""


def each(section):
    return [(version, name) for version, held in ARCHIVES.items() for name in held[section]]


@pytest.fixture(autouse=True)
def _without_compiling():
    with jt.flag_scope(device="reference"), warnings.catch_warnings(action="ignore"):
        yield


def assert_same(result, expected):
    if isinstance(expected, list):
        assert len(result) == len(expected)
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert result == pytest.approx(expected, rel=1e-3, abs=1e-5)
    else:
        assert result == expected


def by_path(path):
    """What plain `pickle` finds for `module:name`."""
    return pickle.loads(b"\x80\x04c" + path.replace(":", "\n").encode() + b"\n.")


@pytest.mark.parametrize(("version", "name"), each("results"))
def test_a_stored_object_opens_and_runs(version, name):
    archive = ARCHIVES[version]
    for way, expected in archive["results"][name].items():
        if (version, name) == ("1809758", "torch.meta"):
            expected = [False, [2, 3]]  # it was a label on real elements, and the file has those
        content = generate.WAYS[way][1](archive["files"][f"{name}/{way}"])
        assert_same(generate.result_of(name, content), expected)


@pytest.mark.parametrize(("version", "name"), each("graphs"))
def test_a_saved_graph_opens_and_runs(version, name):
    shape, expected = ARCHIVES[version]["graphs"][name]
    assert_same(generate.run_graph(ARCHIVES[version]["files"][f"graphs/{name}"], shape), expected)


@pytest.mark.parametrize("version", ARCHIVES)
def test_the_stored_path_of_each_public_name_leads_to_it(version):
    wrong = []
    for public, stored in ARCHIVES[version]["paths"].items():
        for path in (x for x in stored if x.startswith("jitloom") and not re.search(WITHDRAWN, x)):
            try:
                found = inspect.unwrap(by_path(path))
                today = inspect.unwrap(pkgutil.resolve_name(public))
                is_itself = "._" in path and path.endswith(f":{public.partition(':')[2]}")
                if is_itself and found is not today:
                    wrong.append(f"{path} is not {public}")
            except (ImportError, AttributeError) as error:
                wrong.append(f"{public} as {path}: {error}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", ["jt.hooks", "jt.to_static", "torch.compile", "jt.RandomSampler"])
def test_plain_pickle_opens_it_in_a_process_that_has_imported_nothing(name):
    program = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    stored = ARCHIVES["1809758"]["files"][f"{name}/pickle"]
    setup = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); "
    subprocess.run([sys.executable, "-c", setup + program], input=stored, check=True)


def test_only_stored_module_names_get_a_stand_in():
    for name in (
        "jitloom.nn._nothing",
        "jitloom.torch._nothing",
        "jitloom.loading._channel",
    ):  # stored name
        with pytest.raises(ModuleNotFoundError):
            __import__(name)


def test_no_source_file_imports_a_stand_in():
    program = """
import importlib, pkgutil, sys, jitloom
for each in pkgutil.walk_packages(jitloom.__path__, "jitloom."):
    each.name.endswith("__main__") or importlib.import_module(each.name)
print([name for name, module in sys.modules.items()
       if type(getattr(module, "__loader__", None)).__name__ == "_OldModules"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize("name", ["Linear", "net", "distributions.Normal", "StepLR"])
@pytest.mark.parametrize("version", ARCHIVES)
def test_safe_globals_admit_a_class_by_its_stored_path(version, name, tmp_path):
    stored = ARCHIVES[version]["files"][f"torch.{name}/torch.pth"]
    (path := tmp_path / "old.pth").write_bytes(stored)
    with pytest.raises(pickle.UnpicklingError, match="safe_globals"):
        torch.load(path)
    allowed = [objects.TorchNet, torch.tanh, torch.nn.functional.gelu, dict, defaultdict]
    for module in torch.nn, torch.distributions, torch.optim, torch.optim.lr_scheduler:
        allowed += objects.classes(module).values()
    with torch.serialization.safe_globals(allowed):
        result = generate.result_of(f"torch.{name}", torch.load(path))
    assert_same(result, ARCHIVES[version]["results"][f"torch.{name}"]["torch.pth"])


def private_among(paths):
    """Leaves out PyTorch's own private paths, and the errors', which is in the table already."""
    modules = {path: path.partition(":")[0] for path in paths if path.startswith("jitloom")}
    allowed = "jitloom.torch.utils.data._utils.collate", "jitloom._engine.errors"
    return sorted(
        path for path, module in modules.items() if "._" in module and module not in allowed
    )


def test_a_new_pickle_of_a_public_name_has_no_private_path():
    nameable = {
        public: paths for public, paths in generate.nameable() if "register_module" not in public
    }
    assert len(nameable) > 1500
    assert private_among(path for paths in nameable.values() for path in paths) == []


@pytest.mark.parametrize(
    "name", [name for name in objects.CASES if name in ARCHIVES["403d040"]["results"]]
)
def test_a_new_pickle_has_no_private_path_and_opens(name):
    stored = generate.store(name)
    assert stored.keys() >= ARCHIVES["403d040"]["results"][name].keys()
    assert private_among(set().union(*map(generate.globals_in, stored.values()))) == []
    for way in stored.keys() & {"pickle", "jt.pkl", "torch.pth"}:
        generate.WAYS[way][1](stored[way])  # raises for a path that leads nowhere


@pytest.mark.parametrize(
    "source",
    [
        "jt.ones(1)",
        "jt.Module()",
        "jt.models.squeezenet1_1()",
        "jt.weightnorm.WeightNorm",
        "jt.dataset.RandomSampler(jt.dataset.VarDataset(jt.ones(2)))",
        "jt.torch.compile(jt.torch.nn.Linear(1, 1)), jt.torch.no_grad, jt.torch.compile",
    ],
)
def test_a_path_is_public_whatever_the_program_has_imported(source):
    program = f"import pickle, sys, jitloom as jt; pickle.dump(({source}), sys.stdout.buffer)"
    paths = generate.globals_in(subprocess.check_output([sys.executable, "-c", program]))
    assert paths
    assert private_among(paths) == []

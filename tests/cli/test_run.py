import subprocess
import sys
import types

import pytest

import jitloom as jt
from jitloom.cli import main


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)


def run_as_jittor(folder, source, *words):
    (folder / "script.py").write_text(source)
    return python("-m", "jitloom", "run", "--as", "jittor", folder / "script.py", *words)


def test_importing_touches_nothing_global():
    done = python(
        "-c",
        """
import importlib.util, signal, sys, threading
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return sys.exit, sys.excepthook, threading.excepthook, handlers, threading.active_count()
before = state()
import jitloom
print(sorted({"PIL", "multiprocessing", "tqdm"} & set(sys.modules)))
import jitloom.dataset, jitloom.models, jitloom.transform
print(state() == before, importlib.util.find_spec("jittor"))
""",
    )
    assert (done.stdout, done.stderr) == ("[]\nTrue None\n", "")


def test_the_alias_leads_to_the_very_same_modules():
    done = python(
        "-c",
        """
import importlib.util, jitloom
jitloom.alias("jittor")
jitloom.alias("jittor")
import jittor, jittor.transform as transform, jittor.models.resnet
from jittor import nn, lr_scheduler
from jittor.dataset.dataset import Dataset
from jittor.dataset.mnist import MNIST
from jittor.nn import Module
assert jittor is jitloom and nn is jitloom.nn and transform is jitloom.transform
assert Module is jitloom.Module and issubclass(MNIST, Dataset) and MNIST is jitloom.dataset.MNIST
assert jittor.models.resnet.Resnet18 is jitloom.models.resnet18
assert nn.__name__ == nn.__spec__.name == "jitloom._jittor.nn"  # its own name, not the alias
assert importlib.util.find_spec("jittor.optim") and not importlib.util.find_spec("jittor_utils")
import jittor.absent
""",
    )
    assert done.stderr.endswith("ModuleNotFoundError: No module named 'jittor.absent'\n")


def test_an_alias_that_cannot_work_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="use 'jittor'"):
        jt.alias("numpy")
    monkeypatch.setitem(sys.modules, "jittor", types.ModuleType("jittor"))
    with pytest.raises(RuntimeError, match="already imported"):
        jt.alias("jittor")


def test_a_script_gets_its_arguments_neighbours_and_exit_code(tmp_path):
    (tmp_path / "neighbour.py").write_text("import jittor as jt\nvalue = jt.array([1, 2]).tolist()")
    source = "import sys, neighbour\nprint(__name__, neighbour.value, sys.argv[1:])\nsys.exit(3)"
    words = ["--", "--as", "x", "-h", "--version", "two words"]
    done = run_as_jittor(tmp_path, source, *words)
    assert (done.stdout, done.stderr, done.returncode) == (f"__main__ [1, 2] {words}\n", "", 3)


def test_a_scripts_error_keeps_its_traceback(tmp_path):
    done = run_as_jittor(tmp_path, "import jittor as jt\njt.ones(2) + jt.ones(3)")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1].endswith('script.py", line 2, in <module>')
    assert "ShapeError" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("words", "message"), [([], "Name the script"), (["no.py"], "not a file")])
def test_a_missing_script_is_one_line(words, message, capsys):
    assert main(["run", "--as", "jittor", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_module_runs_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tool").mkdir()
    (main_file := tmp_path / "tool/__main__.py").write_text(
        "import sys, torch\nprint(__name__, __package__, torch.__spec__.name, sys.argv)"
    )
    done = python("-m", "jitloom", "run", "--as", "torch", "-m", "tool", "-c", "--as", "-m")
    words = [str(main_file), "-c", "--as", "-m"]
    assert (done.stdout, done.stderr) == (f"__main__ tool jitloom.torch {words}\n", "")


def test_a_missing_module_is_one_line():
    done = python("-m", "jitloom", "run", "--as", "torch", "-m", "absent")
    assert (done.stderr, done.returncode) == ("jitloom run: No module named absent.\n", 1)


@pytest.mark.parametrize(
    "code",
    [
        "import sys, __main__; x = 1; print(__main__.x, sys.argv, repr(sys.path[0]))",
        "import absent",
        "1 +",
        "raise SystemExit(4)",
    ],
)
def test_code_runs_as_python_runs_it(code):
    ours = python("-m", "jitloom", "run", "--as", "torch", "-c", code, "-h")
    plain = python("-c", code, "-h")
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)
    assert ours.stderr.splitlines()[-1:] == plain.stderr.splitlines()[-1:]
    assert "_run.py" not in ours.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("torch", "2.13.0+jitloom torch jitloom.torch"), ("jittor", "1.3.11+jitloom jitloom jitloom")],
)
def test_children_get_the_alias(tmp_path, name, expected):
    (script := tmp_path / "script.py").write_text(f"""
import importlib.metadata, multiprocessing, subprocess, sys

def report():
    version = importlib.metadata.version("{name}")  # libraries ask before they import
    import {name}.nn
    assert {name}.nn is importlib.import_module({name}.__name__ + ".nn")
    print(version, {name}.__name__, {name}.__spec__.name, flush=True)

if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(report())
    for method in ("spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=report)
        child.start()
        child.join()
    subprocess.run([sys.executable, __file__, "child"])
""")
    done = python("-m", "jitloom", "run", "--as", name, script)
    assert (done.stdout, done.stderr) == (f"{expected}\n" * 3, "")

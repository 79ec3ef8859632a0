"""`jitloom alias`, in virtual environments that have jitloom's dependencies and no PyTorch."""

import os
import subprocess
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import jitloom
import jitloom.torch


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.site,) = folder.glob("lib/python*/site-packages")
        (self.site / "jitloom").symlink_to(Path(jitloom.__file__).parent)
        for name in ("numpy", "ml_dtypes", "pip"):
            installed = metadata.distribution(name)
            for top in {file.parts[0] for file in installed.files} - {".."}:
                (self.site / top).symlink_to(installed.locate_file(top))

    def python(self, *words):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        command = [self.folder / "bin/python", *words]
        return subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )

    def alias(self, *words):
        return self.python("-m", "jitloom", "alias", *words)

    def pip_install(self, name, version, requires=()):
        """Build a wheel whose package only knows its version, and install it without an index."""
        wheel = self.folder / f"{name}-{version}-py3-none-any.whl"
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
            fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            fields += [f"Requires-Dist: {each}" for each in requires]
            archive.writestr(f"{info}/METADATA", "\n".join(fields))
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            archive.writestr(f"{info}/RECORD", "")
        return self.python("-m", "pip", "--isolated", "install", "--no-index", wheel)

    def contents(self):
        return sorted(path.name for path in self.site.iterdir())


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "an environment")


@pytest.mark.parametrize(("name", "real"), [("torch", "jitloom.torch"), ("jittor", "jitloom")])
def test_plain_python_gets_jitloom_until_the_alias_is_removed(environment, name, real):
    before = environment.contents()
    assert [environment.alias("install", name).returncode for _ in range(2)] == [0, 0]
    code = f"from {name}.nn import Linear; import {name}, {real}.nn\n"
    code += f"print({name} is {real}, Linear is {real}.nn.Linear)"
    done = environment.python("-I", "-c", code)
    assert (done.stdout, done.stderr) == ("True True\n", "")
    assert environment.alias("remove", name).returncode == 0
    assert environment.contents() == before
    assert f"No alias of {name} is installed" in environment.alias("remove", name).stderr


def test_it_satisfies_pip_and_pip_can_uninstall_it(environment):
    requires = [f"torch=={jitloom.torch.__version__}", "torch==2.13.0", "torch>=2"]
    assert environment.pip_install("library", "1", requires).returncode == 1
    environment.alias("install", "torch")
    done = environment.pip_install("library", "1", requires)
    assert done.returncode == 0, done.stderr
    environment.python("-m", "pip", "uninstall", "--yes", "torch")
    assert not list(environment.site.glob("torch*"))


def test_the_real_package_replaces_the_alias_and_is_never_touched(environment):
    environment.alias("install", "torch")
    environment.pip_install("torch", "2.12.0")
    assert [path.name for path in environment.site.glob("torch-*")] == ["torch-2.12.0.dist-info"]
    refused = environment.alias("install", "torch")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert f"torch itself is installed, in {environment.site}." in refused.stderr
    assert environment.alias("remove", "torch").returncode == 1
    assert environment.python("-c", "import torch; print(torch.__version__)").stdout == "2.12.0\n"


def test_a_package_without_metadata_is_not_overwritten_or_removed(environment):
    environment.alias("install", "torch")
    (module := environment.site / "torch/__init__.py").write_text("mine = True")
    assert "torch itself is installed" in environment.alias("install", "torch").stderr
    environment.alias("remove", "torch")
    assert module.read_text() == "mine = True"

"""The README's fine-tuning, in a copy of this environment that has the alias in PyTorch's place."""

import os
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import jitloom

EXAMPLE = Path(__file__).parents[2] / "examples/transformers_finetune.py"


@pytest.mark.jitloom_only
def test_plain_python_fine_tunes_a_published_model(tmp_path):
    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    venv.create(folder := tmp_path / "environment", symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "jitloom").symlink_to(Path(jitloom.__file__).parent)
    installed = Path(sysconfig.get_path("purelib"))
    (pytorch,) = metadata.distributions(name="torch", path=[str(installed)])
    left_out = {"jitloom", *(file.parts[0] for file in pytorch.files)}
    for path in installed.iterdir():
        if path.name not in left_out:
            (site / path.name).symlink_to(path)

    def python(*words):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        command = [folder / "bin/python", *words]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "jitloom", "alias", "install", "torch")
    assert python(EXAMPLE).endswith("accuracy on new words: 100%\n")

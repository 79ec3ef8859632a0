"""The examples in the user docs of 1809758 still run, and the names in those docs still resolve."""

import re
from pathlib import Path

import pytest
from PIL import Image
from released.copy_docs import resolve

import jitloom as jt

_, *_PARTS = re.split(r"(?m)^## (.+)\n", Path(__file__).with_name("docs.md").read_text("utf-8"))
PAGES = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
NAMES = PAGES.pop("names").split()
COMPILED = {"custom-ops", "looking-inside", "training", "tutorial"}
"""They show kernels, or are large. The others run on the reference device."""
SHORTER = {
    "RandomCropAndResize(224)": "RandomCropAndResize(32)",
    "epoch in range(10)": "epoch in range(1)",
}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.filterwarnings("ignore:.*(GPU|CUDA)")
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for label in "red", "blue":
        Path("photos", label).mkdir(parents=True)
        Image.new("RGB", (40, 40), label).save(Path("photos", label, "1.png"))
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGES[page]))
    for long, short in SHORTER.items() if page == "training" else ():
        code = code.replace(long, short)
    Path("example.py").write_text(code, "utf-8")  # `to_static` reads a function's source
    with jt.flag_scope(device="cpu" if page in COMPILED else "reference"):
        exec(compile(code, str(tmp_path / "example.py"), "exec"), {"jt": jt, "__name__": "example"})


def test_the_names_resolve():
    assert len(NAMES) > 100
    for name in NAMES:
        resolve(name)

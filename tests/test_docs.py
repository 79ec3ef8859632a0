import re
import runpy
import sys
from pathlib import Path

import pytest

import jitloom as jt
from jitloom._engine.compiler import pipeline

ROOT = Path(__file__).parents[1]
RUNNABLE = [
    "README.md",
    "docs/architecture.md",
    "docs/checkpoints.md",
    "docs/custom-ops.md",
    "docs/deployment.md",
    "docs/jittor.md",
    "docs/maths.md",
    "docs/distributed.md",
    "docs/flags.md",
    "docs/libraries.md",
    "docs/looking-inside.md",
    "docs/quantization.md",
    "docs/transforms.md",
    "docs/tutorial.md",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_examples(page):
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))
    assert examples
    names = {"jt": jt}
    exec("\n".join(examples), names)
    return names


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_examples_run(page, device):
    run_examples(page)


def test_the_contributors_examples_run_and_their_pass_works(monkeypatch):
    def fused_ops():
        return jt.explain(jt.negative(-x).exp(), device="cpu").kernels[0].ops

    cancel_negations = run_examples("docs/contributing.md")["cancel_negations"]
    added = pipeline.Pass("cancel_negations", cancel_negations)
    monkeypatch.setattr(pipeline, "PASSES", [added, *pipeline.PASSES])
    x = jt.ones(3, 1, 5, 1, 7).sync()  # of a rank that no cached plan has
    assert fused_ops() == ["exp"]


def test_the_files_that_the_contributors_page_names_exist():
    files = [
        path.as_posix() for top in ("src", "tests", "scripts") for path in (ROOT / top).rglob("*")
    ]
    named = re.findall(
        r"`([\w/]+\.(?:py|c|h|cuh))`", (ROOT / "docs/contributing.md").read_text("utf-8")
    )
    assert len(named) > 10
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    targets = re.findall(r"\]\(([^):#]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_has_every_name_and_no_broken_link(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["api_reference.py"])
    runpy.run_path(str(ROOT / "scripts/api_reference.py"), run_name="__main__")
    pages = {path.name: path.read_text("utf-8") for path in tmp_path.glob("build/reference/*.md")}
    names = [name for name in jt.__all__ if not isinstance(getattr(jt, name), type(jt))]
    assert [name for name in names if f'id="{name}"' not in pages["jitloom.md"]] == []
    assert "explain(*vars: TensorBase, device: str | None = None) -> Expl" in pages["jitloom.md"]
    assert "exp(x: VarLike) -> Var" in pages["jitloom.md"]
    assert "The recorded op that it is mainly for." in pages["jitloom.insight.md"]
    assert "- `execute(self" in pages["jitloom.nn.md"]
    for text in pages.values():
        assert " at 0x" not in text
        for target, anchor in re.findall(r"\]\((jitloom[\w.]*\.md)#(\w+)\)", text):
            assert f'id="{anchor}"' in pages[target]


def test_the_table_of_libraries_lists_only_those_tested_at_their_pinned_versions():
    folder = ROOT / "tests/libraries"
    pins = [pin for path in folder.glob("requirements*.txt") for pin in path.read_text().split()]
    tests = "\n".join(path.read_text("utf-8") for path in folder.glob("test_*.py"))
    imported = re.findall(r"(?m)^(?:import|from) (\w+)", tests)
    rows = re.findall(r"(?m)^\| ([\w-]+) \| (\d\S*) \|", (ROOT / "docs/libraries.md").read_text())
    assert rows
    for name, version in rows:
        assert f"{name.replace('_', '-')}=={version}" in pins
        assert re.sub("^pytorch-|-ppl$", "", name).replace("-", "_").lower() in imported

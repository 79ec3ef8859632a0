import re
from pathlib import Path

import pytest

import jitloom as jt


@pytest.mark.parametrize(
    "page", ["README.md", "docs/architecture.md", "docs/custom-ops.md", "docs/flags.md"]
)
def test_the_examples_run(page, device):
    text = (Path(__file__).parents[1] / page).read_text("utf-8")
    examples = re.findall(r"(?s)```python\n(.*?)```", text)
    assert examples
    exec("\n".join(examples), {"jt": jt})

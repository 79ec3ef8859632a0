import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        ("regression", {"mean error": (0, 0.05)}),
        ("invented_layer", {"accuracy": (0.97, 1)}),
        (
            "gan_gradient_penalty",
            {"offset of the centre": (0, 0.5), "distance from the ring": (0, 0.3)},
        ),
    ],
)
def test_the_example_learns(name, bounds, capsys, device):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    for label, (low, high) in bounds.items():
        assert low <= float(printed[label]) <= high

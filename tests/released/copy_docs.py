"""Copies the examples of a release's user docs, and the dotted names in them that it resolves.

PYTHONPATH=<its src>:tests python -m released.copy_docs <its root> > tests/released/docs.md
"""

import importlib
import re
import sys
from contextlib import suppress
from pathlib import Path

ROOTS = {"jt": "jitloom", "jitloom": "jitloom", "torch": "jitloom.torch", "nn": "jitloom.nn"}


def resolve(dotted):
    """As a program that has imported what it needs would."""
    root, *names = dotted.split(".")
    found = importlib.import_module(path := ROOTS[root])
    for name in names:
        path += f".{name}"
        found = getattr(found, name) if hasattr(found, name) else importlib.import_module(path)
    return found


def main(root):
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    names = set()
    for page in (x for x in pages if x.stem not in ("architecture", "contributing")):
        text = page.read_text("utf-8")
        if examples := re.findall(r"(?s)```python\n.*?```", text):
            print(f"## {page.stem}", *examples, "", sep="\n\n", end="")
        for name in re.findall(rf"(?<![\w.])(?:{'|'.join(ROOTS)})(?:\.\w+)+", text):
            with suppress(ImportError):
                resolve(name)
                names.add(name)
    print("## names", "", *sorted(names), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

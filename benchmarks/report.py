"""Print a results file as Markdown, write its tables into a page, or draw its chart."""

import argparse
import re
from pathlib import Path

from benchmarks import tables
from benchmarks.results import Results

MARKED = re.compile(r"(<!-- benchmark: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page, results):
    """`page`, with each section between `<!-- benchmark: speed -->` and `<!-- end -->` renewed."""
    sections = [match[2] for match in MARKED.finditer(page)]
    if not sections or not set(sections) <= set(tables.SECTIONS):
        raise ValueError(f"The page must mark some of {list(tables.SECTIONS)}, but has {sections}.")
    return MARKED.sub(lambda m: f"{m[1]}\n{tables.SECTIONS[m[2]](results)}\n\n{m[3]}", page)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="as written by python -m benchmarks")
    parser.add_argument("--page", type=Path, help=filled.__doc__)
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    arguments = parser.parse_args(argv)
    results = Results.load(arguments.results)
    if page := arguments.page:
        page.write_text(filled(page.read_text("utf-8"), results), "utf-8")
    else:
        print(tables.everything(results))
    if arguments.chart:
        from benchmarks.chart import draw  # noqa: PLC0415 - only this needs matplotlib

        draw(results, arguments.chart)


if __name__ == "__main__":
    main()

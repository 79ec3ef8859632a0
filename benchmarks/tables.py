"""The results in Markdown, padded so that it also reads well in a terminal."""

import math
import statistics
import sys

from benchmarks.contenders import CONTENDERS, EAGER, PYTORCH
from benchmarks.targets import targets
from benchmarks.workloads import CPU, CUDA, GROWTH, SUITE, WORKLOADS

TIMES = "×"  # noqa: RUF001
FORMATS = {"times": "{:.2f}" + TIMES, "share": "{:.0%}", "s": "{:.2f} s", "count": "{:.0f}"}


def shown(figure, unit):
    return "" if math.isnan(figure) else FORMATS[unit].format(figure)


def duration(seconds):
    if math.isnan(seconds):
        return ""
    figure, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{figure:,.0f} {unit}" if figure >= 100 else f"{figure:#.3g} {unit}"


def megabytes(count):
    return "" if math.isnan(count) else f"{count / 1e6:,.0f} MB"


def show_progress(results, name, row, seconds):
    times = {each: duration(results.seconds(name, each)) for each in row}
    cells = (f"{each} {row[each].get('error', times[each])}".strip() for each in row)
    print(f"[{seconds:3.0f} s] {name}: {', '.join(cells)}", file=sys.stderr)


def markdown(rows):
    """Each row is a dict. Rows and columns with no figure are left out."""
    rows = [row for row in rows if any(list(row.values())[1:])]
    if not rows:
        return ""
    columns = [title for title in rows[0] if any(row[title] for row in rows)]
    widths = [max(len(title), *(len(row[title]) for row in rows)) for title in columns]
    lines = [columns, ["-" * width for width in widths], *(map(row.get, columns) for row in rows)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _rate(results, name):
    """Of the faster of jitloom's two modes."""
    workload, ours = WORKLOADS[name], ("jitloom", "static")
    share, seconds = shown(results.share(name, *ours), "share"), results.seconds(name, *ours)
    if share:
        return f"{share} of {'bandwidth' if workload.bytes else 'peak'}"
    flops = 2 * workload.multiply_adds / seconds
    return f"{flops / 1e9:,.0f} GFLOP/s" if flops > 0 else ""


def _speed_row(results, name):
    return {
        "Workload": name + " †" * results.is_patchwork(name),
        "Size": WORKLOADS[name].size,
        "Lazy": duration(results.seconds(name, "jitloom")),
        "`to_static`": duration(results.seconds(name, "static")),
        "Eager": duration(results.seconds(name, *EAGER)),
        "`torch.compile`": duration(results.seconds(name, "compile")),
        "ONNX Runtime": duration(results.seconds(name, "onnx")),
        "Lazy over eager": shown(results.speedup(name, "jitloom", EAGER), "times"),
        "`to_static` over PyTorch": shown(results.speedup(name, "static", PYTORCH), "times"),
        "jitloom's rate": _rate(results, name),
    }


def _speed(results):
    names = [name for name in CPU | CUDA if not math.isnan(results.seconds(name, *CONTENDERS))]
    notes = []
    for name in names:
        if slowdown := shown(1 / results.speedup(name, "jitloom", ["baseline"]), "times"):
            notes.append(f"{name} takes {slowdown} the time of jitloom's built-in convolution.")
        ours, eager = results.seconds(name, "jitloom"), results.seconds(name, *EAGER)
        if WORKLOADS[name].task == "decoding" and not math.isnan(ours + eager):
            notes.append(f"{name} gives {1 / ours:.1f} tokens a second, and eager {1 / eager:.1f}.")
    if any(results.share(name, "jitloom", "static") > 1 for name in names):
        notes.append("A share can pass 100% by Winograd's method, or with data in cache.")
    if any(map(results.is_patchwork, names)):
        notes.append("† Its times come from more than one run.")
    table = markdown([_speed_row(results, name) for name in names])
    return "\n".join([table, "", *notes]).strip()


def _start(results):
    columns = {
        "Empty cache": ("jitloom", "cold"),
        "Done compiling": ("jitloom", "settled"),
        "Warm cache": ("jitloom", "warm"),
        "`to_static`, empty": ("static", "cold"),
        "Eager": ("eager", "cold"),
        "`torch.compile`, empty": ("compile", "cold"),
    }
    table = markdown(
        [
            {"First result of": name}
            | {title: shown(results.figure(name, *key), "s") for title, key in columns.items()}
            for name in results.among(SUITE)
        ]
    )
    imports = (f"`{code}` takes {shown(time, 's')}." for code, time in results.imports.items())
    return "\n".join([table, "", *imports]).strip()


def _memory(results):
    columns = {
        "Lazy": ["jitloom"],
        "`to_static`": ["static"],
        "Eager": EAGER,
        "`torch.compile`": ["compile"],
    }
    return markdown(
        [
            {"Peak memory of": name}
            | {
                title: megabytes(results.least(name, who, "bytes"))
                for title, who in columns.items()
            }
            for name in results.among(SUITE)
        ]
    )


def _scaling(results):
    titles = "Work", "Time", "Done compiling", "Warm start", "Memory"
    return markdown(
        [
            {"Ten times the": what.lower(), "From": WORKLOADS[names[0]].size}
            | {t: shown(x, "times") for t, x in zip(titles, results.growth(names), strict=True)}
            for what, names in GROWTH.items()
            if all(name in results.rows for name in names)
        ]
    )


def _targets(results):
    def bound(target):
        if math.isfinite(target.least):
            return f"at least {shown(target.least, target.unit)}"
        return f"at most {shown(target.most, target.unit)}"

    rows = [
        {
            "Measure": target.measure,
            "Target": bound(target),
            "Figure": shown(target.figure, target.unit),
            "Verdict": target.verdict,
        }
        for target in targets(results)
    ]
    return markdown(rows) if any(row["Figure"] for row in rows) else ""


def _machine(results):
    machine = results.machine
    rows = (figures for row in results.rows.values() for figures in row.values())
    peaks = [peak for figures in rows for peak in figures.get("peaks", ())]
    text = f"{machine['hardware']}; {machine['software']}."
    text += f" Memory bandwidth is {machine['bandwidth'] / 1e9:,.0f} GB/s."
    if peaks:
        text += f"\nThe multiply-add peak is {2 * statistics.median(peaks) / 1e9:,.0f} GFLOP/s."
    return text


def _errors(results):
    return "\n".join(f"- **Failed:** {error}" for error in results.errors())


SECTIONS = {
    "machine": _machine,
    "speed": _speed,
    "start": _start,
    "memory": _memory,
    "scaling": _scaling,
    "targets": _targets,
    "errors": _errors,
}


def everything(results):
    return "\n\n".join(filter(None, (section(results) for section in SECTIONS.values())))

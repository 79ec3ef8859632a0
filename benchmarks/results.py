"""The figures of one or more runs, as kept in a JSON file, and what follows from them."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field

from benchmarks.workloads import WORKLOADS


@dataclass
class Results:
    """A figure that was not measured is NaN, and so is all that is derived from it."""

    machine: dict
    rows: dict = field(default_factory=dict)
    """For each workload, what `Match.play` gave."""
    imports: dict = field(default_factory=dict)

    @classmethod
    def load(cls, path):
        return cls(**json.loads(path.read_text("utf-8")))

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n", "utf-8")
        draft.replace(path)

    def merge(self, name, row):
        """New figures replace their like. An error and figures never stand together."""
        kept = self.rows.setdefault(name, {})
        for contender, figures in row.items():
            earlier = kept.get(contender, {})
            kept[contender] = figures if "error" in earlier | figures else earlier | figures

    def among(self, names):
        return [name for name in names if name in self.rows]

    def errors(self):
        return [
            f"{name}, {contender}: {figures['error']}"
            for name, row in self.rows.items()
            for contender, figures in row.items()
            if "error" in figures
        ]

    def _of(self, name, contender):
        return self.rows.get(name, {}).get(contender, {})

    def figure(self, name, contender, figure):
        return self._of(name, contender).get(figure, math.nan)

    def least(self, name, contenders, figure):
        figures = (self._of(name, each).get(figure) for each in contenders)
        return min((each for each in figures if each is not None), default=math.nan)

    def _timed(self, name, contenders):
        """The figures of the fastest of them."""
        timed = (self._of(name, each) for each in contenders if "seconds" in self._of(name, each))
        return min(timed, key=lambda figures: statistics.median(figures["seconds"]), default=None)

    def seconds(self, name, *contenders):
        fastest = self._timed(name, contenders)
        return statistics.median(fastest["seconds"]) if fastest else math.nan

    def speedup(self, name, contender, peers):
        """Over the fastest of the peers, and round by round if they took turns with each other."""
        ours, theirs = self._timed(name, [contender]), self._timed(name, peers)
        if ours and theirs and ours["match"] == theirs["match"]:
            rounds = zip(theirs["seconds"], ours["seconds"], strict=True)
            return statistics.median(peer / own for peer, own in rounds)
        return self.seconds(name, *peers) / self.seconds(name, contender)

    def is_patchwork(self, name):
        """Whether its times come from several runs, between which the machine may have drifted."""
        return len({each["match"] for each in self.rows[name].values() if "match" in each}) > 1

    def share(self, name, *contenders):
        """Of the memory's bandwidth where that is the limit, else of the multiply-add peak."""
        workload, seconds = WORKLOADS[name], self.seconds(name, *contenders)
        if workload.bytes:
            return workload.bytes / seconds / self.machine["bandwidth"]
        peaks = (self._timed(name, contenders) or {}).get("peaks")
        return workload.multiply_adds / seconds / statistics.median(peaks) if peaks else math.nan

    def growth(self, names):
        """The work, and then jitloom's time, starts and memory, of a large row over a small one."""

        def figures(name):
            others = (self.figure(name, "jitloom", each) for each in ("settled", "warm", "bytes"))
            return WORKLOADS[name].multiply_adds, self.seconds(name, "jitloom"), *others

        return [large / small for small, large in zip(*map(figures, names), strict=True)]

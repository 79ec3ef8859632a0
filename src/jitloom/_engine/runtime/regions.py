"""Regions: cut a pending graph into pieces that recur, such as the rounds of a Python loop.

Each kind of piece is planned once, so planning does not grow with the trip count, and a new trip
count or pattern of branches plans nothing. Cuts follow from the calls alone, and the choice between
regions and one whole plan from counts of repeats, so every run of a program gives the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import accumulate, count, groupby, pairwise
from typing import Any, TypeAlias

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.pending import PendingGraph
from jitloom._engine.runtime.subgraphs import side_vector
from jitloom._engine.runtime.value import (
    EXPANSION,
    MAX_VIRTUAL_DEPTH,
    TupleItem,
    Value,
    is_held,
    is_virtual,
    reachable,
    worth_storing,
)

MIN_LOOP = 12
"""The calls that a repetition must span to be worth cutting."""
MAX_ROUND = 160
"""A round that recurs is not cut further unless it is longer."""
UNROLL = {1: 8, 2: 4, 3: 4, 4: 2}
"""By the calls in a short round, how many rounds go in one region."""

Tokens: TypeAlias = tuple[int, ...]


def token(value: Value) -> Hashable:
    """Equal for the calls that one place in the program makes in different rounds."""
    call: Any = value.call
    return call.structure, value.site and value.site[1]


class Partition:
    """Regions in execution order. Each reads only leaves and what earlier ones compute."""

    def __init__(self, calls: Sequence[Value], stored: Collection[Value]) -> None:
        anchors, self._items, self._sunk = _classify(calls, stored)
        numbers: dict[Hashable, int] = {}
        tokens = tuple([numbers.setdefault(token(each), len(numbers)) for each in anchors])
        self._position = dict(zip(calls, count())).__getitem__
        ends = accumulate(map(len, _pieces(tokens)), initial=0)
        self._anchors = [anchors[start:end] for start, end in pairwise(ends)]
        self.regions = list(map(self._members, self._anchors))

    def single_ops(self, region: int) -> list[list[Value]]:
        """The smallest regions that do the work of one."""
        return [self._members([anchor]) for anchor in self._anchors[region]]

    def _members(self, anchors: list[Value]) -> list[Value]:
        items, sunk, included = self._items, self._sunk, set()
        members = anchors + [item for each in anchors if each in items for item in items[each]]
        for value in members:
            for arg in value.args:
                if arg in sunk and arg not in included:
                    included.add(arg)
                    members.append(arg)
        members.sort(key=self._position)
        return members


def _classify(
    calls: Sequence[Value], stored: Collection[Value]
) -> tuple[list[Value], dict[Value, list[Value]], set[Value]]:
    """The calls that stay in their place, the outputs of those that have several, and the calls
    that are sunk: computed in each region that reads them, since they are too large to store."""
    sunk: dict[Value, tuple[int, int]] = {}  # the largest array behind it, and how far behind
    items: dict[Value, list[Value]] = {}
    placed, sparse = [], set()
    for value in calls:
        call: Any = value.call
        if type(call) is TupleItem:
            if (whole := value.args[0]) not in sunk:
                items.setdefault(whole, []).append(value)
            elif value in stored:
                placed.append(value)
            else:
                sunk[value] = sunk[whole]
            continue
        footprint = depth = 0
        for arg in value.args:
            size, behind = sunk.get(arg) or (arg.type.size, 0)
            if size > footprint:  # type: ignore[operator]
                footprint = size  # type: ignore[assignment]
            if behind > depth:
                depth = behind
        expands = footprint > 1 and footprint * EXPANSION < value.type.size  # type: ignore[operator]
        if (expands or call.kind == "view") and value not in stored:
            if call.kind == "other" and not call.is_scatter:
                sparse.add(value)
            elif depth < MAX_VIRTUAL_DEPTH:
                sunk[value] = footprint, depth + 1
                continue
        placed.append(value)
    moved = _summands(calls, sparse, sunk) if sparse else set()
    return [each for each in placed if each not in moved], items, moved.union(sunk)


def _summands(calls: Sequence[Value], sparse: set[Value], sunk: Collection[Value]) -> set[Value]:
    """Those that are only added to something, as a slice's gradient is, which is done in place."""
    uses = [(arg, reader) for reader in calls for arg in reader.args if arg in sparse]
    readers = Counter([arg for arg, _ in uses])
    return {
        arg
        for arg, reader in uses
        if readers[arg] == 1 and reader not in sunk and reader.call.kind == "pointwise"  # type: ignore[union-attr]
    }


def _pieces(tokens: Tokens) -> Iterator[Tokens]:
    """Cut before each loop header, and look for other loops in the pieces that are unlike."""
    waiting = [(tokens, False)]
    while waiting:
        piece, is_final = waiting.pop()
        if is_final or (header := _loop_header(piece)) is None:
            yield piece
            continue
        cuts = sorted({0, len(piece), *[n for n, each in enumerate(piece) if each == header]})
        rounds = [piece[start:end] for start, end in pairwise(cuts)]
        seen = Counter(rounds)
        found: list[tuple[Tokens, bool]] = []
        for each, run in groupby(rounds):
            length, is_final = len(list(run)), seen[each] > 1 and len(each) <= MAX_ROUND
            times = UNROLL.get(len(each), length + 1)
            found += [(each * times, True)] * (length // times) if length >= times else []
            found += [(each, is_final)] * (length % times)
        waiting += reversed(found)


def _loop_header(tokens: Tokens) -> int | None:
    """The first call of the trip count that accounts for the most calls."""
    if len(tokens) <= MIN_LOOP:
        return None
    last = dict(zip(tokens, count()))
    first = dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))
    least = 2 if len(tokens) > MAX_ROUND else 3
    by_trips: dict[int, list[int]] = {}
    for each, trips in Counter(tokens).items():
        if trips >= least and last[each] - first[each] >= MIN_LOOP:
            by_trips.setdefault(trips, []).append(each)
    if not by_trips:
        return None
    return by_trips[max(by_trips, key=lambda trips: trips * len(by_trips[trips]))][0]


def first_slice(roots: Sequence[Value], nbytes: int) -> list[Value]:
    """What to compute first so that a plan touches about `nbytes`; nothing if `roots` need less."""
    calls = reachable([root for root in roots if root.call is not None])
    early, touched, total = set[Value](), set[Value](), 0
    for value in calls:
        if early and total > nbytes and type(value.call) is not TupleItem:
            read = [arg for later in calls if later not in early for arg in later.args]
            stored = [x for each in [*read, *roots] if each in early for x in worth_storing(each)]
            if stored:
                return [*dict.fromkeys(stored)]
        early.add(value)
        for each in {value, *value.args} - touched:
            touched.add(each)
            total += 0 if is_virtual(each) else each.type.size * each.type.dtype.itemsize  # type: ignore[assignment]
    return []


MIN_CALLS = 24
"""A smaller graph is always planned whole."""
QUICK_CALLS, SLOW_CALLS, MAX_CALLS = 256, 2048, 16384
"""A loop is planned whole at once, after a few repeats, or after `LONG_RUN`; or else never."""
LONG_RUN = 200
FREE_CHANGES = 2
"""A training loop's first step differs from the others, so two graphs show no change yet."""
STEADY_STREAK = 8
CALLS_PER_ARRAY = 24
"""With fewer for each array that the program holds, repeats are taken for a model's layers."""
LOOP_GAIN, LAYERS_GAIN = 2, 16
"""How many times less planning a new graph's regions must take, for it to start on them."""
FREE_REGIONS, REGION_RUNS = 40, 256
"""A site that keeps showing new regions, as a recursion over trees does, runs each further one as
single ops until that has cost about as much as compiling it."""


class FlushSite:
    """What the flushes at one place in the program have been like."""

    def __init__(self) -> None:
        self.changes = 0
        """How many new graphs there have been since it was last steady."""
        self.newest: tuple[object, list[int]] | None = None
        """The wiring and the sizes of the last new graph."""
        self.first_end = 0
        """Until the second graph, the serial of the first one's last call."""
        self.latest: object = None
        self.streak = 0
        self.recomputed: set[Hashable] = set()
        """The tokens of the values that a later flush had to compute again."""
        self.polymorphic: set[Hashable] = set()
        """The regions that have come in many shapes, and so have one plan for all."""
        self._planned: set[Hashable] = set()
        self._runs: BoundedCache[Hashable, int] = BoundedCache(4096)

    @property
    def is_irregular(self) -> bool:
        return len(self._planned) >= FREE_REGIONS

    def cold_regions(self, regions: Sequence[Hashable]) -> set[Hashable]:
        """Counts a run of each, and gives those that have not earned a plan."""
        planned, found = self._planned, set[Hashable]()
        if planned.issuperset(regions):
            return found
        is_free = not self.is_irregular
        for region, runs in Counter(regions).items():
            if region not in planned:
                total = self._runs.put(region, (self._runs.get(region) or 0) + runs)
                (planned if is_free or total >= REGION_RUNS else found).add(region)
        return found


_SITES: BoundedCache[Site | None, FlushSite] = BoundedCache(1024)
clear_sites = _SITES.clear


class Tiering:
    """Decides at each flush of one graph whether it runs as regions, or has earned a whole plan."""

    def __init__(self, pending: PendingGraph) -> None:
        calls, place = pending.calls, pending.calls[-1].site
        self.site = site = _SITES.get(place) or _SITES.put(place, FlushSite())
        self.earlier_sizes: list[list[int]] = []
        """Of the site's last graph, if that had other layouts only, as a cache has at first."""
        if site.newest is not None and site.newest[0] == pending.wiring:
            self.earlier_sizes, site.newest = [site.newest[1]], None
        else:
            # A second graph that starts with the first's views, as a cache of slices does, is
            # unlike the later ones.
            site.changes += calls[0].serial >= site.first_end
            site.first_end = 0 if site.newest or site.changes > 1 else calls[-1].serial
            site.newest = pending.wiring, side_vector(pending)
        is_loop = len(calls) > CALLS_PER_ARRAY * sum(map(is_held, pending.leaves))
        self._runs, self._identity = 0, object()
        self._is_possible = len(calls) <= MAX_CALLS
        self._is_whole = is_affordable = self._is_possible and site.changes <= FREE_CHANGES
        if is_affordable and len(calls) > QUICK_CALLS:
            self._is_whole = _planning_gain(calls) < (LOOP_GAIN if is_loop else LAYERS_GAIN)
        is_long = len(calls) > SLOW_CALLS and (is_loop or is_affordable)
        self._is_quick = self._is_possible and not is_long

    def is_whole(self) -> bool:
        """Counts a run."""
        site = self.site
        site.streak = site.streak + 1 if site.latest is self._identity else 1
        site.latest = self._identity
        if site.streak >= STEADY_STREAK:
            site.changes = 0
        if not self._is_whole:
            self._runs += 1
            is_steady = self._is_quick and site.streak >= 2 * site.changes
            self._is_whole = is_steady or (self._is_possible and self._runs >= LONG_RUN)
        return self._is_whole


def _planning_gain(calls: Sequence[Value]) -> float:
    distinct = {tuple(map(token, region)) for region in Partition(calls, ()).regions}
    return len(calls) / sum(map(len, distinct))

"""Seeded random programs. Each line is tried on PyTorch as it is written."""

import random
import re

import torch

from fuzzing.program import Case, Scope

EXTENTS = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 19, 32, 33)
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)
"""How PyTorch says that a line does not fit its operands."""
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")


class Writer:
    """A step gives the source of a new value, in which `$` is its operand and `#` a fresh tag.

    Rounding must not be able to move an element across a tie, a threshold or a kink. So steps
    named `exact_` give exact results on exact operands, `sharp_` are only given exact operands,
    and what `rounded_` gives is not exact.
    """

    most_elements = 30_000

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.pick, self.chance = self.draw.choice, lambda p: self.draw.random() < p
        self.is_special = self.chance(0.15)
        self.may_read = self.chance(0.5)
        order = 0 if self.is_special else self.pick([0, 1, 1, 1, 1, 2])
        real = self.pick(["float32"] * 5 + ["float64"])
        self.case = Case((), self.sizes(self.draw, least=1), seed, real, order)
        self.lines, self.held, self.made, self.tags = [], [], 0, 0
        self.scope = Scope(torch, self.case)
        self.inexact = set()
        """The addresses of storages whose elements have been rounded."""

    def sizes(self, draw, least=0):
        return tuple(draw.choice([n for n in EXTENTS if n >= least]) for _ in range(5))

    def write(self):
        steps = [name for name in dir(self) if name.startswith(("exact_", "sharp_", "rounded_"))]
        for _ in range(self.draw.randint(3, 12)):
            name = self.operand()
            if self.chance(0.15):
                self.write_in_place(name)
            elif self.may_read and self.chance(0.35):
                self.read(name)
            else:
                self.apply(self.pick([*steps, "exact_view", "exact_view"]), name)
        dropped = [name for name in self.held[:-1] if self.chance(0.85)]
        lines = (*self.lines, *(f"del {name}" for name in dropped))
        return Case(lines, self.case.sizes, self.case.seed, self.case.real, self.case.order)

    def add(self, line):
        """Whether PyTorch takes the line."""

        def tag(_):
            self.tags += 1
            return str(self.tags)

        line = re.sub("#", tag, line)
        try:
            self.scope.execute([line])
        except REFUSALS:
            return False
        self.lines.append(line)
        return True

    def assign(self, source, is_exact):
        name, self.made = f"t{self.made}", self.made + 1
        if not self.add(f"{name} = {source}"):
            return None
        x = self.scope.names[name]
        if x.numel() > self.most_elements or x.ndim > 5:
            self.lines.pop()
            return None
        if not is_exact or (x.detach().nan_to_num(0, 0, 0).abs() > 512).any():
            self.inexact.add(x.untyped_storage().data_ptr())
        self.held.append(name)
        return name

    def is_exact(self, source):
        tensors = [self.scope.names[name] for name in re.findall(r"\bt\d+", source)]
        return all(x.untyped_storage().data_ptr() not in self.inexact for x in tensors)

    def apply(self, step, name):
        # Whether a factor is exactly zero decides what its product with an infinity is.
        multiplies = step in ("exact_arithmetic", "exact_product", "exact_convolution")
        if (step.startswith("sharp_") or (self.is_special and multiplies)) and not self.is_exact(
            name
        ):
            name = self.assign(self.fresh(f"{name}.shape"), True)
        source = getattr(self, step)(self.scope.names[name]).replace("$", name)
        return self.assign(source, not step.startswith("rounded_") and self.is_exact(source))

    def fresh(self, shape):
        return f"data(#, {shape}, {'special' if self.is_special else 'grid'!r})"

    def size(self):
        return f"n[{self.draw.randrange(5)}]"

    def operand(self):
        if self.held and self.chance(0.9):
            return self.pick(self.held[-2:] if self.chance(0.75) else self.held)
        shape = ", ".join(self.size() for _ in range(self.pick([1, 2, 2, 3, 3, 4])))
        return self.assign(self.fresh(f"[{shape}]") + " + 0", True) or self.operand()

    def axis(self, x):
        return self.draw.randrange(max(x.ndim, 1))

    def partner(self, x):
        alike = [name for name in self.held if self.scope.names[name].shape == x.shape]
        if self.chance(0.4):
            return self.pick(alike)
        extents = [self.pick([f"$.shape[{axis}]"] * 2 + ["1"]) for axis in range(x.ndim)]
        return self.fresh(f"[{', '.join(extents[self.pick([0, self.axis(x)]) :])}]")

    def write_in_place(self, name):
        x = self.scope.names[name]
        other, before = f"({self.partner(x)} + 0)", ":, " * self.axis(x)
        line = self.pick(
            [
                f"$.add_({other})",
                f"$.copy_({other})",
                "$.mul_(0.5)",
                "$.neg_()",
                f"$[{before}0] = 2",
                f"$[{before}1::2] += 1",
                f"$[{before}1:] = $[{before}:-1] + 0",
                f"$[{before}-1] = {self.fresh(f'$[{before}0].shape')}",
                f"$[{self.fresh('$.shape')} > 0] = -1",
            ]
        ).replace("$", name)
        if self.add(line) and not self.is_exact(line):
            self.inexact.add(x.untyped_storage().data_ptr())

    def read(self, name):
        """Flush, share memory, copy, or meet an error and go on."""
        steps = self.peek, self.borrow, self.lend, self.copy, self.fail
        self.pick([*steps, self.write_behind, self.write_behind])(name)

    def peek(self, name):
        self.add(f"peek({name})")

    def borrow(self, name):
        array = f"a{len(self.lines)}"
        if self.add(f"{array} = array(#, {name}.shape, 'grid')"):
            for _ in range(self.pick([1, 2])):
                part = self.pick(["", "", ".T", "[..., ::2]"])
                self.assign(f"torch.from_numpy({array}{part})", True)
            if self.chance(0.3):
                self.add(f"del {array}")

    def lend(self, name):
        if self.chance(0.3):
            self.assign(f"{name}.detach().view(torch.uint8).view(real)", self.is_exact(name))
        elif self.chance(0.2):
            self.add(f"{name}.data_ptr()")
        else:
            self.add(f"a{len(self.lines)} = {name}.detach().numpy()")

    def write_behind(self, name):
        """A write that autograd does not count."""
        arrays = [known for known in self.scope.names if re.fullmatch(r"a\d+", known)]
        if self.chance(0.3):
            self.add(f"{name}.{self.pick(['data', 'detach().numpy()'])}[..., ::2] += 1")
        elif arrays and self.chance(0.7):
            self.add(
                self.pick(["$[..., ::2] += 1", "$[..., ::2] += 1", "del $"]).replace(
                    "$", self.pick(arrays)
                )
            )
        else:
            self.add(f"poke({name}, 3)")

    def copy(self, name):
        names, copies = [name, self.pick(self.held)], f"c{len(self.lines)}"
        how = self.pick(["deepcopy", "pickle", "save"])
        if self.add(f"{copies} = copied({how!r}, {', '.join(names)})"):
            for position, each in enumerate(names):
                self.assign(f"{copies}[{position}]", self.is_exact(each))
            self.add(f"del {copies}")

    def fail(self, name):
        write = self.pick(
            [
                "x.__setitem__(i, 5)",
                "x.index_fill_(0, i, 5)",
                "x.add_(x[i].sum()).mul_(2)",
                "x[None].copy_(x[i] + 1)",
            ]
        )
        self.add(f"refused({name}, lambda x, i: {write}, is_pending={self.chance(0.7)})")

    def exact_view(self, x):
        axis, other = self.axis(x), self.axis(x)
        before, start, step = ":, " * axis, self.draw.randint(0, 2), self.pick([1, 1, 2, 3])
        return "$" + self.pick(
            [
                f"[{before}{start}::{step}]",
                f"[{before}:{self.size()}]",
                f"[{before}-1]",
                f"[{before}None]",
                f".permute({self.draw.sample(range(x.ndim), x.ndim)})",
                f".transpose({axis}, {other})",
                f".flatten({axis}, -1)",
                ".reshape($.shape[::-1])",
                f".unflatten({axis}, (-1, {self.pick([2, 3, 4])}))",
                ".detach()",
                ".contiguous()",
                f".diagonal({start - 1}, {axis}, {other})",
                f".unfold({axis}, {start + 1}, {step}).clone()",
                f"[None].expand({self.size()}, *$.shape).clone()",
            ]
        )

    def exact_rearrangement(self, x):
        axis, shift = self.axis(x), self.draw.randint(-2, 3)
        return self.pick(
            [
                f"$.flip({axis})",
                f"$.roll({self.size()}, {axis})",
                f"$.tril({shift})",
                f"torch.cat([$, {self.fresh('$.shape')}, $], {axis})",
                f"torch.stack([$, -$], {axis})",
                f"$.repeat_interleave(2, {axis})",
                f"F.pad($, [{shift}, {self.size()}], value={self.pick([0, 0, 1.5])})",
            ]
        )

    def exact_lookup(self, x):
        axis, count = self.axis(x), self.size()
        rows = f"{axis}, data(#, [{count}], $.shape[{axis}])"
        each = f"{axis}, data(#, $.shape, $.shape[{axis}])"
        return self.pick(
            [
                f"$.index_select({rows})",
                f"$.gather({each})",
                f"$.scatter_add({each}, {self.fresh('$.shape')})",
                f"$.index_add({axis}, data(#, [$.shape[{axis}]], $.shape[{axis}]), $)",
            ]
        )

    def exact_arithmetic(self, x):
        other = self.partner(x)
        return self.pick(
            [
                f"$ + {other}",
                f"{other} - $",
                f"$ * {other}",
                "$ * 0.5 + 1",
                "-$",
                f"torch.where({self.fresh('$.shape')} > 0, $, {other})",
            ]
        )

    def axes(self, x):
        return f"{sorted({self.axis(x), self.axis(x)})}, keepdim={self.chance(0.5)}"

    def exact_sum(self, x):
        return self.pick([f"$.sum({self.axes(x)})"] * 3 + [f"$.cumsum({self.axis(x)})", "$.sum()"])

    def exact_product(self, x):
        columns = self.size()
        return self.pick(
            [
                f"$ @ {self.fresh(f'[$.shape[-1], {columns}]')}",
                "$ @ $.mT",
                "$.mT @ $",
                f"{self.fresh(f'[*$.shape[:-2], {columns}, $.shape[-2]]')} @ $",
                f"F.linear($, {self.fresh(f'[{columns}, $.shape[-1]]')}, "
                f"{self.fresh(f'[{columns}]')})",
                f"($[..., None] * {self.fresh(f'[$.shape[-1], {columns}]')}).sum(-2)",
            ]
        )

    def exact_convolution(self, x):
        number, rank = self.draw.randint, min(max(x.ndim - 2, 1), 3)
        taps, is_transposed = [number(1, 4) for _ in range(rank)], self.chance(0.25)
        padding = number(0, (min(taps) - 1) // 2 if is_transposed else 2)
        groups = self.pick(["1", "1", "2", "$.shape[1]"])
        settings = f"stride={number(1, 3)}, padding={padding}, dilation={number(1, 2)}"
        # With no channels, PyTorch gives a shape of its own, so it is made to refuse them.
        if is_transposed:
            weight = f"data(#, [$.shape[1] or 1, {self.size()}, *{taps}], 'grid')"
            return f"F.conv_transpose{rank}d($, {weight}, {settings}, groups={groups})"
        weight = (
            f"data(#, [{groups} * {self.size()}, $.shape[1] // {groups} or 1, *{taps}], 'grid')"
        )
        return f"F.conv{rank}d($, {weight}, {settings}, groups={groups})"

    def sharp_choice(self, x):
        other, axis = self.partner(x), self.axis(x)
        other = other if self.is_exact(other) else "-$"
        return self.pick(
            [
                "$.relu()",
                "$.abs()",
                "$.clamp(-1, 0.75)",
                "$.floor()",
                "$.round()",
                "$.sign()",
                f"torch.maximum($, {other})",
                f"($ <= {other}).to(real)",
                "$.isnan().to(real)",
                f"$.amax({self.axes(x)})",
                f"$.min({axis}).values",
                f"$.argmax({axis}).to(real)",
                f"$.sort(dim={axis}, stable=True).values",
                f"($ > 0).any({axis}).to(real)",
                f"F.max_pool2d($, {self.pick([2, 3])}, {self.pick([1, 2])}, 1)",
                "$.nan_to_num(1, 2, -2)",
            ]
        )

    def sharp_dtype(self, x):
        first, second = (f"torch.{self.pick(INTEGERS)}" for _ in range(2))
        a = f"($.nan_to_num(0, 0, 0) * 30).long().to({first})"
        b = f"(data(#, $.shape, 7) * 2 - 5).to({second})"
        half = f"$.detach().to(torch.{self.pick(['half', 'bfloat16'])})"
        whole = self.pick(
            [
                *(f"{a} {op} {b}" for op in ("+", "*", "//", "%", "&", "^", "<")),
                f"{a} >> 2",
                f"~{a}",
                f"{a}.abs()",
                f"{a}.sum({self.axis(x)})",
                f"{a}.amin({self.axis(x)})",
            ]
        )
        return self.pick(
            [f"(({whole}).long() % 61).to(real)"] * 3
            + [
                f"({half} * 1.25 + {half}).to(real)",
                "($.double() * 3).to(real)",
            ]
        )

    def rounded_function(self, x):
        return self.pick(
            [
                "$.tanh()",
                "$.sigmoid()",
                "$.erf()",
                "F.gelu($)",
                "F.silu($)",
                "F.softplus($.tanh())",
                "($ * $ + 1).log()",
                "($ * $).log1p()",
                "($ * $ + 1).rsqrt()",
                "$.tanh().exp()",
                "$.tanh().expm1()",
                "$.tanh().mul(4).sin()",
                "$.tanh().mul(4).cos()",
                "($ * $ + 1) ** -0.3",
                f"{self.partner(x)} / ($ * $ + 1)",
            ]
        )

    def rounded_reduction(self, x):
        axis, last = self.axis(x), "$.shape[-1:]"
        return self.pick(
            [
                f"$.mean({self.axes(x)})",
                f"$.var({self.axes(x)}, correction=0)",
                f"$.softmax({axis})",
                f"$.log_softmax({axis})",
                f"$.logsumexp({axis})",
                f"($.tanh() * 0.1 + 1).prod({axis})",
                f"$ - $.mean({axis}, keepdim=True)",
                f"F.layer_norm($, {last}, data(#, {last}), data(#, {last}), 0.1)",
                "F.batch_norm($, None, None, data(#, $.shape[1:2]), training=True, eps=0.1)",
                f"F.avg_pool2d($, 3, {self.pick([1, 2])}, 1, ceil_mode={self.chance(0.5)})",
            ]
        )


class UnreadWriter(Writer):
    """Programs that read no value on their way, as a function for `to_static` should."""

    def read(self, name):
        self.write_in_place(name)


class LargeWriter(Writer):
    """Contractions and reductions that cross the edges of tiles, blocks and parts."""

    most_elements = 1 << 20

    def sizes(self, draw, least=0):
        image = draw.randint(1, 4), draw.randint(24, 130), draw.randint(5, 26), draw.randint(5, 26)
        rows, columns = (draw.choice([1, 5, 16, 64, draw.randint(2, 400)]) for _ in range(2))
        return *image, rows, columns, draw.choice([8, 40, 256, 4096, draw.randint(100, 2500)])

    def write(self):
        self.is_special = False
        narrow = f"[n[0], {self.pick([3, 8, 16, 24, 32, 48])}, 2 * n[2] + 5, 2 * n[3]]"
        start, steps = self.pick(
            [
                ("n[:4]", [self.wide_convolution, self.wide_convolution, self.over_rows]),
                (narrow, [self.narrow_convolution, self.narrow_convolution, self.padded_pooling]),
                ("[n[4], n[6]]", [self.matrix_product, self.recurrence, self.over_rows]),
                ("[n[6], n[5]]", [self.matrix_product, self.recurrence, self.over_rows]),
            ]
        )
        name = self.assign(f"data(#, {start})", False)
        for _ in range(self.draw.randint(1, 3)):
            if name is None:
                return self.write()
            name = self.assign(self.pick(steps)().replace("$", name), False) or name
            if self.chance(0.5):
                name = self.apply(self.pick(["rounded_function", "exact_arithmetic"]), name) or name
        lines = (*self.lines, *(f"del {name}" for name in self.held[:-1]))
        return Case(lines, self.case.sizes, self.case.seed, self.case.real, self.chance(0.7) * 1)

    def wide_convolution(self):
        taps, filters = self.pick([1, 3, 3, 3, 3, 5]), self.draw.randint(24, 130)
        weight = f"data(#, [{filters}, $.shape[1], {taps}, {taps}])"
        settings = f"stride={self.pick([1, 1, 1, 2])}, padding={self.pick([0, 1, 1, 1, 2])}"
        return f"F.conv2d($, {weight}, data(#, [{filters}]), {settings}) / {8 * taps}"

    def narrow_convolution(self):
        """Pointwise, depthwise or in groups, and at times transposed: the work of loop nests."""
        taps, filters = self.pick([1, 1, 2, 3, 3, 5]), self.pick([1, 8, 16, 24, 40, 96])
        groups = self.pick(["1", "1", "$.shape[1]", "$.shape[1]", "max($.shape[1] // 8, 1)"])
        filters = filters if groups == "1" else self.pick([1, 1, 2, 8])
        settings = f"stride={self.pick([1, 1, 2])}, padding={self.pick([0, taps // 2])}"
        name, outer = self.pick(
            [
                *[("conv2d", f"{filters} * {groups}, $.shape[1] // {groups}")] * 3,
                ("conv_transpose2d", f"$.shape[1], {filters}"),
            ]
        )
        weight = f"data(#, [{outer}, {taps}, {taps}])"
        return f"F.{name}($, {weight}, {settings}, groups={groups}) / {3 * taps}"

    def padded_pooling(self):
        return f"F.avg_pool2d($, 3, {self.pick([1, 2])}, 1)"

    def matrix_product(self):
        extent = f"n[{self.draw.randint(4, 5)}]"
        return self.pick(
            [
                f"$ @ data(#, [$.shape[1], {extent}]) / $.shape[1] ** 0.5",
                f"F.linear($, data(#, [{extent}, $.shape[1]])) / $.shape[1] ** 0.5",
                f"$.T @ data(#, [$.shape[0], {extent}]) / $.shape[0] ** 0.5",
                "($[:70, None] - data(#, [40, $.shape[1]])).square().mean(2)",
            ]
        )

    def recurrence(self):
        """The gradient of its weight is a sum of shallow products."""
        steps = self.draw.randint(2, 9)
        each = (
            f"(F.linear($[k::{steps}][:6], w) / $.shape[1] ** 0.5).tanh() for k in range({steps})"
        )
        return f"torch.cat([y for w in [data(#, [n[1], $.shape[1]])] for y in [{each}]])"

    def over_rows(self):
        x = self.scope.names[self.held[-1]]
        axis = self.axis(x)
        return self.pick(
            [
                f"$.softmax({axis}) * $.shape[{axis}]",
                f"$ * $.tanh().mean({axis}, keepdim=True)",
                "F.layer_norm($.tanh(), $.shape[-1:], eps=0.1)",
                f"$.log_softmax({axis})",
                "F.batch_norm($, None, None, training=True, eps=0.1)",
                "$ - $.square().mean()",
                "$.mT.contiguous().mT + $",
            ]
        )


def cases(seed, count, writer=Writer):
    """One program at `count` draws of its sizes and data. PyTorch may refuse all but the first."""
    written = writer(seed)
    first = written.write()
    yield first
    draw, sizes = random.Random(f"sizes {seed}"), first.sizes
    for number in range(1, count):
        # Sizes of 0 and 1 have plans of their own, so most draws leave them be.
        others = written.sizes(draw, least=0 if number % 8 == 3 else 2)
        sizes = tuple(
            b if a > 1 and draw.random() < 0.6 else a
            for a, b in zip(first.sizes, others, strict=True)
        )
        yield Case(first.lines, sizes, seed * 1000 + number, first.real, first.order)

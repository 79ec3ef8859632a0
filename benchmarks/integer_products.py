"""Products of integers, each as a share of the processor's limit, which is measured in turn."""

import timeit
from functools import partial

import jitloom as jt
from benchmarks import machine, tables

SIDE, ROUNDS = 2048, 10


def seconds(compute):
    return min(timeit.repeat(lambda: compute().sync(), number=1, repeat=3))


def large_products():
    a, b = (jt.randint(-128, 128, (SIDE, SIDE)).int8().sync() for _ in range(2))
    yield "int8 x int8", lambda: a.int32() @ b.int32()
    yield "int8 x int8, transposed", lambda: a.int32() @ b.int32().t()
    for scheme in "int8", "int4":
        layer = jt.quantize(jt.nn.Linear(SIDE, SIDE), scheme)
        yield f"A layer in {scheme}, with its rounding", partial(layer, jt.randn(SIDE, SIDE).sync())


def one_row_products():
    """Each with the bytes that it reads, which are far more than the caches hold."""
    x = jt.randn(1, SIDE).sync()
    for scheme in "int8", "int4":
        layer = jt.quantize(jt.nn.Linear(SIDE, 48 * SIDE), scheme)
        nbytes = layer.weight_codes.numel() + 2 * layer.weight_scales.numel()
        yield f"One row in {scheme}", partial(layer, x), nbytes
        yield f"One row in {scheme}, weight only", partial(x.matmul, layer.weight.t()), nbytes


def row(name, rate, limit, unit):
    share = f"{rate / limit:.0%}" if limit else ""
    return {"Product": name, "Rate": f"{rate / 1e9:,.0f} G {unit} a second", "Of the limit": share}


@jt.no_grad()
def main():
    rows = []
    for name, compute in large_products():
        rounds = [(seconds(compute), machine.byte_multiply_add_peak() or 0) for _ in range(ROUNDS)]
        times, peaks = zip(*rounds, strict=True)
        rows.append(row(name, 2 * SIDE**3 / min(times), 2 * max(peaks), "operations"))
    bandwidth = machine.read_bandwidth()
    for name, compute, nbytes in one_row_products():
        rate = nbytes / min(seconds(compute) for _ in range(ROUNDS))
        rows.append(row(name, rate, bandwidth, "bytes"))
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()

"""16-bit and integer products, each as a share of the processor's limit, measured in turn."""

import timeit
from functools import partial

import jitloom as jt
from benchmarks import machine, tables

SIDE, ROUNDS = 2048, 10


def seconds(compute):
    return min(timeit.repeat(lambda: compute().sync(), number=1, repeat=3))


def bfloat16_products():
    a, b = (jt.randn(SIDE, SIDE).bfloat16().sync() for _ in range(2))
    yield "bfloat16 x bfloat16", lambda: a @ b
    yield "A layer in bfloat16", partial(jt.nn.Linear(SIDE, SIDE).bfloat16(), a)


def integer_products():
    a, b = (jt.randint(-128, 128, (SIDE, SIDE)).int8().sync() for _ in range(2))
    yield "int8 x int8", lambda: a.int32() @ b.int32()
    yield "int8 x int8, transposed", lambda: a.int32() @ b.int32().t()
    for scheme in "int8", "int4":
        layer = jt.quantize(jt.nn.Linear(SIDE, SIDE), scheme)
        yield f"A layer in {scheme}, with its rounding", partial(layer, jt.randn(SIDE, SIDE).sync())


def one_row_products():
    """Each with the bytes that it reads, which are far more than the caches hold."""
    x = jt.randn(1, SIDE).sync()
    for dtype in "bfloat16", "float16":
        weight = jt.randn(24 * SIDE, SIDE).cast(dtype).sync()
        yield f"One row in {dtype}", partial(jt.nn.linear, x.cast(dtype), weight), weight.nbytes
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
    for products, instruction in (bfloat16_products, "vdpbf16ps"), (integer_products, "vpdpbusd"):
        peak = partial(machine.dot_product_peak, instruction)
        for name, compute in products():
            rounds = [(seconds(compute), peak() or 0) for _ in range(ROUNDS)]
            times, peaks = zip(*rounds, strict=True)
            rows.append(row(name, 2 * SIDE**3 / min(times), 2 * max(peaks), "operations"))
    bandwidth = machine.read_bandwidth()
    for name, compute, nbytes in one_row_products():
        rate = nbytes / min(seconds(compute) for _ in range(ROUNDS))
        rows.append(row(name, rate, bandwidth, "bytes"))
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()

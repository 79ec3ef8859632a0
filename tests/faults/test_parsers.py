"""Our parsers give the right answer or their own error, whatever they are fed."""

import contextlib
import gzip
import random
import signal

import numpy as np
import pytest
from data_files import idx
from fuzzing.mutation import ROUNDS, mutated

import jitloom as jt
from jitloom._data.mnist import read_idx
from jitloom._jittor.custom.cuda import split
from jitloom._jittor.custom.preprocessor import Macros


@pytest.fixture(autouse=True)
def _no_hang():
    previous = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("a parser hangs"))
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


def draws(count=ROUNDS):
    for seed in range(count):
        signal.setitimer(signal.ITIMER_VIRTUAL, 20)
        yield random.Random(seed)


def quotient(a, b):
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


LEVELS = (
    {"||": np.logical_or},
    {"&&": np.logical_and},
    {"|": np.bitwise_or},
    {"^": np.bitwise_xor},
    {"&": np.bitwise_and},
    {"==": np.equal, "!=": np.not_equal},
    {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    {"<<": np.left_shift, ">>": np.right_shift},
    {"+": np.add, "-": np.subtract},
    {"*": np.multiply, "/": quotient, "%": lambda a, b: a - quotient(a, b) * b},
)
"""C's binary operators, from the loosest to the tightest."""
UNARY = {"-": np.negative, "~": np.invert, "!": np.logical_not, "abs": np.abs}


def expression(draw, names, depth, least=0):
    """A string with no more brackets than its place needs, and its value."""
    kind = draw.random()
    if depth == 0 or kind < 0.1:
        number = draw.randint(0, 9)
        return draw.choice([(str(number), np.int64(number)), *names.items()])
    if kind < 0.2:
        op, (text, value) = draw.choice(list(UNARY)), expression(draw, names, depth - 1)
        return f"{op}({text})", np.int64(UNARY[op](value))
    if kind < 0.35:
        (a, x), (b, y), (c, z) = (expression(draw, names, depth - 1) for _ in range(3))
        return draw.choice(
            [
                (f"({a} ? {b} : {c})", np.where(x, y, z)),
                (f"min({a}, {b})", np.minimum(x, y)),
                (f"max({a},{b})", np.maximum(x, y)),
            ]
        )
    level = draw.choice([*range(len(LEVELS)), 8, 8, 8, 9, 9, 9, 9, 9, 9])
    op, function = draw.choice(list(LEVELS[level].items()))
    a, x = expression(draw, names, depth - 1, level)
    b, y = expression(draw, names, depth - 1, level + 1)
    if op in ("<<", ">>") or (op in "/%" and not np.all(y)):
        b = str(y := draw.randint(1, 4))
    text = f"{a} {op} {b}"
    return text if level >= least else f"({text})", np.int64(function(x, y))


def test_index_strings_mean_what_they_do_in_c(device):
    """Each is gathered through and scattered through, at sizes that become symbols."""
    results, expected = [], []
    for number, draw in enumerate(draws(ROUNDS // 10)):
        state = draw.getstate()
        for rows, columns in [(7, 9), (5, 12), (11, 3)][: 1 if number % 3 else 3]:
            draw.setstate(state)
            i0, i1 = np.indices((rows, columns))
            text, value = expression(draw, {"i0": i0, "i1": i1}, depth=3)
            text, value = f"({text}) + 30", np.broadcast_to(value + 30, i0.shape)
            inside = (value >= 0) & (value < 64)
            results.append((text, jt.index([64], 0).reindex(i0.shape, [text], -1)))
            results.append((text, jt.ones(i0.shape, "int32").reindex_reduce("add", [64], [text])))
            expected += np.where(inside, value, -1), np.bincount(value[inside], minlength=64)
    jt.sync([y for _, y in results])
    for (text, y), want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(y.numpy(), want, err_msg=text)


INDEX_PIECES = [
    *"()?:,+-*/%<>!~&|^@ \n\0;\"'\\#²٣é",
    "i0",
    "i9",
    "xshape0",
    "@e0(",
    "@e1(i0)",
    "min(",
    "<<",
    "9" * 18,
    f"*{'9' * 18}*5",
    "<<62",
    "max(",
    "0x1",
    "1e3",
    "010",
    "/*",
    "@e" + "9" * 5000 + "(0)",
    "*i1",
]


def test_a_mutated_index_string_is_refused_or_stays_in_bounds(device):
    x, table, accepted = jt.array([1, 2, 3, 4, 5]), jt.array([4, 0, 9]), []
    for draw in draws(3 * ROUNDS):
        text, _ = expression(draw, dict.fromkeys(["i0", "i1", "@e0(i1)"], np.int64(1)), depth=2)
        text = mutated(text, INDEX_PIECES, draw)
        with contextlib.suppress(jt.IndexSyntaxError):
            accepted.append((text, x.reindex([4, 3], [text], extras=[table])))
    assert 0 < len(accepted) < 3 * ROUNDS
    accepted.sort(key=lambda pair: -pair[0].count("9"))
    jt.sync([y for _, y in accepted[: ROUNDS // 10]])
    for text, y in accepted[: ROUNDS // 10]:
        assert set(y.numpy().ravel()) <= {0, 1, 2, 3, 4, 5}, text


def test_no_text_of_the_user_reaches_generated_source(device):
    def mistrusted_function(x):
        return x.reindex([3], ["xshape0  -  1  -  i0"]) * 2

    code = mistrusted_function.__code__.replace(co_filename='*/ mistrusted"\n.py')
    mistrusted_function.__code__ = code
    y = mistrusted_function(jt.array([1.0, 2.0, 3.0]).name("mistrusted")).name("mistrusted")
    source = "".join(kernel.source for kernel in jt.explain(y).kernels)
    assert not any(word in source for word in ("mistrusted", "xshape0", "  -  "))
    assert y.tolist() == [6, 4, 2]


MACRO_TEXTS = [
    "@alias(x, in0) for (int i = 0; i < x_shape0; i++) @out(i) = @x(i, 0) * @{in0_dim + 1};",
    '@for(k, 0, 4, 2, @if(k > 1, a@k@@b, "@k") /* @no */\n @out0(@k) += 1;) // @neither',
    "@define(T, @in0_type) @if(@strcmp(@T, float32) == 0, @expand_macro(F, @is_def(T), 2))",
    "@for(a, 0, 2, @for(b, 0, 2, @for(c, 0, 2, @in0(@a, @b + @c))))",
]
CUDA_TEXT = """namespace own { template <class T> __device__ T twice(T x) { return 2 * x; }
struct Pair { int a, b; }; }
__global__ static void kernel(float *out, int n = 3) { out[0] = own::twice(n); }
kernel<<<dim3(1, 2), 32>>>(out0_p, 3);"""
MACRO_PIECES = [
    *"@(){}[]<>,;\"'\\\n#²",
    "@if(1,",
    "@for(i,0,999,",
    "@{",
    "@@",
    "/*",
    "//",
    'R"(',
    "999",
    "-",
    "9" * 18,
    "*" + "9" * 18,
    "9" * 5000,
    "@define(i,@i@i)",
    "@alias(",
    "<<<",
    ">>>",
    "__global__",
]


@pytest.mark.parametrize("original", [*MACRO_TEXTS, CUDA_TEXT], ids=range(5))
def test_a_mutated_body_is_expanded_or_refused(original):
    def read(text):
        macros = Macros({"in0_dim": "2", "in0_type": "float32"}, {"in0": 2, "out0": 1})
        macros.aliases["out"] = "out0"
        expanded = macros.expand(text, "cuda_src")
        split("", expanded, []) if original is CUDA_TEXT else None
        return expanded

    assert read(original)
    refusals = []
    for draw in draws():
        try:
            read(mutated(original, MACRO_PIECES, draw))
        except jt.CompileError as error:
            refusals.append(str(error))
    assert refusals
    assert all(refusal.startswith("cuda_src:") for refusal in refusals)


@pytest.mark.parametrize(
    "text",
    [
        "@for(a, 0, 999, @for(b, 0, 999, @for(c, 0, 999, x)))",
        f"@for(a, 0, {'9' * 18} * 99, x)",
        "@define(x, xx) @for(a, 0, 99, @define(x, @x@x))",
        "@if(1, " * 400 + ")" * 400,
    ],
    ids=["nested loops", "one loop", "doubling", "depth"],
)
def test_macros_that_would_never_end_are_refused(text):
    with pytest.raises(jt.CompileError, match="cpu_src:1: error"):
        Macros({}).expand(text, "cpu_src")


@pytest.mark.parametrize("where", ["plain", "inside gzip", "around gzip"])
def test_a_mutated_idx_file_is_read_or_refused(where, tmp_path):
    path, refusals = tmp_path / "images", []
    original = idx(np.arange(12, dtype=np.uint8).reshape(2, 3, 2))
    pieces = [bytes([n]) for n in (0, 1, 8, 0x0E, 0x1F, 0x41, 0x80, 0xFF)] + [b"\xff" * 4]
    for draw in draws():
        content = gzip.compress(original) if where == "around gzip" else original
        content = mutated(content, pieces, draw)
        path.write_bytes(gzip.compress(content) if where == "inside gzip" else content)
        try:
            array = read_idx(path)
        except ValueError as error:
            refusals.append(str(error))
        else:
            whole = original if where == "around gzip" else content
            assert array.nbytes == len(whole) - 4 - 4 * array.ndim
    assert refusals
    assert all(str(path) in refusal for refusal in refusals)


def test_a_kernel_with_a_very_long_head_is_read_in_good_time():
    text = f'#line 1 "cuda_src"\n__global__ void {"9" * 50_000} {" " * 50_000} kernel(int n) {{}}'
    for _ in draws(1):
        assert '::kernel"' in split("", text, []).host_header

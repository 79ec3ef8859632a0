"""The pass driver: each optional pass can be skipped, and passes can be timed and printed."""

import re

import numpy as np
import pytest
from processes import run
from random_programs import compare_with_reference

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu import launch, plan_cache
from jitloom._engine.compiler.pipeline import PASSES
from jitloom._engine.compiler.target import SimtTarget
from jitloom._engine.runtime.flush import clear_plans

OPTIONAL = list(dict.fromkeys(each.name for each in PASSES if each.if_skipped))


def normal(*shape):
    return jt.array(np.random.default_rng(shape).standard_normal(shape, np.float32))


def sum_of_sums():
    return (normal(8, 1, 6, 10) * normal(1, 9, 6, 10)).sum(3).sum(2)


def gradient_of_slices():
    x = normal(20, 16)
    return jt.grad(x[2].sqr().sum() + x[5].exp().sum(), x)


def sum_of_small_products():
    return normal(24, 4) @ normal(4, 24) + normal(24, 4).sin() @ normal(4, 24).cos()


def custom_convolution():
    space = [1, 16, 8, 8, 8, 3, 3]
    windows = normal(1, 8, 8, 8).reindex(space, ["i0", "i2", "i3-1+i5", "i4-1+i6"])
    return (windows - normal(16, 8, 3, 3).broadcast(space, [0, 3, 4])).abs().sum([2, 5, 6])


def depthwise():
    x = normal(8, 29, 29, 32).permute(0, 3, 1, 2)
    return nn.conv2d(x, normal(32, 1, 3, 3), padding=1, groups=32)


def gradient_of_unbind():
    x, seeds = normal(3, 64, 160), [normal(64, 160) * n for n in (1, 2, 3)]
    jt.sync(seeds)
    return jt.grad(sum((x[n] * seed).sum() for n, seed in enumerate(seeds)), x)


def update_of_rows():
    table = normal(200, 8).sync()
    return table - jt.grad(table[jt.array([3, 9, 3])].sqr(), table) * 0.1


NEEDING = {
    "batch_matvecs": lambda: normal(3, 2, 130) @ normal(3, 130, 16),
    "append_in_place": lambda: jt.concat([normal(4, 5, 16).sync(), normal(4, 1, 16)], 1),
    "sparse_updates": update_of_rows,
    "fuse_attention": lambda: nn.softmax(normal(20, 8) @ normal(8, 30), 1) @ normal(30, 8),
    "merge_sums": sum_of_sums,
    "accumulate_in_place": gradient_of_slices,
    "select_quantized": lambda: normal(3, 32) @ (normal(32, 40) * 9).int8().sync().float32(),
    "select_library_calls": lambda: normal(20, 30) @ normal(30, 40),
    "merge_gemms": sum_of_small_products,
    "prepack": lambda: normal(800, 100) @ normal(100, 70),
    "partial_sort": lambda: jt.topk(normal(3, 90), 4)[0],
    "pad_windows": custom_convolution,
    "fuse": lambda: nn.softmax(normal(5, 70), 1),
    "split_loops": lambda: normal(6, 20).transpose().reshape(-1) + normal(120),
    "reorder_loops": lambda: normal(6, 4, 20) + normal(4, 6, 40)[..., :20].permute(1, 0, 2),
    "expand_operands": lambda: normal(100, 100, 3) + normal(3),
    "merge_loops": lambda: normal(5, 7) * 2,
    "flatten_loops": lambda: normal(3000, 3, 3) @ normal(3000, 3, 3).sin(),
    "vectorize": lambda: normal(3, 70).exp().sum(1),
    "transpose_operands": lambda: (normal(300, 1, 3) - normal(1, 400, 3)).sqr().sum(2).min(1),
    "skip_unused_loads": gradient_of_unbind,
    "tile_loops": lambda: (
        nn.pad(normal(64, 94), (1, 1)).transpose() + nn.pad(normal(96, 62), (1, 1))
    ),
    "transpose_tiles": lambda: normal(64, 96).transpose() + normal(96, 64),
    "block_registers": lambda: normal(16, 4096) @ normal(4096),
    "cache_subexpressions": lambda: nn.softmax(normal(5, 70), 1),
    "peel_loops": depthwise,
    "unroll": depthwise,
    "prefetch": lambda: nn.softmax(normal(256, 1024), 1),
}
"""For each optional pass, a program whose plan it changes."""
NEEDING_ON_GPU = {
    "block_registers": lambda: (normal(1024, 1, 5) - normal(1, 512, 5)).abs().sum(2),
    "unroll": lambda: normal(3, 5000).sum(1),
}


def check_skipping(name, program):
    def planned():
        report = jt.explain(program())
        return [(kernel.source, kernel.library_call) for kernel in report.kernels]

    with jt.flag_scope(device="reference"):
        expected = program().numpy()
    usual = planned()
    with jt.flag_scope(exclude_pass=name):
        assert planned() != usual
        np.testing.assert_allclose(program().numpy(), expected, rtol=1e-4, atol=1e-4)
    assert planned() == usual


@pytest.fixture(autouse=True)
def _static_sizes():
    clear_plans()


@pytest.mark.parametrize("name", OPTIONAL)
def test_results_are_right_without_an_optional_pass(name):
    check_skipping(name, NEEDING[name])


@pytest.mark.parametrize(
    "name", [p.name for p in PASSES if p.if_skipped and p.applies_to is SimtTarget]
)
def test_results_are_right_without_an_optional_pass_on_a_gpu(name, emulated_gpu):
    check_skipping(name, NEEDING_ON_GPU[name])


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_with_many_passes_skipped(seed, device, rng):
    skipped = rng.choice(OPTIONAL, len(OPTIONAL) // 2, replace=False) if seed else OPTIONAL
    with jt.flag_scope(exclude_pass=",".join(skipped)):
        compare_with_reference(device, seed)


def test_each_pass_is_timed(capsys):
    with jt.flag_scope(debug_passes="time"):
        jt.explain(normal(5, 7).exp())
    timed = re.findall(r"(?m)^ *\d+\.\d+ ms  (\w+)$", capsys.readouterr().err)
    assert timed == [each.name for each in PASSES if each.applies_to is not SimtTarget]


def test_the_ir_is_printed_after_the_passes_that_change_it(capsys):
    with jt.flag_scope(debug_passes="print"):
        jt.explain(normal(5, 8, 16).exp().sum([1, 2]))
    _, *parts = re.split(r"(?m)^=== (\w+) ===\n", capsys.readouterr().err)
    printed = dict(zip(parts[::2], parts[1::2], strict=True))
    assert {"input", "lower", "merge_loops", "vectorize", "partition"} <= printed.keys()
    assert {"merge_sums", "tile_loops", "prefetch"}.isdisjoint(printed)
    assert "float32[5] = reindex_reduce add" in printed["input"]
    assert "for i0 < 5; reduce r0 < 8, r1 < 16\n" in printed["lower"]
    assert "for i0 < 5; reduce r0 < 128 in vectors\n" in printed["canonicalize"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_kind_of_ir_can_be_printed(device, capsys):
    table, at = normal(9, 16), jt.array([[1, 5], [2, 2]])
    y = nn.softmax(nn.pad(table[at], (1, 1)) @ normal(18, 20), -1).cumsum(1)
    with jt.flag_scope(debug_passes="print"):
        jt.explain(jt.grad(y.sqr(), table), device=device)
    text = capsys.readouterr().err
    assert [w for w in ("lookup0", "check", "onto", "PrefixReduce", "arena") if w not in text] == []
    assert "object at" not in text


def test_a_graph_is_printed_each_time_and_not_taken_from_disk(capsys):
    for _ in range(2):
        clear_plans()
        with jt.flag_scope(debug_passes="print"):
            normal(3).exp().sync()
        assert "=== lower ===" in capsys.readouterr().err


def test_a_plan_on_disk_serves_only_the_passes_that_made_it():
    def launches(skipped):
        clear_plans()
        y, before = nn.softmax(normal(5, 70), 1), jt.stats()
        with jt.flag_scope(debug_passes=skipped):
            y.sync()
        return (jt.stats() - before).launches

    assert launches("") == 1 < launches("-fuse")
    assert launches("") == 1


def test_plans_on_disk_expire_when_any_file_of_the_engine_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache._engine, "__path__", [str(tmp_path)])
    version, source = plan_cache._compiler_version.__wrapped__, tmp_path / "any" / "one" / "pass.py"
    (source.parent / "__pycache__").mkdir(parents=True)
    source.write_text("LIMIT = 1")
    before = version()
    (source.parent / "__pycache__" / "pass.pyc").write_text("")
    assert version() == before
    source.write_text("LIMIT = 10")
    assert version() != before


def test_exclude_pass_is_a_view_of_debug_passes():
    with jt.flag_scope(debug_passes="verify -fuse"):
        assert jt.flags.exclude_pass == "fuse"
        with jt.flag_scope(exclude_pass="unroll, prefetch"):
            assert jt.flags.debug_passes == "verify,-unroll,-prefetch"
        assert jt.flags.exclude_pass == "fuse"


@pytest.mark.parametrize("words", ["fuse", "-fuze", "-lower", "time,prnt"])
def test_an_unknown_word_or_a_required_pass_is_refused(words):
    before = jt.flags.debug_passes
    with pytest.raises(ValueError, match=r"debug_passes has .* optional passes: append_in_place, "):
        jt.flags.debug_passes = words
    assert jt.flags.debug_passes == before


def test_the_environment_gives_the_first_setting():
    code = "import jitloom as jt; print(len(jt.explain(jt.ones(3, 9).sync().softmax(1)).kernels))"
    assert int(run(code, JITLOOM_DEBUG_PASSES="-fuse")) > 1


def test_layers_that_differ_only_in_their_buffers_are_written_once(monkeypatch):
    def layers():
        x = normal(100, 100, 3)
        for n in range(4):  # each has a copied operand, a reduction and a result in place
            x = (x * (normal(3) + n).stop_fuse()).stop_fuse()
            x = (x - x.max(0)).stop_fuse().tanh().stop_fuse()
        return x

    written, write = [], launch.write_c
    monkeypatch.setattr(launch, "write_c", lambda *args: written.append(1) or write(*args))
    kernels = jt.explain(layers()).kernels
    assert 3 * len(written) <= len(kernels)
    with jt.flag_scope(device="reference"):
        expected = layers().numpy()
    np.testing.assert_allclose(layers().numpy(), expected, rtol=1e-4, atol=1e-5)


def test_kernels_that_alias_their_operands_otherwise_share_no_nest():
    x, y, z = (normal(16, 16) * n for n in (1, 2, 3))
    a, b, c = (each.numpy() for each in (x, y, z))
    results = [(x + y.transpose()).stop_fuse(), (z + z.transpose()).stop_fuse()]
    del x, y, z  # so that they are donated
    jt.sync(results)
    np.testing.assert_array_equal(results[0].numpy(), a + b.T)
    np.testing.assert_array_equal(results[1].numpy(), c + c.T)

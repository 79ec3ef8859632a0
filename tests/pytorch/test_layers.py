"""Each layer beside PyTorch's: outputs, gradients, keys, running statistics and printing."""

from importlib import import_module
from operator import attrgetter

import numpy as np
import pytest
from differential import agree, real_torch, with_gradients
from module_twins import labels, normal, observed

import jitloom as jt
import jitloom.torch as ours

ROWS, LINES, IMAGES, VOLUMES = (
    normal(4, 6) * 3,
    normal(2, 4, 9),
    normal(2, 4, 7, 6),
    normal(2, 4, 4, 5, 4),
)
BY_RANK = {1: LINES, 2: IMAGES, 3: VOLUMES}
OTHER, THIRD, CODES = normal(4, 6, seed=1), normal(4, 6, seed=2), labels(5, 3, 4)
CHANCES, SIGNS = 1 / (1 + np.exp(-OTHER)), np.sign(OTHER).astype(np.int64)
LABELS, STEPS, MEMORY = np.array([1, 5, 0, 2]), normal(5, 3, 4), normal(6, 3, 4, seed=1)
WEIGHTS = "tensor([1, 2, 0.5, 3, 1, 0.1])"


def rows(sources, *arrays):
    return [pytest.param(each.strip(), arrays, id=each.strip()) for each in sources.split(";")]


def in_each_rank(sources):
    return [row for n, x in BY_RANK.items() for row in rows(sources.replace("Nd", f"{n}d"), x)]


LAYERS = [
    *rows(
        """ReLU(); ReLU6(); LeakyReLU(0.2); ELU(0.5); SELU(); CELU(0.7); GELU(); GELU('tanh');
        SiLU(); Mish(); Sigmoid(); LogSigmoid(); Tanh(); Tanhshrink(); Softsign(); Softplus(2, 3);
        Hardsigmoid(); Hardswish(); Hardtanh(-2, 1); Hardshrink(1); Softshrink(1); GLU(); PReLU();
        Threshold(1, -2); PReLU(6); RReLU().eval(); Softmax(0); Softmin(-1); LogSoftmax(1);
        Linear(6, 3); Linear(6, 1, bias=False); Identity(4); LayerNorm(6); RMSNorm(6);
        LayerNorm([4, 6], bias=False); LayerNorm(6, elementwise_affine=False); BatchNorm1d(6);
        Unflatten(1, (2, 3)); Dropout().eval(); Dropout(0); Dropout(1); RNNCell(6, 3);
        GRUCell(6, 3); LSTMCell(6, 3); RNNCell(6, 3, False, 'relu'); Conv1d(4, 2, 3);
        InstanceNorm1d(4);
        Sequential(Linear(6, 2), ReLU(True), Linear(2, 2), Hardswish(True), SiLU(True))""",
        ROWS,
    ),
    *in_each_rank(
        """ConvNd(4, 2, 3, 2, 1); ConvNd(4, 4, 2, padding='same', groups=2, bias=False);
        ConvNd(4, 2, 3, padding=1, padding_mode='reflect'); ConvTransposeNd(4, 6, 3, 2, 1, 1, 2);
        MaxPoolNd(3, 2, 1, ceil_mode=True); MaxPoolNd(2, return_indices=True); AvgPoolNd(3, 2, 1);
        AdaptiveAvgPoolNd(3); AdaptiveMaxPoolNd(2, True); LPPoolNd(2, 2); BatchNormNd(4);
        InstanceNormNd(4, affine=True, track_running_stats=True); ReflectionPadNd(2); ZeroPadNd(1);
        ReplicationPadNd(1); CircularPadNd(2); ConstantPadNd(1, 3.5); Upsample(scale_factor=2)"""
    ),
    *rows(
        """Conv2d(4, 2, (3, 2), padding='same', dilation=(2, 1), padding_mode='circular');
        Conv2d(4, 2, 3, padding='valid'); AvgPool2d(3, 2, 1, True, False); Flatten(); Softmax2d();
        AvgPool2d(2, divisor_override=3); AdaptiveAvgPool2d((None, 1)); BatchNorm2d(4).eval();
        BatchNorm2d(4, momentum=None, bias=False); BatchNorm2d(4, track_running_stats=False).eval();
        BatchNorm2d(4, affine=False); InstanceNorm2d(4, track_running_stats=True).eval();
        GroupNorm(2, 4); LocalResponseNorm(2, 0.5); LocalResponseNorm(3, 0.5); PixelShuffle(2);
        Sequential(ZeroPad2d((0, 0, -1, 0)), PixelUnshuffle(3)); ChannelShuffle(2); Unfold(2, 2, 1);
        Sequential(Unfold(2), Fold((7, 6), 2)); UpsamplingBilinear2d(9); SyncBatchNorm(4).eval();
        Upsample(scale_factor=1.7, mode='bilinear'); Upsample((4, 9), mode='bicubic');
        Upsample(scale_factor=(0.6, 1.3), mode='nearest-exact'); Upsample(scale_factor=1.4);
        Upsample(scale_factor=1.7, mode='bicubic', recompute_scale_factor=True);
        LPPool2d(float('inf'), 2); LPPool2d(-float('inf'), 3, 2); LPPool2d(1, 2, ceil_mode=True);
        Upsample(scale_factor=1.1, mode='nearest-exact'); ZeroPad2d(np.int64(1));
        Upsample(3, mode='area'); utils.weight_norm(Conv2d(4, 2, 3));
        utils.weight_norm(Linear(6, 2), dim=None); utils.spectral_norm(ConvTranspose2d(4, 2, 3));
        utils.parametrizations.weight_norm(Conv2d(4, 2, 3), dim=1);
        utils.parametrizations.spectral_norm(Conv2d(4, 2, 3))""",
        IMAGES,
    ),
    *rows("Conv2d(2, 3, 2); ConvTranspose2d(2, 3, 2); MaxPool2d(2); Unfold(2)", LINES),
    *rows(
        """Embedding(5, 3); Embedding(5, 3, -2); Embedding(5, 3, max_norm=0.6);
        Embedding(5, 3, 1, scale_grad_by_freq=True); EmbeddingBag(5, 3);
        EmbeddingBag(5, 3, mode='max'); EmbeddingBag(5, 3, mode='sum', padding_idx=2);
        EmbeddingBag(5, 3, padding_idx=3); Embedding(5, 3, max_norm=0.6, norm_type=float('inf'))""",
        CODES,
    ),
    *rows("EmbeddingBag(5, 3); EmbeddingBag(5, 3, mode='max')", CODES.ravel(), [0, 3, 3, 7]),
    *rows(
        "EmbeddingBag(5, 3, mode='sum', include_last_offset=True)",
        CODES[0],
        [0, 1, 4],
        OTHER[:, 0],
    ),
    *rows(
        """RNN(4, 3, 2, 'relu'); RNN(4, 3, bias=False, bidirectional=True);
        GRU(4, 3, 2, True, True); LSTM(4, 3, 2, bidirectional=True);
        LSTM(4, 5, 2, proj_size=2, dropout=0.5).eval();
        TransformerEncoderLayer(4, 2, 8, 0.0, 'gelu', norm_first=True, bias=False);
        TransformerEncoder(TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2, Tanh())""",
        STEPS,
    ),
    *rows(
        "LSTM(6, 3, 2); GRU(6, 2, bidirectional=True); TransformerEncoderLayer(6, 3, 4, 0.0)",
        ROWS,
    ),
    *rows("GRU(4, 2, 2)", STEPS, normal(2, 3, 2)),
    *rows("Transformer(4, 2, 1, 2, 8, 0.0); TransformerDecoderLayer(4, 1, 8, 0.0)", STEPS, MEMORY),
    *rows(
        """MultiheadAttention(4, 2); MultiheadAttention(4, 2, bias=False, add_bias_kv=True);
        MultiheadAttention(4, 1, add_zero_attn=True)""",
        STEPS,
        MEMORY,
        MEMORY * 2,
        labels(3, 3, 6) == 0,
    ),
    *rows(
        "MultiheadAttention(4, 2, kdim=9, vdim=3, batch_first=True)",
        normal(2, 5, 4),
        LINES,
        normal(2, 4, 3),
    ),
    *rows(
        """L1Loss(); MSELoss(reduction='sum'); MSELoss(reduce=False); L1Loss(size_average=False);
        SmoothL1Loss(beta=2); HuberLoss('none', 2); CosineSimilarity(); PairwiseDistance(1);
        HuberLoss(delta=float('inf')); Bilinear(6, 6, 2)""",
        ROWS,
        OTHER,
    ),
    *rows(
        f"""BCEWithLogitsLoss(); BCEWithLogitsLoss({WEIGHTS}, pos_weight={WEIGHTS}); KLDivLoss();
        KLDivLoss(reduction='batchmean', log_target=True); CrossEntropyLoss(); PoissonNLLLoss();
        CrossEntropyLoss({WEIGHTS}, label_smoothing=0.2); MultiLabelSoftMarginLoss({WEIGHTS})""",
        ROWS,
        CHANCES,
    ),
    *rows(f"BCELoss(); BCELoss({WEIGHTS}, reduction='none')", CHANCES, CHANCES[::-1].copy()),
    *rows("PoissonNLLLoss(False, True)", CHANCES, labels(5, 4, 6)),
    *rows(
        f"""NLLLoss(); NLLLoss({WEIGHTS}, ignore_index=5); CrossEntropyLoss(reduction='none');
        CrossEntropyLoss({WEIGHTS}, ignore_index=0, label_smoothing=0.1); MultiMarginLoss();
        CrossEntropyLoss(label_smoothing=0.3, reduction='sum');
        MultiMarginLoss(2, 0.5, {WEIGHTS})""",
        ROWS,
        LABELS,
    ),
    *rows(
        "CrossEntropyLoss(label_smoothing=0.1); NLLLoss(reduction='none')",
        IMAGES,
        labels(4, 2, 7, 6),
    ),
    *rows("CrossEntropyLoss(); NLLLoss(reduction='none'); MultiMarginLoss()", ROWS[0], 3),
    *rows("MultiMarginLoss(reduction='none')", ROWS[0], [3]),
    *rows("MultiLabelSoftMarginLoss(reduction='none')", ROWS, CHANCES[0]),
    *rows("KLDivLoss(); PoissonNLLLoss(); BCEWithLogitsLoss()", ROWS, np.float64(CHANCES)),
    *rows("Hardtanh(); ReLU6()", CODES * 2 - 3),
    *rows("HingeEmbeddingLoss(2); SoftMarginLoss()", ROWS, SIGNS),
    *rows("MarginRankingLoss(0.5)", ROWS, OTHER, SIGNS),
    *rows("CosineEmbeddingLoss(-0.2)", ROWS, OTHER, SIGNS[:, 0]),
    *rows(
        "TripletMarginLoss(swap=True); TripletMarginWithDistanceLoss(margin=2)",
        ROWS,
        OTHER,
        THIRD,
    ),
    *rows("GaussianNLLLoss(full=True, eps=0.3)", ROWS, OTHER, CHANCES),
]

PRINTED_OTHERWISE = "AvgPool1d", "Hardswish", "Hardsigmoid", "WithDistanceLoss", "np.int64"


def made(torch, source):
    names = {"tensor": torch.tensor, "utils": torch.nn.utils, "np": np}
    return eval(source, vars(torch.nn) | names)


@pytest.mark.parametrize(("source", "arrays"), LAYERS)
def test_layers(source, arrays, on_reference):
    agree(lambda torch: observed(torch, made(torch, source), *arrays), tolerance=1e-4)
    if not any(name in source for name in PRINTED_OTHERWISE):
        agree(lambda torch: repr(made(torch, source)))


MASK, GRID = labels(3, 9, 9) > 0, np.tanh(normal(2, 3, 5, 2)) * 1.2
HEADS = normal(2, 4, 9, 3), normal(2, 4, 9, 3, seed=1), normal(2, 4, 9, 5)
FUNCTIONS = [
    *rows(
        """interpolate(x, (3, 4), mode='bilinear', antialias=True); pad(x, (1, -1, 0, 2), value=2);
        interpolate(x, (9, 4), mode='bicubic', antialias=True); normalize(x);
        normalize(x, 1, (2, 3));
        interpolate(x, (4, 3), mode='bicubic', align_corners=True, antialias=True); relu_(x * 1);
        interpolate(x, scale_factor=0.6, mode='bilinear', antialias=True); hardtanh_(x * 1, 0, 1);
        interpolate(x, (1, 11), mode='bilinear', align_corners=True); linear(x, x[0, 0, 0]);
        max_unpool2d(*max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape);
        softmax(x, 1, dtype=x.double().dtype); linear(x, x[0, 0], x[0, 0, :1, 0]); pdist(x[0, 0]);
        batch_norm(x, None, None, training=True); mse_loss(x, x * x, weight=x.abs());
        l1_loss(x, x * x, weight=x.abs()); huber_loss(x, x * x, weight=x.abs()); dropout2d(x, 1);
        linear(x[:0], x[0, 0]); conv2d(x[:0], x[:, :, :2, :2])""",
        IMAGES,
    ),
    *rows(
        """grid_sample(x, y, align_corners=False); grid_sample(x, y, 'bicubic', 'reflection', True);
        grid_sample(x, y.detach(), 'nearest', 'border', False);
        affine_grid(y[:, :2, :3, 0], x.shape)""",
        IMAGES,
        GRID,
    ),
    *rows(
        """ctc_loss(x.log_softmax(2), y, [5, 3, 4], [2, 1, 0]);
        ctc_loss(x[:, 0].log_softmax(1), y[0], [4], [2], reduction='none')""",
        STEPS,
        labels(3, 3, 2) + 1,
    ),
    *rows("cross_entropy(x.detach(), y, reduction='none')", ROWS[0], [3]),
    *rows("linear(x, x, x[:, 0])", ROWS + 1j * OTHER),
    *rows("one_hot(x); one_hot(x, 7)", CODES),
    *rows(
        "binary_cross_entropy(x, y.detach())",
        np.float32([0, 1, 0, 1]),
        np.float32([0, 1, 1, 0]),
    ),
    *rows(
        """scaled_dot_product_attention(x, y, z); scaled_dot_product_attention(x, y, z, w, scale=2);
        scaled_dot_product_attention(x[:, :, :4], y, z, is_causal=True);
        scaled_dot_product_attention(x, y[:, :2], z[:, :2], w.float(), enable_gqa=True)""",
        *HEADS,
        MASK,
    ),
]


def called(torch, source, arrays):
    def function(*inputs):
        return eval(source, vars(torch.nn.functional) | dict(zip("xyzw", inputs, strict=False)))

    return with_gradients(torch, function, *arrays)


@pytest.mark.parametrize(("source", "arrays"), FUNCTIONS)
def test_functions(source, arrays, on_reference):
    agree(lambda torch: called(torch, source, arrays), tolerance=1e-4)


COMPILED = (
    "LSTM(4, 3, 2, bidirectional=True)",
    "GRU(4, 2, 2)",
    "EmbeddingBag(5, 3, mode='max')",
    "BCELoss()",
    "Embedding(5, 3, 1, scale_grad_by_freq=True)",
    "CrossEntropyLoss(label_smoothing=0.1)",
    "Upsample(scale_factor=1.7, mode='bilinear')",
    "LocalResponseNorm(3, 0.5)",
    "RMSNorm(6)",
    "HuberLoss('none', 2)",
    "LPPool1d(2, 2)",
    "InstanceNorm1d(4, affine=True, track_running_stats=True)",
)


@pytest.mark.parametrize(("source", "arrays"), [row for row in LAYERS if row.id in COMPILED])
def test_compiled_layers(source, arrays, device):
    agree(lambda torch: observed(torch, made(torch, source), *arrays), tolerance=1e-4)


@pytest.mark.parametrize(
    ("source", "arrays"),
    [
        *rows(
            """Linear(5, 2); Linear(6, 2).double(); BatchNorm2d(6); BatchNorm1d(5); LayerNorm(4);
            Conv2d(4, 2, 3); Conv1d(3, 2, 3); Conv1d(4, 2, 7); Conv1d(4, 3, 1, groups=2);
            Conv1d(4, 2, 3, 2, 'same'); Conv1d(4, 2, 3, padding_mode='mirror'); Embedding(5, 2);
            LSTM(5, 2); Softshrink(-1); CELU(0); RReLU(0.5, 0.1).eval();
            Dropout(1.5); GroupNorm(4, 6); MaxPool2d(2); MultiheadAttention(6, 4); Module();
            Embedding(5, 2, 5); LSTM(6, 2, proj_size=2); RNN(6, 2, 1, 'gelu'); Upsample(2); GLU(3);
            TransformerEncoderLayer(6, 2, activation='swish'); ReflectionPad1d(6)""",
            ROWS,
        ),
        *rows("BatchNorm1d(6)", ROWS[:1]),
        *rows("Embedding(4, 2)", [1, 4]),
        *rows("Embedding(4, 2)", [-1]),
        *rows(
            "Upsample(2, 2); Upsample(2, align_corners=True); Upsample(2, mode='linear')",
            IMAGES,
        ),
        *rows("CrossEntropyLoss(); NLLLoss()", ROWS, LABELS + 1),
        *rows("CrossEntropyLoss(); BCELoss(); BCEWithLogitsLoss()", CHANCES, LABELS[:3]),
        *rows("CrossEntropyLoss()", ROWS, ROWS[:, 0]),
        *rows(
            "CrossEntropyLoss(reduction='all'); CrossEntropyLoss(label_smoothing=2)",
            ROWS,
            LABELS,
        ),
        *rows("GRU(4, 2, 2)", STEPS, normal(1, 3, 2)),
        *rows("MultiMarginLoss(weight=tensor([1.0] * 7))", ROWS, LABELS),
        *rows("MultiheadAttention(4, 2)", STEPS, MEMORY[:, :1], MEMORY[:, :1]),
        *rows("EmbeddingBag(5, 3)", CODES[0], [0.0, 2.0]),
    ],
)
def test_bad_layers_and_inputs(source, arrays, on_reference):
    agree(lambda torch: made(torch, source)(*map(torch.tensor, arrays)), raises=True)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5]], ids=str)
def test_offsets_that_would_lose_codes_are_refused(offsets, device):
    with pytest.raises(IndexError, match="offsets start at 0"):
        made(ours, "EmbeddingBag(5, 3)")(ours.tensor(CODES[0]), ours.tensor(offsets)).tolist()


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_half_of_the_running_statistics_is_refused(name):
    def run(torch):
        norm = getattr(torch.nn.functional, name)
        norm(torch.tensor(LINES), torch.zeros(4), None, None, None, True)

    agree(run, raises=True)


def test_a_byte_label_is_not_taken_for_the_ignored_one(on_reference):
    scores, codes = ours.tensor(normal(2, 200)), ours.tensor([256 - 100, 3])
    loss = ours.nn.CrossEntropyLoss(label_smoothing=0.5)
    assert loss(scores, codes.byte()).item() == loss(scores, codes).item()


def test_an_image_of_bytes_is_resized_to_bytes(on_reference):
    image = labels(256, 1, 3, 7, 6).astype(np.uint8)
    got, want = (
        torch.nn.functional.interpolate(torch.tensor(image), 9, mode="bilinear").numpy()
        for torch in (ours, real_torch)
    )
    assert got.dtype == np.uint8
    np.testing.assert_allclose(got.astype(int), want, atol=1)  # PyTorch rounds after each axis


@pytest.mark.parametrize(
    "name", ["nn", "nn.modules", "nn.functional", "nn.utils", "optim", "optim.lr_scheduler"]
)
def test_a_package_exports_pytorchs_names_and_pickles_name_them_by_pytorchs_paths(name):
    package, real = (attrgetter(name)(torch) for torch in (ours, real_torch))
    assert len(package.__all__) > 10
    for key in package.__all__:
        found, expected = getattr(package, key), getattr(real, key)
        if isinstance(found, type):
            path = expected.__module__
            assert getattr(import_module(f"jitloom.{path}"), key) is found
            assert found.__module__.partition("._")[0] == f"jitloom.{path}"


def test_what_is_absent_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="does not have differentiable=True in SGD"):
        ours.optim.SGD(made(ours, "Embedding(3, 2)").parameters(), differentiable=True)


def test_broadcasting_a_target_warns():
    with pytest.warns(UserWarning, match="broadcast"):
        ours.nn.functional.mse_loss(ours.ones(3, 1), ours.ones(3))


def test_attention_masks(on_reference):
    def run(torch):
        causal = torch.nn.Transformer.generate_square_subsequent_mask(5)
        hidden = torch.tensor(labels(4, 6, 5, 5) == 0)

        def call(layer, x):
            return (
                layer(x, x, x, attn_mask=causal, is_causal=True, need_weights=False),
                layer(x, x, x, attn_mask=hidden, average_attn_weights=False),
                layer(x, x, x, attn_mask=causal + x[:, 0, :1] * x[:, 1, 0], need_weights=False),
                layer(x[:, 0], x[:, 1], x[:, 2], key_padding_mask=hidden[0, 0]),
            )

        return observed(torch, torch.nn.MultiheadAttention(4, 2), STEPS, call=call)

    agree(run)


def test_attention_takes_keys_and_values_that_are_already_in_heads(on_reference):
    def run(torch):
        def call(layer, x, static):
            projections = layer.in_proj_weight, layer.in_proj_bias, None, None, True, 0.0
            return torch.nn.functional.multi_head_attention_forward(
                x,
                x,
                x,
                4,
                2,
                *projections,
                *layer.out_proj.parameters(),
                static_k=static,
                static_v=static * 2,
            )

        return observed(torch, torch.nn.MultiheadAttention(4, 2), STEPS, normal(6, 7, 2), call=call)

    agree(run)


def test_attention_shares_a_trace_between_sizes(on_reference):
    layer = ours.nn.MultiheadAttention(4, 2, add_bias_kv=True)
    for length, batch in (3, 5), (6, 7), (9, 8):
        before, x = jt.stats(), ours.tensor(normal(length, batch, 4))
        output, weights = layer(x, x, x, ours.zeros(batch, length).bool())
        assert (output.shape, weights.shape) == (x.shape, (batch, length, length + 1))
    assert (jt.stats() - before).traces == 0


@pytest.mark.parametrize("source", ["LSTM(4, 3, 2, bidirectional=True)", "GRU(4, 3)"])
@pytest.mark.parametrize("lengths", [[4, 4, 1], [2, 5, 3]], ids=str)
def test_packed_sequences(source, lengths, on_reference):
    def run(torch):
        rnn = torch.nn.utils.rnn

        def call(layer, x):
            packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 4)
            output, state = layer(packed)
            parts = rnn.unpack_sequence(output)
            return (
                output,
                state,
                rnn.pad_packed_sequence(output, True, -1.0, total_length=6),
                rnn.pad_sequence(parts, padding_side="left"),
                rnn.pack_sequence(parts, False),
                rnn.pad_sequence([part.detach() for part in parts], True, 7.0),
            )

        return observed(torch, made(torch, source), STEPS, call=call)

    agree(run)


def test_a_recurrent_layer_that_meets_many_lengths_shares_plans(on_reference):
    def run(torch):
        def call(layer, x):
            return [layer(x[:steps]) for steps in (1, 2, 3, 5, 8)]

        return observed(
            torch, made(torch, "LSTM(4, 2, bidirectional=True)"), normal(8, 2, 4), call=call
        )

    agree(run)
    layer = ours.nn.GRU(2, 2)
    for steps in (2, 3, 4, *range(13, 17)):
        if steps == 15:
            before = jt.stats()
        layer(ours.tensor(normal(steps, 3, 2)))[0].sum().item()
    assert (jt.stats() - before).plans == 0


@pytest.mark.parametrize("source", ["LSTM(4, 2)", "GRU(4, 2)"])
def test_second_derivatives_of_recurrent_layers(source, on_reference):
    def run(torch):
        def call(layer, x):
            total = layer(x)[0].square().sum()
            return torch.autograd.grad(total, [x, layer.weight_hh_l0], create_graph=True)

        return observed(torch, made(torch, source), STEPS, call=call)

    agree(run, tolerance=1e-4)


@pytest.mark.parametrize(
    "source",
    [
        "Linear(300, 200)",
        "Conv2d(40, 60, 3, groups=2)",
        "ConvTranspose1d(90, 200, 3)",
        "PReLU(4)",
        "Embedding(200, 50, 3)",
        "LSTM(40, 100)",
        "GRUCell(40, 100)",
        "BatchNorm1d(3)",
        "LayerNorm(3)",
        "MultiheadAttention(200, 2, add_bias_kv=True)",
        "Transformer(200, 2, 1, 1, 300)",
    ],
)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_layers_start_as_pytorchs_do(source, on_reference):
    real_torch.manual_seed(0)
    for (key, x), y in zip(
        *(made(t, source).state_dict().items() for t in (ours, real_torch)), strict=True
    ):
        x, y = x.double().numpy(), y[1].double().numpy()
        slack = 5 * y.std() / y.size**0.5
        assert abs(x.mean() - y.mean()) <= slack, key
        assert abs(x.std() - y.std()) <= slack, key
        assert abs(x).max() == pytest.approx(abs(y).max(), rel=0.35), key


def test_lazy_layers_take_their_sizes_from_an_input_or_a_state_dict(on_reference):
    source = "Sequential(LazyConv2d(3, 2), LazyBatchNorm2d(), Flatten(), LazyLinear(2))"

    def run(torch):
        first, second = made(torch, source), made(torch, source)
        held = first[0].weight
        first(torch.tensor(IMAGES))
        second.load_state_dict(first.state_dict())
        same = torch.equal(first(torch.tensor(IMAGES)), second(torch.tensor(IMAGES)))
        return repr(first), held is first[0].weight, same, observed(torch, first, IMAGES)

    agree(run, tolerance=1e-4)


@pytest.mark.parametrize("name", ["Dropout", "Dropout2d", "AlphaDropout", "FeatureAlphaDropout"])
def test_dropout_keeps_the_mean(name, on_reference):
    x = ours.tensor(normal(200, 50, 2, 2), requires_grad=True)
    y = getattr(ours.nn, name)(0.25)(x)
    y.sum().backward()
    dropped = x.grad.numpy() == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.02)
    assert (dropped == dropped[:, :, :1, :1]).all() == (
        name in ("Dropout2d", "FeatureAlphaDropout")
    )
    assert y.mean().item() == pytest.approx(0, abs=0.04)
    assert y.var().item() == pytest.approx(1 if "Alpha" in name else 1 / 0.75, abs=0.05)


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_has_the_gradient_of_its_relaxed_draw(hard, on_reference):
    logits = ours.tensor([[0.5, -1.0, 2.0], [0.0, 0.3, 0.1]], requires_grad=True)
    ours.manual_seed(3)
    drawn = ours.nn.functional.gumbel_softmax(logits, 0.7, hard, dim=0)
    ours.manual_seed(3)
    relaxed = ((logits - ours.empty(2, 3).exponential_().log()) / 0.7).softmax(0)
    values = (relaxed == relaxed.amax(0)).float() if hard else relaxed
    np.testing.assert_allclose(drawn.tolist(), values.tolist(), atol=1e-6)
    got, expected = (ours.autograd.grad(y[0].sum(), logits)[0] for y in (drawn, relaxed))
    np.testing.assert_allclose(got.tolist(), expected.tolist(), atol=1e-6)


def test_a_hard_gumbel_softmax_draws_classes_by_their_chances(on_reference):
    chances = ours.tensor([0.1, 0.2, 0.7], requires_grad=True)
    draws = ours.nn.functional.gumbel_softmax(chances.log().expand(4000, 3), hard=True)
    assert set(draws.flatten().tolist()) == {0, 1}
    assert draws.requires_grad
    np.testing.assert_allclose(draws.mean(0).tolist(), chances.tolist(), atol=0.03)

"""Every kind of object that a user can pickle, and a use of each that gives a result to compare.

Releases run this file too, so it uses public names only. Their pickles name its own classes and
functions, which must therefore keep their names.
"""

import functools
import inspect
import random
import re

import numpy as np
from PIL import Image

import jitloom as jt
import jitloom.torch as torch
from jitloom.einops.layers import jittor as einops
from jitloom.torch import distributions
from jitloom.torch.nn.utils import parametrizations, parametrize, rnn
from jitloom.torch.optim import lr_scheduler, swa_utils
from jitloom.torch.utils import data

CASES = {}
"""By name: a function that builds the object, and one that uses it."""


def case(name, build, use=lambda x: x):
    CASES[name] = build, use


def seed():
    jt.set_global_seed(0)
    torch.manual_seed(0)
    random.seed(0)


def plain(x):
    """`x` as JSON's types."""
    if isinstance(x, jt.Var | torch.Tensor):
        values = (x.detach().float() if str(x.dtype).endswith("bfloat16") else x.detach()).numpy()
        return [str(x.dtype), plain(values)]
    if isinstance(x, np.ndarray | np.generic | Image.Image):
        x = np.asarray(x)
        flat = np.ascontiguousarray(x).reshape(-1)
        flat = flat.view(flat.real.dtype).astype(float)
        return [str(x.shape), [float(f"{v:.6g}") for v in (*flat[:6], np.abs(flat).sum())]]
    if isinstance(x, dict):
        return [[str(key), plain(value)] for key, value in x.items()]
    if isinstance(x, list | tuple):
        return [plain(each) for each in x]
    return x if x is None or isinstance(x, int | float | str) else repr(x)


def values(*shape):
    return (0.5 + 0.45 * np.sin(np.arange(np.prod(shape)) * 1.7)).reshape(shape).astype("float32")


def as_tensor(front, array):
    return jt.array(array) if front is jt else torch.tensor(array)


def classes(module, base=object, but=""):
    """The public classes of `module`, without aliases and those named in `but`."""
    found = {name: getattr(module, name) for name in dir(module) if name[0] != "_"}
    return {
        name: kind
        for name, kind in found.items()
        if isinstance(kind, type) and issubclass(kind, base) and kind.__name__ == name
        if kind.__module__.startswith("jitloom") and name not in but.split()
    }


ARGUMENTS = {
    name: value
    for value, names in [
        (4, "in_channels out_channels in_features in1_features in2_features out_features"),
        (4, "num_features num_channels normalized_shape embed_dim d_model input_size hidden_size"),
        (4, "num_embeddings embedding_dim size height width T_max T_0 num_samples"),
        (2, "kernel_size num_heads nhead num_groups groups output_size norm_type step_size"),
        (2, "upscale_factor downscale_factor batch_size"),
        (1, "padding top left num_skip_batches drop_last"),
        (0.5, "value threshold gamma max_lr swa_lr"),
        (0.05, "lr base_lr"),
        (20, "degrees"),
        ([2, 3], "milestones"),
        ([0.5], "mean std"),
    ]
    for name in names.split()
}


def construct(kind, table=ARGUMENTS, /, **given):
    """An instance, with the required arguments that are not given taken from `table`."""
    required = [
        p.name
        for p in inspect.signature(kind).parameters.values()
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in given
    ]
    return kind(**{name: table[name] for name in required}, **given)


# Layers


def layer_inputs(name):
    x, labels = values(4, 4), np.array([0, 3, 1, 2])
    rank = int(match[1]) if (match := re.search(r"(\d)d$", name)) else 2
    image = values(2, 4, *[4] * rank)
    for pattern, inputs in [
        ("Unpool", [values(1, 1, *[1] * rank), np.ones((1, 1, *[1] * rank), "int64")]),
        ("CTC", [np.log(values(4, 2, 4)), labels[1:3, None], np.array([4, 3]), np.array([1, 1])]),
        ("CrossEntropy|^NLL|MultiMargin", [x, labels]),
        ("CosineEmbedding", [x, x.T, np.array([1, -1, 1, 1])]),
        ("Triplet|Ranking|GaussianNLL", [x, x.T, x * x]),
        ("Chamfer|EarthMover", [values(1, 4, 3), values(1, 4, 3) ** 2]),
        ("Loss|^Bilinear|Distance|Similarity", [x, x.T]),
        ("Embedding", [labels.reshape(2, 2)]),
        ("Attention", [values(3, 2, 4)] * 3),
        ("Decoder|Transformer$", [values(3, 2, 4)] * 2),
        ("Cell|Linear|Unflatten", [x]),
        ("RNN|LSTM|GRU|Encoder|^Fold", [values(2, 4, 9 if name == "Fold" else 4)]),
        ("", [image]),
    ]:
        if re.search(pattern, name):
            return inputs
    raise AssertionError


def run_layer(front, inputs, layer):
    """Its text, its result in both modes, its gradients and its state."""
    tensors = [as_tensor(front, x) for x in inputs]
    results = [layer.eval()(*tensors), layer.train()(*tensors)]
    first = results[1][0] if isinstance(results[1], tuple) else results[1]
    gradients = []
    if weights := [p for p in layer.parameters() if p.requires_grad]:
        loss = (first * first).sum()
        gradients = jt.grad(loss, weights) if front is jt else torch.autograd.grad(loss, weights)
    text = re.sub(r"<.*?>", "", repr(layer))
    return text, results, gradients, layer.state_dict()


def layer(front, name, build, inputs=None):
    inputs = inputs or layer_inputs(name)
    case(f"{'jt' if front is jt else 'torch'}.{name}", build, lambda x: run_layer(front, inputs, x))


SMALL = {"dim_feedforward": 4}
SPECIAL_ARGUMENTS = {
    **{name: {"input_size": 4, "hidden_size": 4} for name in ("GRU", "LSTM")},
    "Resize": {"size": (3, 3)},
    "Upsample": {"scale_factor": 2},
    "UpsamplingBilinear2d": {"scale_factor": 2},
    "UpsamplingNearest2d": {"scale_factor": 2},
    "Softmax": {"dim": 1},
    "LogSoftmax": {"dim": 1},
    "Softmin": {"dim": 1},
    "KLDivLoss": {"reduction": "sum"},
    "Fold": {"output_size": 4},
    "Unflatten": {"dim": 1, "unflattened_size": (2, 2)},
    "TransformerEncoderLayer": SMALL,
    "TransformerDecoderLayer": SMALL,
    "Transformer": {"d_model": 4, "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 1}
    | SMALL,
}
NOT_ALONE = (
    "Module RNNBase RNNCellBase Sequential ModuleList ModuleDict ParameterList ParameterDict "
    "DataParallel TransformerEncoder TransformerDecoder DepthwiseConv"
)
for front, module in (jt, jt.nn), (jt, jt.loss3d), (torch, torch.nn):
    for name, kind in classes(module, front.nn.Module, NOT_ALONE).items():
        layer(front, name, functools.partial(construct, kind, **SPECIAL_ARGUMENTS.get(name, {})))


class JittorNet(jt.Module):
    def __init__(self):
        self.body = jt.nn.Sequential(jt.nn.Linear(4, 4), jt.nn.BatchNorm(4), jt.nn.relu)
        self.heads = jt.nn.ModuleList([jt.nn.Linear(4, 4), jt.nn.Linear(4, 4)])
        self.heads[1].weight = self.heads[0].weight
        self.scales = jt.nn.ParameterList([jt.ones(4)])
        self.activation = jt.tanh

    def execute(self, x):
        return self.activation(self.heads[1](self.heads[0](self.body(x)))) * self.scales[0]


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.heads = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])
        self.heads[1].weight = self.heads[0].weight
        self.named = torch.nn.ModuleDict({"last": torch.nn.PReLU()})
        self.scales = torch.nn.ParameterList([torch.nn.Parameter(torch.ones(4))])
        self.shifts = torch.nn.ParameterDict({"a": torch.nn.Parameter(torch.ones(4))})
        self.register_buffer("offset", torch.ones(4), persistent=False)
        self.activations = torch.nn.functional.gelu, torch.tanh

    def forward(self, x):
        x = self.named["last"](self.heads[1](self.heads[0](self.body(x))))
        for activation in self.activations:
            x = activation(x)
        return x * self.scales[0] + self.shifts["a"] + self.offset


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class Marked(torch.Tensor):
    pass


def double_input(module, inputs):
    return (inputs[0] * 2,)


def double_output(module, inputs, output):
    return output * 2


def observe(*arguments):
    pass


def halve(x):
    return x * 0.5


def hooked(net, **hooks):
    handles = [getattr(net, f"register_{name}")(hook) for name, hook in hooks.items()]
    return net, handles


def without_hooks(front, pair):
    net, handles = pair
    before = run_layer(front, ROWS, net)
    for handle in filter(None, handles):
        handle.remove()
    return before, run_layer(front, ROWS, net)


def called(front, net):
    net(as_tensor(front, values(4, 4)))
    return net


def detached_weight(net):
    net.weight = net.weight.detach()
    return net


ROWS = [values(4, 4)]
linear = functools.partial(torch.nn.Linear, 4, 4)
for name, build in {
    "net": JittorNet,
    "net after a call": lambda: called(jt, JittorNet()),
    "weight_norm": lambda: jt.weightnorm.weight_norm(jt.nn.Linear(4, 4), "weight", 1),
    "to_static": lambda: called(jt, jt.to_static(JittorNet())),
    "to_static with a spec": lambda: jt.to_static(
        JittorNet(), input_spec=[jt.InputSpec([None, 4])]
    ),
    "Rearrange": lambda: einops.Rearrange("a b -> b a"),
    "Reduce": lambda: einops.Reduce("a b -> b", "max"),
    "EinMix": lambda: einops.EinMix("a b -> a c", "b c", "c", b=4, c=4),
}.items():
    layer(jt, name, build, ROWS)
for name, build in {
    "net": TorchNet,
    "net after a call": lambda: called(torch, TorchNet()),
    "LazyLinear after a call": lambda: called(torch, torch.nn.LazyLinear(4)),
    "weight_norm": lambda: detached_weight(torch.nn.utils.weight_norm(linear())),
    "spectral_norm": lambda: torch.nn.utils.spectral_norm(linear()),
    "parametrized weight_norm": lambda: parametrizations.weight_norm(linear()),
    "parametrized spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "parametrized": lambda: parametrize.register_parametrization(linear(), "weight", Doubled()),
    "compile": lambda: called(torch, torch.compile(TorchNet())),
    "script": lambda: torch.jit.script(TorchNet()),
    "DataParallel": lambda: torch.nn.DataParallel(linear()),
    "AveragedModel": lambda: swa_utils.AveragedModel(linear()),
}.items():
    layer(torch, name, build, ROWS)
for name in "Encoder", "Decoder":
    stack, block = (getattr(torch.nn, f"Transformer{name}{end}") for end in ("", "Layer"))
    layer(torch, stack.__name__, lambda s=stack, b=block: s(b(4, 2, **SMALL), 2))
case(
    "jt.hooks",
    lambda: hooked(
        JittorNet(),
        pre_forward_hook=double_input,
        forward_hook=double_output,
        backward_hook=observe,
    ),
    functools.partial(without_hooks, jt),
)
case(
    "torch.hooks",
    lambda: hooked(
        TorchNet(),
        forward_pre_hook=double_input,
        forward_hook=double_output,
        full_backward_pre_hook=observe,
        state_dict_post_hook=observe,
        load_state_dict_post_hook=observe,
        load_state_dict_pre_hook=observe,
    ),
    functools.partial(without_hooks, torch),
)
case("jt.DepthwiseConv", jt.nn.DepthwiseConv, lambda f: f(jt.ones(1, 2, 3, 3), jt.ones(2, 1, 2, 2)))
for name, function in {"jt": jt.to_static, "torch": torch.compile}.items():
    x = functools.partial(as_tensor, jt if name == "jt" else torch, values(4))
    case(f"{name}.converted function", lambda f=function: f(halve), lambda f, x=x: f(x()))


def shrunk(net):
    """A published architecture, with one element of each weight, which keeps its pickle small."""
    for module in net.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, jt.Var):
                setattr(module, name, jt.zeros(1))
    return net


def run_model(size, net):
    """Gives the weights their sizes back, and records a forward pass."""
    fresh = MODELS[net.published_as]()
    for module, model in zip(net.modules(), fresh.modules(), strict=True):
        for name, value in vars(model).items():
            if isinstance(value, jt.Var):
                setattr(module, name, value)
    return len(net.state_dict()), tuple(net.eval()(jt.zeros(1, 3, size, size)).shape)


def model(name):
    net = shrunk(MODELS[name]())
    net.published_as = name
    return net


ARCHITECTURES = """alexnet vgg11_bn squeezenet1_1 resnet18 resnet50 res2net50 densenet121 googlenet
    inception_v3 mobilenet_v2 mnasnet0_5 shufflenet_v2_x0_5"""
MODELS = {name: getattr(jt.models, name) for name in ARCHITECTURES.split()}
for name in MODELS:
    size = 299 if "inception" in name else 224
    case(f"jt.models.{name}", functools.partial(model, name), functools.partial(run_model, size))


# Tensors and their descriptions


def describe(x):
    if isinstance(x, jt.Var):
        return x, x.requires_grad, x.name()
    return x, type(x).__name__, x.requires_grad, vars(x).get("note")


def noted(x):
    x.note = "kept"
    return x


DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
for dtype in DTYPES.split():
    case(f"jt.{dtype}", lambda d=dtype: jt.array(values(2, 3) * 9).cast(d), describe)
    case(
        f"torch.{dtype}",
        lambda d=dtype: torch.tensor(values(2, 3) * 9).to(getattr(torch, d)),
        describe,
    )
for name, build in {
    "jt.named": lambda: jt.ones(2).name("ones").stop_grad(),
    "torch.complex64": lambda: torch.complex(torch.ones(2), torch.arange(2.0)),
    "torch.scalar": lambda: torch.tensor(1.5, requires_grad=True),
    "torch.view": lambda: torch.tensor(values(3, 4)).t()[1:],
    "torch.attribute": lambda: noted(torch.ones(2)),
    "torch.subclass": lambda: noted(torch.ones(2).as_subclass(Marked)),
    "torch.Parameter": lambda: noted(torch.nn.Parameter(torch.ones(2))),
    "torch.Buffer": lambda: torch.nn.Buffer(torch.ones(2)),
}.items():
    case(name, build, describe)
case("torch.meta", lambda: torch.empty(2, 3, device="meta"), lambda x: (x.is_meta, tuple(x.shape)))
case("torch.storage", lambda: torch.ones(2).untyped_storage(), lambda x: x.nbytes())
case("torch.sparse", lambda: torch.eye(2).to_sparse(), lambda x: x.to_dense())
case("torch.return_types", lambda: torch.ones(2, 2).max(0), lambda x: (x.values, x.indices))
case(
    "torch.PackedSequence",
    lambda: rnn.pack_padded_sequence(torch.tensor(values(3, 2, 1)), [3, 2]),
    rnn.pad_packed_sequence,
)
case("jt.ComplexNumber", lambda: jt.nn.ComplexNumber(jt.ones(2), jt.ones(2)), lambda x: x.norm())
case(
    "jt.sparse",
    lambda: jt.sparse.sparse_array(jt.array([[0, 1], [1, 0]]), jt.ones(2), jt.NanoVector([2, 2])),
    lambda x: x.to_dense(),
)
case("jt.shape", lambda: jt.ones(2, 3).shape, list)
case("jt.dtype", lambda: (jt.ones(2).dtype, jt.float16), lambda x: [jt.ones(1).cast(d) for d in x])
case("jt.InputSpec", lambda: jt.InputSpec([None, 4]), repr)
case("jt.error", lambda: jt.ShapeError("Too short."), lambda x: (type(x) is jt.ShapeError, str(x)))
case("jt.rng", jt.get_rng_state, lambda x: (jt.set_rng_state(x), jt.rand(3), random.random()))
case("torch.rng", torch.get_rng_state, lambda x: (torch.set_rng_state(x), torch.rand(3))[1])
case(
    "torch.Generator",
    lambda: torch.Generator().manual_seed(3),
    lambda x: torch.rand(3, generator=x),
)
case("torch.Size", lambda: torch.Size([2, 3]), lambda x: (x.numel(), repr(x)))
case("torch.device", lambda: (torch.device("cpu"), torch.device("cuda", 1)))
case("torch.constants", lambda: (torch.bfloat16, torch.strided, torch.channels_last))
case("torch.finfo", lambda: torch.finfo(torch.float16), lambda x: x.eps)
case("torch.version", lambda: torch.__version__, lambda x: x >= "2.0")
case("torch.GradScaler", lambda: torch.amp.GradScaler("cpu", 8.0), lambda x: x.scale(torch.ones(1)))
case("torch.keys", lambda: linear().load_state_dict({}, strict=False), lambda x: x.missing_keys)
case(
    "jt.functions",
    lambda: [jt.exp, jt.nn.gelu, jt.Var.sqrt, jt.flatten, functools.partial(jt.nn.softmax, dim=1)],
    lambda functions: [f(jt.array(values(2, 2))) for f in functions],
)
case(
    "torch.functions",
    lambda: [torch.exp, torch.nn.functional.silu, torch.Tensor.sqrt, torch.linalg.norm],
    lambda functions: [f(torch.tensor(values(2, 2))) for f in functions],
)


# Optimisers and schedulers, each pickled with its model in the middle of training


def train(front, net, optimizer, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = (net(x) ** 2).mean()
        loss.backward()
        return loss

    is_embedding = isinstance(net, torch.nn.Embedding)
    x = as_tensor(front, np.array([0, 2]) if is_embedding else values(4, 4))
    rates = []
    for _ in range(2):
        optimizer.step((net(x) ** 2).mean() if front is jt else closure)
        if scheduler is not None:
            scheduler.step(*[1.0] * ("Plateau" in type(scheduler).__name__))
        rates.append(float(optimizer.param_groups[0].get("lr", getattr(optimizer, "lr", None))))
    return rates, net.state_dict()


def training(front, optimizer, scheduler=None):
    net = front.nn.Linear(4, 4, bias=False)
    if optimizer is torch.optim.SparseAdam:
        net = torch.nn.Embedding(4, 4, sparse=True)
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(optimizer.__name__, {})
    parts = [net, optimizer(net.parameters(), lr=0.05, **options)]
    if scheduler is not None:
        parts.append(scheduler(parts[1]))
    train(front, *parts)
    return parts


def decay(epoch):
    return 0.9**epoch


def make_scheduler(kind, optimizer):
    given = {
        "OneCycleLR": {"total_steps": 9},
        "ReduceLROnPlateau": {"patience": 1},
        "SequentialLR": {"milestones": [3]},
    }.get(kind.__name__, {})
    table = ARGUMENTS | {"optimizer": optimizer, "lr_lambda": decay}
    if kind.__name__ in ("SequentialLR", "ChainedScheduler"):
        given["schedulers"] = [lr_scheduler.ExponentialLR(optimizer, g) for g in (0.5, 0.9)]
    return construct(kind, table, **given)


def resume_from_state(front, build, states):
    parts = build()
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    return train(front, *parts)


def trainer(front, name, *kinds):
    name, build = f"{'jt' if front is jt else 'torch'}.{name}", lambda: training(front, *kinds)
    case(name, build, lambda parts: train(front, *parts))
    case(
        f"{name} state",
        lambda: [part.state_dict() for part in build()],
        functools.partial(resume_from_state, front, build),
    )


for front, schedulers in (
    (jt, classes(jt.lr_scheduler)),
    (torch, classes(lr_scheduler) | {"SWALR": swa_utils.SWALR}),
):
    for name, kind in classes(front.optim, front.optim.Optimizer, "Optimizer").items():
        trainer(front, name, kind)
    for name, kind in schedulers.items():
        if name.endswith(("LR", "Plateau", "Restarts", "ChainedScheduler")):
            trainer(front, name, front.optim.SGD, functools.partial(make_scheduler, kind))


# Transforms, data sets and distributions


def transform_image(transform):
    pixels = (values(8, 8, 3) * 255).astype("uint8")
    is_converter = isinstance(transform, jt.transform.ToPILImage)
    return transform(pixels if is_converter else Image.fromarray(pixels))


def make_transform(kind):
    inner = [jt.transform.RandomHorizontalFlip(), jt.transform.vflip]
    return construct(kind, ARGUMENTS | {"transforms": inner, "lambd": jt.transform.hflip})


for name, kind in classes(jt.transform).items():
    case(f"jt.transform.{name}", functools.partial(make_transform, kind), transform_image)


class Squares(jt.dataset.Dataset):
    def __init__(self, **options):
        super().__init__()
        self.set_attrs(total_len=6, batch_size=2, **options)

    def __getitem__(self, index):
        return np.float32(index**2)


def after_an_epoch(loader):
    list(loader)
    return loader


def rows():
    return data.TensorDataset(torch.arange(6.0))


samplers = jt.dataset
for name, build in {
    "jt.Dataset": lambda: Squares(shuffle=True),
    "jt.Dataset after an epoch": lambda: after_an_epoch(Squares(shuffle=True)),
    "jt.VarDataset": lambda: jt.dataset.VarDataset(jt.arange(6)).set_attrs(batch_size=2),
    "jt.SequentialSampler": lambda: samplers.SequentialSampler(Squares()),
    "jt.RandomSampler": lambda: samplers.RandomSampler(Squares()),
    "jt.SubsetRandomSampler": lambda: samplers.SubsetRandomSampler(Squares(), (1, 4)),
    "jt.BatchSampler": lambda: samplers.BatchSampler(samplers.RandomSampler(Squares()), 2, True),
    "jt.SkipFirstBatchesSampler": lambda: samplers.SkipFirstBatchesSampler(
        samplers.SequentialSampler(Squares()), 1
    ),
    "torch.TensorDataset": rows,
    "torch.ConcatDataset": lambda: rows() + rows(),
    "torch.StackDataset": lambda: data.StackDataset(rows(), rows()),
    "torch.Subset": lambda: data.random_split(rows(), [4, 2])[0],
    "torch.DataLoader": lambda: after_an_epoch(data.DataLoader(rows(), 2)),
    "torch.RandomSampler": lambda: data.DataLoader(rows(), 2, shuffle=True).batch_sampler,
    "torch.DataLoader without batches": lambda: data.DataLoader(rows(), None),
    "torch.DistributedSampler": lambda: data.DistributedSampler(rows(), 2, 1),
    "torch.SubsetRandomSampler": lambda: data.SubsetRandomSampler([1, 4, 5]),
    "torch.WeightedRandomSampler": lambda: data.WeightedRandomSampler([1.0, 4.0, 5.0], 4),
}.items():
    case(name, build, list)


def make_distribution(front, kind):
    half, normal = as_tensor(front, values(3)), distributions.Normal(torch.zeros(3), 1.0)
    steps = [distributions.TanhTransform(), distributions.AffineTransform(1.0, 2.0).inv]
    steps += [distributions.ExpTransform(), distributions.SigmoidTransform()]
    table = dict.fromkeys(inspect.signature(kind).parameters, half) | {
        "high": half + 1,
        "base_distribution": normal,
        "component_distribution": normal,
        "mixture_distribution": distributions.Categorical(torch.ones(3)),
        "reinterpreted_batch_ndims": 1,
        "transforms": [distributions.ComposeTransform(steps)],
    }
    given = {name: half for name in ("probs", "p") if name in table}
    if "scale_tril" in table:
        given["scale_tril"] = torch.eye(3)
    return construct(kind, table, **given)


def sample_and_score(distribution):
    sample = distribution.sample((2, 3))
    return sample, distribution.log_prob(sample)


for front, kinds in (
    (jt, classes(jt.distributions, but="Composite Var")),
    (torch, classes(distributions, distributions.Distribution, "Distribution")),
):
    for name, kind in kinds.items():
        name = f"{'jt' if front is jt else 'torch'}.distributions.{name}"
        case(name, functools.partial(make_distribution, front, kind), sample_and_score)
case(
    "torch.constraints",
    lambda: [distributions.constraints.positive, distributions.constraints.simplex],
    lambda constraints: [each.check(torch.ones(2)) for each in constraints],
)

"""Subclasses, tensor-likes and modes that take over calls through `__torch_function__`."""

import importlib
import operator
import pickle
import threading

import pytest
from differential import agree, real_torch

import jitloom.torch as torch

pytestmark = pytest.mark.usefixtures("on_reference")


def kinds(result):
    if isinstance(result, tuple | list):
        return [kinds(each) for each in result]
    return type(result).__name__


def overrides_of(torch):
    return importlib.import_module(f"{torch.__name__}.overrides")


def spy_class(torch, log):
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            log.append((func, len(args), sorted(kwargs or {})))
            return super().__torch_function__(func, types, args, kwargs)

    return Spy


def spy_mode(torch, log, name=None):
    class Spying(overrides_of(torch).TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            log.append((name, func))
            return func(*args, **(kwargs or {}))

    return Spying()


CALLS = {
    "torch.add": "torch.add(plain, x)",
    "torch.Tensor.add": "x + 1, 1 + x, plain + x, x.add(plain)",
    "torch.Tensor.__rsub__": "1 - x",
    "torch.Tensor.mul_": "operator.imul(x, 2)",
    "torch.Tensor.div": "x / 2",
    "torch.Tensor.__floordiv__": "x // 2",
    "torch.Tensor.matmul": "plain @ x",
    "torch.Tensor.gt": "x > 1, 1 < x",
    "torch.Tensor.__eq__": "x == plain",
    "torch.Tensor.neg": "-x",
    "torch.Tensor.__getitem__": "x[0], x[:, None], plain[0, index], plain[(index,)]",
    "torch.Tensor.__setitem__": "plain.__setitem__(..., x)",
    "torch.Tensor.__len__": "len(x)",
    "torch.Tensor.shape.__get__": "x.shape",
    "torch.Tensor.T.__get__": "x.T",
    "torch.Tensor.requires_grad.__set__": "setattr(x, 'requires_grad', True)",
    "torch.Tensor.max": "x.max(0)",
    "torch.Tensor.det": "x.det()",
    "torch.Tensor.to": "x.to(torch.float64), plain.to(x)",
    "torch.cat": "torch.cat([plain, x]), torch.cat(tensors=(x, plain), dim=1)",
    "torch.clamp": "torch.clamp(plain, min=x)",
    "torch.mul": "torch.mul(plain, 2, out=x)",
    "torch.zeros_like": "torch.zeros_like(x)",
    "torch.layer_norm": "torch.layer_norm(x, [2])",
    "torch.conv1d": "F.conv1d(plain[None], kernel)",
    "F.linear": "F.linear(plain, x)",
    "F.softmax": "F.softmax(x, 0)",
    "F.mse_loss": "F.mse_loss(plain, x)",
    "torch.nn.init.constant_": "torch.nn.init.constant_(x, 3)",
    "torch.linalg.inv": "torch.linalg.inv(x)",
    "torch.fft.rfft": "torch.fft.rfft(x)",
    "torch.special.gammaln": "torch.special.gammaln(x)",
}


@pytest.mark.parametrize("func", CALLS)
def test_a_subclass_sees_each_call_once_and_keeps_its_class(func):
    def snippet(torch):
        log = []
        spy, plain = spy_class(torch, log), torch.tensor([[1.0, 2.0], [3.0, 7.0]])
        names = {"torch": torch, "F": torch.nn.functional, "operator": operator, "plain": plain}
        given = {"x": plain + 1, "index": torch.tensor([1, 0]), "kernel": torch.ones(1, 2, 1)}
        names |= {name: each.as_subclass(spy) for name, each in given.items()}
        result = eval(CALLS[func], names)
        seen = [(each == eval(func, names), *arguments) for each, *arguments in log]
        assert seen
        return seen, kinds(result), result

    agree(snippet)


def a_subclass_comes_before_its_base_and_else_left_before_right(torch):
    asked = []

    class Declining:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            asked.append((cls.__name__, [each.__name__ for each in types]))
            return NotImplemented

    class Base(Declining): ...

    class Derived(Base): ...

    class Other(Declining): ...

    with pytest.raises(TypeError, match="NotImplemented"):
        torch.stack([Other(), Base(), torch.ones(1), Derived(), Other()])
    return asked


def the_most_derived_class_wins_and_strangers_do_not_mix(torch):
    class Base(torch.Tensor): ...

    class Derived(Base): ...

    class Other(torch.Tensor): ...

    base, derived, other = Base([1.0]), Derived([2.0]), Other([3.0])
    with pytest.raises(TypeError):
        base + other
    found = base + derived, torch.cat([base, derived]), list(base), base.split(1), base.data
    return kinds(found), found, base != None, base == "text", repr(derived)  # noqa: E711


def a_tensor_like_need_be_no_subclass(torch):
    class Scaled:
        """It hands on whatever it lacks, so no call would fail on it."""

        def __init__(self, tensor):
            self.tensor = tensor

        def __getattr__(self, name):
            return getattr(self.tensor, name)

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            def plain(x):
                if isinstance(x, list):
                    return [plain(each) for each in x]
                return x.tensor * 10 if isinstance(x, cls) else x

            return func(*map(plain, args), **{k: plain(x) for k, x in (kwargs or {}).items()})

    x, like = torch.tensor([1.0, 2.0]), Scaled(torch.tensor([0.1, 0.3]))
    functional, overrides = torch.nn.functional, overrides_of(torch)
    return (
        torch.mean(like),
        torch.cat([x, like]),
        x - like,
        x.lerp(x * 2, weight=like),
        functional.softmax(like, 0),
        functional.l1_loss(x, like),
        [overrides.is_tensor_like(each) for each in (x, like, 1.0)],
        [overrides.has_torch_function((each,)) for each in (x, like, torch.nn.Parameter(x))],
    )


def gradients_flow_through_a_subclass(torch):
    class Image(torch.Tensor): ...

    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    whole = (x * 1).as_subclass(Image)
    whole[1:].mul_(5)
    doubled = Doubling.apply(whole)
    doubled.square().sum().backward()
    leaf = Image([3.0]).requires_grad_()
    (first,) = torch.autograd.grad(leaf.square().sum(), leaf)
    leaf.exp().sum().backward()
    return kinds([doubled, first, leaf.grad]), x.grad, first, leaf.grad is leaf.grad, leaf.grad


def parameters_are_plain_unless_made_of_a_subclass(torch):
    class Own(torch.nn.Parameter): ...

    class Image(torch.Tensor): ...

    class Plain(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight = torch.nn.Parameter(Image([[1.0, 2.0]]))
    layer(torch.ones(2)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.5).step()
    results = Own(torch.ones(1)) + 1, Plain([1.0]) + 1, layer.weight, layer(torch.ones(2))
    return kinds(results), results, isinstance(layer.weight, torch.nn.Parameter)


def data_is_no_operand(torch):
    log = []
    x = torch.ones(2).as_subclass(spy_class(torch, log))
    found = kinds([torch.tensor(x), x.as_subclass(torch.Tensor)]), torch.as_tensor(x) is x
    return found, torch.is_tensor(x), log


def modes_nest_and_come_before_subclasses(torch):
    log = []
    x = torch.ones(2).as_subclass(spy_class(torch, own := []))
    with spy_mode(torch, log, "outer"), spy_mode(torch, log, "inner"):
        y = torch.nn.functional.relu(torch.zeros(2))
        torch.tensor([y.ndim])
        kept = x * 2
    y.sum()
    names = [(name, overrides_of(torch).resolve_name(func)) for name, func in log]
    return names, kinds(kept), len(own)


def dispatch_can_be_disabled(torch):
    log = []
    x, mode = torch.ones(2).as_subclass(spy_class(torch, [])), spy_mode(torch, log)
    with mode, torch._C.DisableTorchFunctionSubclass():
        first = x + 1
    with mode, torch._C.DisableTorchFunction(), torch._C.DisableTorchFunctionSubclass():
        second = x + 1
    return kinds([first, second, x + 1]), len(log)


def a_mode_outlasts_an_error_and_may_decline(torch):
    class Picky(overrides_of(torch).TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.sin:
                raise KeyError
            return 7 if func is torch.cos else NotImplemented

    x = torch.ones(1)
    with Picky():
        with pytest.raises(KeyError):
            torch.sin(x)
        with pytest.raises(TypeError):
            torch.tan(x)
        return torch.cos(x)


def a_library_makes_its_own_function_overridable(torch):
    @overrides_of(torch).wrap_torch_function(lambda x, y: (x,))
    def blend(x, y):
        return x * 0.5 + y

    log = []
    result = blend(torch.ones(1).as_subclass(spy_class(torch, log)), y=2)
    return [(func is blend, *others) for func, *others in log], kinds(result), result


@pytest.mark.parametrize(
    "snippet",
    [
        a_subclass_comes_before_its_base_and_else_left_before_right,
        the_most_derived_class_wins_and_strangers_do_not_mix,
        a_tensor_like_need_be_no_subclass,
        gradients_flow_through_a_subclass,
        parameters_are_plain_unless_made_of_a_subclass,
        data_is_no_operand,
        modes_nest_and_come_before_subclasses,
        dispatch_can_be_disabled,
        a_mode_outlasts_an_error_and_may_decline,
        a_library_makes_its_own_function_overridable,
    ],
)
def test_as_in_pytorch(snippet):
    agree(snippet)


@pytest.mark.parametrize(
    "layer",
    [
        "Conv1d(2, 2, 1)",
        "GRU(2, 2)",
        "LSTMCell(2, 2)",
        "TransformerEncoderLayer(2, 1, 2)",
        "ReLU()",
    ],
)
def test_a_layer_keeps_a_subclass(layer):
    def snippet(torch):
        x = torch.ones(2, 2).as_subclass(spy_class(torch, []))
        return kinds(eval(layer, vars(torch.nn))(x))

    agree(snippet)


def test_a_mode_stays_in_its_thread():
    log, results = [], []
    with spy_mode(torch, log):
        thread = threading.Thread(target=lambda: results.append(torch.ones(2).sum().shape))
        thread.start()
        thread.join()
    assert (results, log) == ([()], [])


def test_torch_dispatch_is_refused():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return NotImplemented

    for make in (torch.ones(1).as_subclass, lambda cls: cls._make_subclass(cls, torch.ones(1))):
        with pytest.raises(NotImplementedError, match="__torch_dispatch__, which Wrapper defines"):
            make(Wrapper) + 1


def test_the_tensors_of_pytorch_itself_take_no_part():
    ours, theirs = torch.ones(1), real_torch.ones(1)
    for mixing in (torch.add, real_torch.add, operator.add):
        for pair in ((ours, theirs), (theirs, ours)):
            with pytest.raises(TypeError):
                mixing(*pair)
    assert torch.tensor(theirs).tolist() == real_torch.from_dlpack(ours).tolist() == [1]


def test_a_class_with_slots_keeps_its_history():
    class Slotted(torch.Tensor):
        __slots__ = ("label",)

    x = torch.ones(2, requires_grad=True)
    y = x.as_subclass(Slotted) * 3
    y.sum().backward()
    assert (type(y), x.grad.tolist()) == (Slotted, [3, 3])


def test_public_functions_are_pickled_by_name():
    functions = [
        torch.add,
        torch.Tensor.add,
        torch.layer_norm,
        torch.nn.functional.relu,
        torch.conv2d,
    ]
    assert pickle.loads(pickle.dumps(functions)) == functions


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result / 2 if func is torch.Tensor.exp else result


def test_a_compiled_function_follows_subclasses():
    compiled = torch.compile(lambda x: x.exp() + x.shape[0])
    results = [compiled(x) for x in (torch.zeros(1), Halving([0.0]), torch.zeros(1))]
    assert kinds(results) == ["Tensor", "Halving", "Tensor"]
    assert [each.item() for each in results] == [2, 1.5, 2]
    assert compiled.fallback_count == 1


def test_a_compiled_function_follows_modes():
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return -result if func is torch.exp else result

    def entering(x):
        with Negating():
            return torch.exp(x)

    compiled, x = torch.compile(lambda x: torch.exp(x) + 0), torch.zeros(1)
    results = [compiled(x)]
    with Negating():
        results.append(compiled(x))
    results += [compiled(x), torch.compile(entering)(x), torch.compile(entering)(x)]
    assert [each.item() for each in results] == [1, -1, 1, -1, -1]
    assert compiled.fallback_count == 1

"""Step counts, state dicts, repeated parameters and sparse gradients, beside PyTorch's."""

import copy
import warnings

import pytest
from differential import agree

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")


def prepared(torch, name, repeats=(0, 1, 2), **settings):
    params = [torch.nn.Parameter(torch.full((2, 2), float(n))) for n in range(3)]
    for parameter in params:
        parameter.grad = torch.tensor([[1.0, 0], [0, -2]])
    with warnings.catch_warnings(action="ignore"):  # of a repeated parameter
        return params, getattr(torch.optim, name)([params[n] for n in repeats], 0.1, **settings)


def stepped(optimiser, times):
    for _ in range(times):
        optimiser.step()
    return [state.get("step") for state in optimiser.state.values()]


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "NAdam"])
@pytest.mark.parametrize("changed", [0, 1])
def test_each_parameter_has_a_count_of_its_own(name, changed):
    def snippet(torch):
        params, optimiser = prepared(torch, name)
        counts = stepped(optimiser, 2)
        counts[changed].add_(5)
        stepped(optimiser, 2)
        return counts, params

    agree(snippet)


def test_a_compiled_step_sees_a_count_that_was_changed():
    def snippet(torch):
        params, optimiser = prepared(torch, "Adam")
        counts = stepped(optimiser, 1)
        step = torch.compile(optimiser.step, fullgraph=True) if torch is ours else optimiser.step
        for n in range(4):
            step()
            if n == 1:
                counts[1].zero_()
        return stepped(optimiser, 1), params

    agree(snippet)


def test_a_state_dict_and_a_loaded_state_share_their_tensors():
    def snippet(torch):
        (_, first), (params, second) = prepared(torch, "AdamW"), prepared(torch, "AdamW")
        stepped(first, 2)
        live, frozen = first.state_dict(), copy.deepcopy(first.state_dict())
        second.load_state_dict(live)
        stepped(second, 2)
        return live["state"], frozen["state"], stepped(first, 1), params

    agree(snippet)


def test_an_optimiser_that_was_pickled_with_one_count_for_all_gets_separate_ones():
    params, optimiser = prepared(ours, "Adam")
    shared = stepped(optimiser, 2)[0]
    for state in optimiser.state.values():
        state["step"] = shared
    optimiser.__setstate__(optimiser.__getstate__())
    params[1].grad = None
    assert [count.item() for count in stepped(optimiser, 1)] == [3, 2, 3]


def test_a_step_that_fails_leaves_every_count():
    params, optimiser = prepared(ours, "Adam")
    counts = stepped(optimiser, 1)
    params[0].grad = params[0].grad[(ours.ones(2) * 9).exp().long()]
    with pytest.raises(IndexError):
        optimiser.step()
    assert [count.item() for count in counts] == [1, 1, 1]


class Momentum(ours.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            own = self.state[parameter]
            own["step"], own["sum"] = own.get("step", 0) + 1, own.get("sum", 0) + parameter.grad
            parameter.data.sub_(own["sum"])


@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_step_that_fails_leaves_the_state_of_ones_own_optimiser(good_steps):
    parameter = ours.nn.Parameter(ours.zeros(2))
    optimiser, parameter.grad = Momentum([parameter], {}), ours.ones(2)
    stepped(optimiser, good_steps)
    parameter.grad = ours.ones(2)[(ours.ones(2) * 9).exp().long()]
    with pytest.raises(IndexError):
        optimiser.step()
    parameter.grad = ours.ones(2)
    assert stepped(optimiser, 2 - good_steps) == [2]
    assert parameter.tolist() == [-3, -3]


def test_adagrad_has_its_state_from_the_start():
    agree(
        lambda torch: prepared(torch, "Adagrad", initial_accumulator_value=2)[1].state_dict()[
            "state"
        ]
    )


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {}), ("SGD", {"momentum": 0.5}), ("Adam", {}), ("RMSprop", {})]
)
def test_a_parameter_that_is_listed_again_is_updated_again(name, settings):
    def snippet(torch):
        params, optimiser = prepared(torch, name, (0, 1, 0, 2, 0, 1), **settings)
        return stepped(optimiser, 2), params

    agree(snippet)


LOOKUPS = {
    "embedding": lambda f, table, codes: f.embedding(codes, table, sparse=True),
    "padded": lambda f, table, codes: f.embedding(codes, table, int(codes[0]), sparse=True),
    "bag": lambda f, table, codes: f.embedding_bag(codes[None], table, mode="sum", sparse=True),
    "gather": lambda f, table, codes: table.gather(0, codes[None], sparse_grad=True),
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("lookup", "name"),
    [*((each, "SparseAdam") for each in LOOKUPS), ("embedding", "Adagrad"), ("bag", "SGD")],
)
def test_a_sparse_gradient_has_the_entries_that_were_looked_up(lookup, name, set_to_none):
    def snippet(torch):
        table = torch.nn.Parameter(torch.ones(5, 2))
        settings = {"momentum": 0.5} if name == "SGD" else {}
        optimiser = getattr(torch.optim, name)([table], 0.1, **settings)

        def loss(codes, factor):
            return LOOKUPS[lookup](torch.nn.functional, table, torch.tensor(codes)).sum() * factor

        for batches in (
            [([0, 1], 1), ([2, 3], 1), ([1, 0], 1), ([3, 4], 1)],
            [([0, 1], 0), ([2, 2], 0)],
            [([3, 3], 0), ([0, 0], 2)],
        ):
            optimiser.zero_grad(set_to_none)
            torch.autograd.grad(loss([4, 4], 1), table)
            for batch in batches:
                loss(*batch).backward()
            if batches[-1][1]:
                table.grad.mul_(0.5)
            optimiser.step()
        return table

    agree(snippet)


def test_parameters_are_views_of_the_vector_that_they_were_given():
    def snippet(torch):
        (params, optimiser), vector = prepared(torch, "Adam"), torch.arange(13.0)
        torch.nn.utils.vector_to_parameters(vector, params)
        vector.mul_(2)
        stepped(optimiser, 2)
        return params, vector

    agree(snippet)

"""Data sets, samplers, collating and the loader's workers."""

import itertools
import multiprocessing
import time
from collections import namedtuple

import numpy as np
import pytest
from differential import agree
from module_twins import labels, normal

import jitloom as jt
import jitloom.torch as ours
from jitloom.torch.utils import data

pytestmark = pytest.mark.usefixtures("on_reference")

Pair = namedtuple("Pair", "left right")


def mixed(torch):
    class Mixed(torch.utils.data.Dataset):
        rows = torch.tensor(normal(7, 2))

        def __len__(self):
            return 7

        def __getitem__(self, n):
            extras = {
                "name": f"n{n}",
                "pair": Pair(n / 2, n > 2),
                "image": np.full((2, 1), n, np.uint8),
            }
            return self.rows[n] * 2, n, np.float32(n), extras

    return Mixed()


def streaming(torch):
    class Streaming(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return iter(range(9) if worker is None else range(10 * worker.id, 13 * worker.id + 3))

    return Streaming()


@pytest.mark.parametrize(
    "source",
    [
        "DataLoader(mixed, 3)",
        "DataLoader(mixed, 3, drop_last=True)",
        "DataLoader(mixed, None)",
        "DataLoader(mixed, batch_sampler=[[6, 0], [1]])",
        "DataLoader(mixed, 2, sampler=[3, 3, 1])",
        "DataLoader(mixed, 4, collate_fn=len)",
        "DataLoader(mixed, 2, num_workers=2, prefetch_factor=1)",
        "DataLoader(rows, 4)",
        "DataLoader(Subset(Subset(rows, [4, 0, 2, -1]), [3, 1, 0]), 2)",
        "DataLoader(rows + rows, 4)",
        "DataLoader(StackDataset(a=rows, b=range(6)), 4)",
        "DataLoader(rows, 4, num_workers=1, persistent_workers=True)",
        "DataLoader(rows.tensors[0], 4)",
        "DataLoader(streaming + streaming, 4)",
        "DataLoader(streaming, 2, num_workers=3)",
        "DataLoader(streaming, 2, num_workers=2, drop_last=True, persistent_workers=True)",
        "DataLoader(streaming, None)",
    ],
)
def test_batches(source):
    def run(torch):
        rows = torch.utils.data.TensorDataset(
            torch.tensor(normal(6, 2)), torch.tensor(labels(4, 6))
        )
        sets = {"mixed": mixed(torch), "streaming": streaming(torch), "rows": rows}
        loader = eval(source, vars(torch.utils.data) | sets)
        return next(iter(loader)), list(iter(loader)), "streaming" in source or len(loader)

    agree(run)


@pytest.mark.parametrize(
    "source",
    [
        "DataLoader([1], 0)",
        "DataLoader([1], shuffle=True, sampler=[0])",
        "DataLoader([], shuffle=True)",
        "DataLoader([1], 2, batch_sampler=[[0]])",
        "DataLoader([1], None, drop_last=True)",
        "DataLoader([1], num_workers=-1)",
        "DataLoader([1], prefetch_factor=2)",
        "random_split([1], [2])",
        "DataLoader(streaming, shuffle=True)",
        "len(DataLoader(streaming))",
        "list(DataLoader([None]))",
        "list(DataLoader([[1], [1, 2]], 2))",
        "list(DataLoader([ones(1), ones(2)], 2))",
        "TensorDataset(ones(1), ones(2))",
        "setattr(DataLoader([1]), 'batch_size', 2)",
        "list(DataLoader([1], sampler=[4], num_workers=1))",
    ],
)
def test_misuse(source):
    def run(torch):
        eval(source, vars(torch.utils.data) | {"streaming": streaming(torch), "ones": torch.ones})

    agree(run, raises=True)


def test_shuffling_follows_the_seed_and_changes_each_pass():
    def passes(**options):
        loader = data.DataLoader(range(50), 50, shuffle=True, **options)
        return [next(iter(loader)).tolist() for _ in range(2)]

    ours.manual_seed(1)
    first, second = passes()
    assert sorted(first) == list(range(50)) != first != second
    ours.manual_seed(1)
    assert passes() == [first, second]
    assert passes(generator=ours.Generator().manual_seed(1)) == [first, second]


def test_random_splits_and_samplers():
    parts = data.random_split(range(11), [0.5, 0.3, 0.2])
    assert [*map(len, parts)] == [6, 3, 2]
    assert sorted(itertools.chain(*parts)) == list(range(11))
    assert sorted(data.SubsetRandomSampler([9, 4, 7])) == [4, 7, 9]
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert set(data.RandomSampler(range(3), True, 100)) == {0, 1, 2}
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 2000)))
    np.testing.assert_allclose(counts / 2000, [0.25, 0, 0.75], atol=0.04)


def test_workers_take_an_endless_sampler_and_end_with_their_iterator():
    earlier = set(multiprocessing.active_children())  # PyTorch's own may not have ended yet
    batches = iter(data.DataLoader(range(3), 2, sampler=itertools.cycle(range(3)), num_workers=2))
    assert [next(batches).tolist() for _ in range(3)] == [[0, 1], [2, 0], [1, 2]]
    assert len(set(multiprocessing.active_children()) - earlier) == 2
    del batches
    assert set(multiprocessing.active_children()) <= earlier


class Marked(data.Dataset):
    mark = None

    def __len__(self):
        return 4

    def __getitem__(self, n):
        return self.mark, ours.rand(()).item()


def test_each_worker_is_prepared_once_and_draws_its_own_numbers():
    def prepare(number):
        data.get_worker_info().dataset.mark = number + 10

    marks, draws = zip(
        *data.DataLoader(Marked(), None, num_workers=2, worker_init_fn=prepare), strict=True
    )
    assert marks == (10, 11, 10, 11)
    assert len(set(draws)) == 4


def test_long_tasks_and_long_results_do_not_block_each_other():
    loader = data.DataLoader(range(400_000), 200_000, num_workers=1, collate_fn=list, timeout=60)
    assert [batch[-1] for batch in loader] == [199_999, 399_999]


def test_a_worker_that_hangs_times_out():
    earlier = set(multiprocessing.active_children())  # another test's may not have ended yet
    loader = data.DataLoader([600], None, num_workers=1, collate_fn=time.sleep, timeout=0.05)
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader)
    assert set(multiprocessing.active_children()) <= earlier


def test_rows_of_a_tensor_are_collated_without_a_flush_each():
    table = ours.tensor(normal(40, 3, 2)).transpose(1, 2) * 1
    before = jt.stats()
    batch = data.default_collate([table[n, 1:] for n in range(0, 40, 2)])
    assert (jt.stats() - before).flushes == 1
    np.testing.assert_array_equal(batch.numpy(), normal(40, 3, 2).swapaxes(1, 2)[::2, 1:])

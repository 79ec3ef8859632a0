import copy
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import jitloom as jt
from jitloom import dataset
from jitloom.dataset import Dataset


class Numbers(Dataset):
    def __init__(self, count=10, sample=int, **settings):
        super().__init__()
        self.sample = sample
        self.set_attrs(total_len=count, **{"batch_size": 4} | settings)

    def __getitem__(self, index):
        return self.sample(index)


def listed(data):
    return [batch.tolist() for batch in data]


def flat(data):
    return [each for batch in listed(data) for each in batch]


def test_len_counts_batches():
    assert listed(Numbers()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert listed(Numbers(drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (len(Numbers()), len(Numbers(drop_last=True)), len(Numbers(0))) == (3, 2, 0)
    assert listed(Numbers(0, endless=True)) == []
    assert listed(islice(Numbers(5, endless=True), 3)) == [[0, 1, 2, 3], [4], [0, 1, 2, 3]]


def test_a_subclasss_len_counts_samples_and_may_grow():
    class Growing(Dataset):
        def __init__(self):
            self.items = list(range(17))

        def __len__(self):
            return len(self.items)

        def __getitem__(self, index):
            return self._load(index)

        def _load(self, index):
            return self.items[index]

    data = Growing()
    assert (listed(data)[1:], data.total_len, data.__batch_len__()) == ([[16]], 17, 2)
    data.items.append(99)
    assert listed(data)[1:] == [[16, 99]]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_kind_of_field_is_collated(workers, device):
    def sample(n):
        nested = {"pair": (np.uint8(n), n > 0), "var": jt.array([n], "int64"), "none": None}
        picture = Image.new("RGB", (3, 2), (n, 0, 0))
        return np.full((2, 3), n / 2).T, n, n and n / 2, f"#{n}", picture, nested

    ((arrays, ints, floats, names, pictures, nested),) = Numbers(3, sample, num_workers=workers)
    made = [arrays, ints, floats, pictures, *nested["pair"], nested["var"]]
    assert [(str(each.dtype), list(each.shape)) for each in made] == [
        ("float32", [3, 3, 2]),
        ("int32", [3]),
        ("float32", [3]),
        ("uint8", [3, 2, 3, 3]),
        ("int32", [3]),
        ("int32", [3]),
        ("int64", [3, 1]),
    ]
    assert all(each.is_stop_grad() for each in made)
    assert floats.tolist() == arrays.numpy()[:, 0, 0].tolist() == [0, 0.5, 1]
    assert (names, nested["none"], type(nested["pair"])) == (["#0", "#1", "#2"], [None] * 3, list)


def test_a_subclass_collates_in_its_own_way():
    class Ragged(Numbers):
        def collate_batch(self, batch):
            return batch, len(batch)

    ((rows, count),) = Ragged(3, np.ones)
    assert ([list(row.shape) for row in rows], type(rows[0])) == ([[0], [1], [2]], jt.Var)
    assert (count, type(count)) == (3, int)


def test_batches_can_stay_arrays_or_be_differentiable():
    assert type(next(iter(Numbers(keep_numpy_array=True)))) is np.ndarray
    assert not next(iter(Numbers(sample=float, stop_grad=False))).is_stop_grad()


def test_shuffling_has_a_fixed_start_and_resumes():
    data = Numbers(20, shuffle=True)
    first = flat(data)
    state, twin = data.state_dict(), copy.deepcopy(data)
    jt.set_global_seed(5)
    assert flat(Numbers(20, shuffle=True)) == first != sorted(first) == list(range(20))
    resumed = Numbers(20, shuffle=True)
    resumed.load_state_dict(state)
    assert flat(data) == flat(resumed) == flat(twin) != first


def test_samplers_attach_themselves_and_set_the_length():
    data = Numbers()
    dataset.SubsetRandomSampler(data, (3, 10))
    assert (sorted(flat(data)), len(data)) == (list(range(3, 10)), 2)
    dataset.RandomSampler(data, num_samples=20)
    assert np.bincount(flat(data)).tolist() == [2] * 10
    dataset.RandomSampler(data, replacement=True, num_samples=200)
    counts = np.bincount(flat(data))
    assert (len(counts), counts.sum(), len(data)) == (10, 200, 50)
    assert counts.max() > counts.min() > 0
    dataset.SkipFirstBatchesSampler(dataset.SequentialSampler(data), 1)
    assert (listed(data), len(data)) == ([[4, 5, 6, 7], [8, 9]], 2)
    batches = dataset.BatchSampler(dataset.SequentialSampler(data), 3, drop_last=True)
    data.set_attrs(sampler=batches)
    assert (listed(data), len(data)) == ([[0, 1, 2], [3, 4, 5], [6, 7, 8]], 3)
    data.set_attrs(sampler=dataset.SkipFirstBatchesSampler(batches, 2))
    assert listed(data) == [[6, 7, 8]]


def test_a_samplers_position_is_in_the_state():
    data, resumed = Numbers(), Numbers()
    for each in (data, resumed):
        dataset.RandomSampler(each)
    first = flat(data)
    resumed.load_state_dict(data.state_dict())
    assert flat(data) == flat(resumed) != first
    with pytest.raises(ValueError, match="same kind of sampler"):
        Numbers().load_state_dict(data.state_dict())


def test_var_dataset_keeps_shapes_and_dtypes(device):
    rows = np.arange(10.0).reshape(5, 2)
    data = dataset.VarDataset(jt.array(rows, "float64"), jt.array([4, 3, 2, 1, 0]))
    assert dataset.DataLoader(data, 3, drop_last=True) is data
    ((x, y),) = data
    assert (x.dtype, y.tolist(), data[1][1].tolist()) == ("float64", [4, 3, 2], [3])
    assert_array_equal(x.numpy(), rows[:3])


def test_a_subclass_of_var_dataset_gives_the_same_shapes():
    class Doubled(dataset.VarDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x * 2, y

    with jt.flag_scope(device="reference"):
        ((x, y),) = Doubled(jt.array([[1], [2]]), jt.array([3, 4]))
        assert (x.tolist(), y.tolist()) == ([[2], [4]], [3, 4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Numbers(batchsize=2), AttributeError, "batchsize"),
        (lambda: Numbers(batch_size=0), ValueError, "batch_size"),
        (lambda: Numbers(num_workers=-1), ValueError, "num_workers"),
        (lambda: Numbers(2.5), ValueError, "total_len"),
        (lambda: next(iter(Dataset())), TypeError, "total_len"),
        (lambda: listed(Numbers(sample=np.ones)), jt.ShapeError, r"shapes: \[0\] and \[1\]"),
        (lambda: listed(Numbers(sample=lambda n: [0] * n)), jt.ShapeError, "lengths"),
        (lambda: listed(Numbers(sample=lambda n: {n: 0})), jt.ShapeError, "keys"),
        (lambda: listed(Numbers(sample=lambda n: n << 40)), OverflowError, "int32"),
        (lambda: listed(Numbers(sample=lambda n: None if n else 1.0)), TypeError, "None"),
        (lambda: dataset.DataLoader([1, 2]), TypeError, "takes a Dataset"),
        (lambda: dataset.VarDataset(jt.ones(2), jt.ones(3)), jt.ShapeError, "one length"),
        (lambda: dataset.SubsetRandomSampler(Numbers(), (5, 11)), ValueError, "within 10"),
        (lambda: dataset.RandomSampler(Numbers(), num_samples=0), ValueError, "num_samples"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitloom as jt
from jitloom.dataset import Dataset, WorkerError


class Calls(Dataset):
    def __init__(self, function, count=12, **settings):
        super().__init__(batch_size=2, num_workers=2)
        self.function = function
        self.set_attrs(total_len=count, **settings)

    def __getitem__(self, index):
        return self.function(index)


def whole(data):
    return np.concatenate([batch.numpy() for batch in data])


@pytest.fixture(autouse=True)
def _nothing_hangs_or_leaks(device):
    (jt.ones(2) + 1).sync()  # whatever the device keeps open is open now
    before = len(list(Path("/dev/fd").iterdir()))
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("The loader hangs."))
    signal.alarm(300)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
    assert multiprocessing.active_children() == []
    assert len(list(Path("/dev/fd").iterdir())) <= before


@pytest.mark.parametrize("buffer_size", [1, 700_000, 1 << 24])
def test_batches_come_in_order_whatever_fits_the_shared_memory(buffer_size):
    def sample(n):
        return np.full(30_000, n, np.float32), np.full(30_000, -n, np.int32)

    settings = {"shuffle": True, "buffer_size": buffer_size, "keep_numpy_array": True}
    loaded = list(Calls(sample, 23, num_workers=3, **settings))
    for got, want in zip(loaded, Calls(sample, 23, num_workers=0, **settings), strict=True):
        assert_array_equal(got, want)
        assert got[0].flags.writeable


def test_workers_and_passes_draw_different_numbers_that_a_seed_repeats():
    def sample(_):
        return np.array([random.random(), np.random.rand(), jt.rand(1).item()])  # noqa: NPY002

    data = Calls(sample, 4)
    jt.seed(3)
    first, second = whole(data), whole(data)
    jt.seed(3)
    assert_array_equal(whole(data), first)
    assert len(np.unique([first, second])) == 24


def test_workers_compute_on_the_host_with_the_data_sets_vars(device):
    data = Calls(lambda n: data.table.sum() * n + (jt.flags.device == "cuda"), 6)
    data.table = jt.array([1.0, 2.0]) * 2
    assert whole(data).ravel().tolist() == [0, 6, 12, 18, 24, 30]


def test_each_pass_sees_the_data_set_as_it_is_then():
    data = Calls(lambda n: os.getpid(), 4, num_workers=5)
    assert len({*whole(data), os.getpid()}) == 3
    data.function = lambda n: int(whole(Calls(abs, n + 1)).sum())
    assert whole(data).tolist() == [0, 1, 3, 6]


class DemandingError(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("five"), KeyError),
        (FileNotFoundError(2, "five"), FileNotFoundError),
        (UnicodeDecodeError("utf-8", b"", 0, 1, "five"), UnicodeDecodeError),
        (DemandingError("five", threading.Lock()), DemandingError),
        (type("Local", (IndexError,), {})("five"), IndexError),
        (StopIteration("five"), WorkerError),
        (SystemExit("five"), WorkerError),
    ],
)
def test_an_exception_arrives_in_its_turn_with_its_traceback(error, kind):
    def fails_at_five(n):
        if n == 5:
            raise error
        return n

    data, seen = Calls(fails_at_five), []
    with pytest.raises(kind, match=r"in fails_at_five\n +raise error\n.*five") as caught:
        seen.extend(batch.tolist() for batch in data)
    assert isinstance(caught.value, WorkerError)
    assert seen == [[0, 1], [2, 3]]
    assert whole(data.set_attrs(total_len=5)).tolist() == [0, 1, 2, 3, 4]


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: os._exit(7), "worker 1 died.*code 7"),
        (lambda: signal.raise_signal(signal.SIGKILL), "signal 9.*out of memory"),
        (crash, "(?s)signal 11.* in crash"),
        (threading.Lock, "cannot pickle"),
    ],
)
def test_a_worker_that_dies_or_cannot_answer_is_an_error(action, message):
    with pytest.raises(WorkerError, match=message):
        list(Calls(lambda n: action() if n in (6, 7) else n))


def test_leaving_a_pass_ends_even_a_worker_that_is_stuck(capsys):
    data = Calls(lambda n: signal.pause() if n > 1 else n)
    assert next(iter(data)).tolist() == [0, 1]
    assert multiprocessing.active_children() == []
    batches = iter(data)
    next(batches)
    data.display_worker_status()
    assert "1 of 6 batches" in capsys.readouterr().out
    data.terminate()
    assert multiprocessing.active_children() == []
    with pytest.raises(WorkerError, match="terminated"):
        next(batches)


def test_two_passes_run_side_by_side():
    data = Calls(int)
    assert [(a.tolist()[0], b.tolist()[1]) for a, b in zip(data, data, strict=True)] == [
        (n, n + 1) for n in range(0, 12, 2)
    ]


@pytest.mark.parametrize("ending", ["pass", "signal.raise_signal(signal.SIGKILL)"])
def test_workers_do_not_outlive_their_program(ending):
    program = (
        "import signal, jitloom as jt\n"
        "data = jt.dataset.VarDataset(list(range(999))).set_attrs(num_workers=2)\n"
        f"passes = [iter(data), iter(data)]; print(len([*map(next, passes)]), flush=True); {ending}"
    )
    # The output only ends once every worker has let go of it.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2\n", "")

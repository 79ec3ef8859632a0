"""What was loaded outlives its file, and a save is whole or leaves nothing."""

import errno
import gzip
import io
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from checkpoint_tools import legacy_bytes, load_bytes, torch_bytes, unzipped, zipped

import jitloom as jt
import jitloom.torch as ours
from jitloom.checkpoint import _file_values, _reader

FORMATS = "safetensors", "pth", "pkl"
ROWS = np.arange(2 << 18, dtype=np.int32).reshape(2, -1)


@pytest.fixture(autouse=True)
def _every_file_is_large(monkeypatch):
    monkeypatch.setattr(_reader, "LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr(_file_values, "_BYTES_FOR_A_THREAD", 1 << 20)


def write_legacy(content, path):
    path.write_bytes(legacy_bytes({name: torch.tensor(x) for name, x in content.items()}))


@pytest.fixture(params=["safetensors", "pth", "legacy", "npz"])
def saved(request, tmp_path):
    write = {"legacy": write_legacy, "npz": lambda x, path: np.savez(path, **x)}
    path = tmp_path / f"rows.{request.param}"
    write.get(request.param, jt.save)({"a": ROWS[0], "b": ROWS[1]}, path)
    return path


def assert_rows(content):
    assert np.array_equal([content["a"].numpy(), content["b"].numpy()], ROWS)


def traced_peak(work):
    jt.gc()
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("load", [jt.load, ours.load], ids=["jt", "torch"])
def test_what_is_loaded_owes_nothing_to_its_file(load, saved):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with saved.open("rb") as file:
        loaded = [load(saved), load(file)]
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
    saved.write_bytes(b"")
    for each in loaded:
        assert_rows(each)


def test_a_complex_tensor_owes_nothing_to_its_file(tmp_path):
    torch.save(torch.tensor([1j, 2]), path := tmp_path / "z.pt")
    loaded = jt.load(path), ours.load(path)
    path.write_bytes(b"")
    assert [each.numpy().tolist() for each in loaded] == [[1j, 2]] * 2


@pytest.mark.parametrize("load", [jt.load, ours.load], ids=["jt", "torch"])
def test_loading_holds_the_elements_once(load, saved):
    load(saved)  # imports the readers
    with saved.open("rb") as file:
        for source in (saved, file):
            assert traced_peak(lambda: load(source))[1] < 1.3 * ROWS.nbytes  # noqa: B023


@pytest.mark.parametrize("load", [jt.load, ours.load], ids=["jt", "torch"])
def test_mmap_reads_no_tensor_until_it_is_used(load, saved):
    load(saved)
    loaded, peak = traced_peak(lambda: load(saved, mmap=True))
    assert peak < ROWS.nbytes / 10
    assert_rows(loaded)


@pytest.mark.parametrize("through_file_object", [False, True])
def test_saving_back_to_a_file_that_is_still_needed(saved, through_file_object):
    loaded = jt.load(saved, mmap=True)
    with saved.open("r+b") as file:
        jt.save({"b": loaded["b"]}, file if through_file_object else saved, format="pth")
    again = jt.load(saved, mmap=True)
    saved.unlink()
    assert_rows({"a": loaded["a"], "b": again["b"]})


@pytest.mark.parametrize("same_size", [False, True])
def test_under_mmap_an_overwritten_file_is_noticed(saved, same_size, device):
    loaded = jt.load(saved, mmap=True)
    assert loaded["a"].max().item() == ROWS[0, -1]
    saved.write_bytes(bytes(saved.stat().st_size if same_size else 10))
    os.utime(saved, (0, 0))  # whatever the resolution of the file system's clock
    assert np.array_equal(loaded["a"].numpy(), ROWS[0])
    with pytest.raises(jt.CheckpointError, match=r"overwritten in place.*mmap=True"):
        loaded["b"].numpy()


MARKED = torch.tensor(list(b"0123456789abcdef"), dtype=torch.uint8)


@pytest.mark.parametrize(
    "content", [MARKED, MARKED[:4], MARKED[12:], MARKED.view(4, 4).t(), "0123456789abcdef"]
)
def test_a_changed_byte_fails_the_crc(content, tmp_path):
    (path := tmp_path / "x.pt").write_bytes(torch_bytes(content).replace(b"6789", b"6709"))
    for load in (jt.load, ours.load, lambda path: jt.load(path, mmap=True).numpy()):
        with pytest.raises(jt.CheckpointError, match=r"x\.pt does not match its CRC"):
            load(path)


@pytest.mark.parametrize("array", [MARKED.numpy(), np.array([b"0123456789"])])
def test_a_changed_byte_fails_the_crc_of_an_npz(array):
    np.savez(file := io.BytesIO(), x=array)
    with pytest.raises(jt.CheckpointError, match="CRC"):
        load_bytes(file.getvalue().replace(b"6789", b"6709"))


def test_elements_that_change_while_they_are_saved_still_pass_their_crc():
    shared = np.zeros(100, np.int32)

    class Racing(io.BytesIO):
        def write(self, data):
            shared[0] += 1
            return super().write(data)

    ours.save(ours.from_numpy(shared), file := Racing())
    assert 0 < load_bytes(file.getvalue())[0].item() < shared[0]


def test_a_storage_of_many_chunks_passes_its_crc():
    flat = torch.tensor(ROWS).flatten()
    for part in (slice(5, 300_001), slice(400_000, None), slice(None, None, 7)):
        loaded = load_bytes(zipped(unzipped(torch_bytes(flat[part]))))
        assert np.array_equal(loaded.numpy(), flat[part])


class Trickle(io.RawIOBase):
    """Takes a few bytes at a time, as a pipe or a socket may, and `room` in all."""

    def __init__(self, room):
        self.data, self.room = bytearray(), room

    def write(self, data):
        taken = bytes(data[: min(7, self.room - len(self.data))])
        self.data += taken
        return len(taken) or None


@pytest.mark.parametrize("format", FORMATS)
def test_short_writes_are_continued_or_raise(format):
    content = {"w": jt.arange(100)}
    jt.save(content, whole := Trickle(1 << 20), format=format)
    assert load_bytes(bytes(whole.data))["w"].tolist() == list(range(100))
    for room in (0, 60, len(whole.data) - 200):
        with pytest.raises(BlockingIOError):
            jt.save(content, short := Trickle(room), format=format)
        with pytest.raises(jt.CheckpointError):
            load_bytes(bytes(short.data))


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_shows_before_the_file_is_closed(format):
    class Full(Trickle):
        def writable(self):
            return True

        def write(self, data):
            if self.room:
                return len(data)
            raise OSError(errno.ENOSPC, "No space left on device")

    with io.BufferedWriter(Full(0), 1 << 16) as file:
        with pytest.raises(OSError, match="No space"):
            jt.save({"w": jt.arange(3)}, file, format=format)
        file.raw.room = 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("opener", "mode"), [(open, "ab"), (open, "r+b"), (gzip.open, "wb")])
def test_files_that_cannot_seek_or_are_not_empty(format, opener, mode, tmp_path):
    (path := tmp_path / "file").write_bytes(b"" if mode == "ab" else bytes(5000))
    with opener(path, mode) as file:
        jt.save({"w": jt.arange(3)}, file, format=format)
    with opener(path, "rb") as file:
        assert jt.load(file)["w"].tolist() == [0, 1, 2]


@pytest.fixture(params=["unnamed", "named", "no links"])
def file_system(request, monkeypatch):
    def forbidden(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif request.param == "no links":
        monkeypatch.setattr(os, "link", forbidden)


@pytest.mark.usefixtures("file_system")
def test_a_save_within_a_save_to_the_same_path(tmp_path, monkeypatch):
    """As from a signal handler."""
    sync = os.fsync

    def interrupted(descriptor):
        monkeypatch.setattr(os, "fsync", sync)
        jt.save("inner", tmp_path / "a.pth")
        assert jt.load(tmp_path / "a.pth") == "inner"

    monkeypatch.setattr(os, "fsync", interrupted)
    jt.save("outer", tmp_path / "a.pth")
    assert jt.load(tmp_path / "a.pth") == "outer"
    assert [path.name for path in tmp_path.iterdir()] == ["a.pth"]


@pytest.mark.usefixtures("file_system")
def test_threads_save_to_one_path(tmp_path):
    seen = []

    def work(number):
        for _ in range(8):
            jt.save(np.full(1000, number), tmp_path / "a.safetensors")
            seen.append(len(set(jt.load(tmp_path / "a.safetensors").tolist())))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 24
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_killed_save_leaves_the_old_file_and_no_other(has_unnamed_files, tmp_path):
    if has_unnamed_files and not hasattr(os, "O_TMPFILE"):
        pytest.skip("needs O_TMPFILE")
    jt.save("old", path := tmp_path / "last.pkl")
    code = (
        "import os, sys, jitloom as jt\n"
        f"{has_unnamed_files} or vars(os).pop('O_TMPFILE', None)\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "jt.save('new', sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", code, path], check=False)
    assert (done.returncode, jt.load(path)) == (-signal.SIGKILL, "old")
    assert len(list(tmp_path.iterdir())) == (1 if has_unnamed_files else 2)
    jt.save("later", path)
    assert list(tmp_path.iterdir()) == [path]

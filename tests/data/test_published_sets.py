import hashlib
import pickle
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from data_files import bars, idx, write_mnist
from numpy.testing import assert_allclose, assert_array_equal

from jitloom import transform
from jitloom.dataset import CIFAR10, CIFAR100, MNIST


def md5(content):
    return hashlib.md5(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        content = self.server.files.get(self.path[1:])
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", len(content or b"") + self.server.withheld)
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Every data set downloads from this loopback server, and from nowhere else."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.withheld = {}, [], 0
        monkeypatch.setenv("no_proxy", "*")
        for kind in (MNIST, CIFAR10, CIFAR100):
            name = kind.url.rpartition("/")[2]
            monkeypatch.setattr(kind, "url", f"http://127.0.0.1:{server.server_port}/{name}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def served_mnist(server, tmp_path, monkeypatch):
    folder = write_mnist(tmp_path / "published", "{split}-{kind}-idx{rank}-ubyte.gz", gzipped=True)
    server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(MNIST, "checksums", {k: md5(v) for k, v in server.files.items()})
    return server


def test_mnist_from_a_folder_gives_three_channels_of_floats(tmp_path, server):
    images, labels = bars(30)
    ((x, y),) = MNIST(str(write_mnist(tmp_path)), train=False, batch_size=30)
    assert (x.dtype, y.dtype, server.asked) == ("float32", "int32", [])
    assert_allclose(x.numpy(), np.stack([images / 255] * 3, axis=1), rtol=1e-6)
    assert_array_equal(y.numpy(), labels)
    small = MNIST(tmp_path, transform=transform.Compose([transform.Resize(4), transform.Gray()]))
    assert (small[0][0].shape, len(small)) == ((1, 4, 4), 12)


def test_mnist_downloads_what_it_lacks_once(tmp_path, served_mnist):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        MNIST(tmp_path / "new", download=False)
    for _ in range(2):
        assert_array_equal(MNIST(tmp_path / "new").mnist["images"], bars(192)[0])
    assert len(served_mnist.asked) == 2


@pytest.mark.parametrize("prefix", ["", "mnist-"])
@pytest.mark.parametrize("train", [True, False])
def test_only_mnist_itself_is_completed(prefix, train, tmp_path, served_mnist):
    (folder := tmp_path / "new").mkdir()
    images = folder / f"{prefix}train-images-idx3-ubyte"
    images.write_bytes(idx(255 - bars(192)[0]))
    with pytest.raises(FileNotFoundError, match=f"{images.name} .*another set"):
        MNIST(folder, train)
    assert list(folder.iterdir()) == [images]
    images.write_bytes(idx(bars(192)[0]))
    assert_array_equal(MNIST(folder, train).mnist["labels"], bars(192 if train else 30)[1])


@pytest.mark.parametrize("name", ["train-labels-idx1-ubyte", "t10k-images-idx3-ubyte"])
def test_the_files_of_two_sets_are_not_paired(name, tmp_path):
    (write_mnist(tmp_path) / name).rename(tmp_path / f"fashion-{name}")
    with pytest.raises(ValueError, match=f"several sets: fashion-{name}"):
        MNIST(tmp_path)


@pytest.mark.parametrize("fault", ["checksum", "404", "9 bytes early"])
def test_a_bad_download_names_its_cause_and_leaves_no_file(fault, tmp_path, served_mnist):
    if fault == "9 bytes early":
        served_mnist.withheld = 9
    else:
        served_mnist.files["train-images-idx3-ubyte.gz"] = None if fault == "404" else b"<html>"
    with pytest.raises(OSError, match=f"train-images.*could not be downloaded.*{fault}"):
        MNIST(tmp_path / "new")
    assert list((tmp_path / "new").iterdir()) == []


def as_python_2(item):
    """The opcodes that Python 2 and an old NumPy write for the published files."""
    if isinstance(item, str | bytes):
        raw = item.encode() if isinstance(item, str) else item
        return b"T" + struct.pack("<i", len(raw)) + raw
    if isinstance(item, int):
        return b"J" + struct.pack("<i", item)
    if isinstance(item, list):
        return b"](" + b"".join(map(as_python_2, item)) + b"e"
    if isinstance(item, dict):
        return b"}(" + b"".join(as_python_2(x) for pair in item.items() for x in pair) + b"u"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = (
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
    )
    shape = b"".join(map(as_python_2, item.shape)) + b"\x86"
    return empty + b"(K\x01" + shape + dtype + b"K\x00tb\x89" + as_python_2(item.tobytes()) + b"tb"


PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)


def write_cifar(root, dumps=lambda record: b"\x80\x02" + as_python_2(record) + b"."):
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for n, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        record = {"data": PIXELS[2 * n : 2 * n + 2].reshape(2, -1), "labels": [n % 2, 1]}
        (folder / name).write_bytes(dumps(record))
    (folder / "batches.meta").write_bytes(dumps({"label_names": ["cat", "dog"]}))
    return folder


@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_cifar_from_a_folder(protocol, tmp_path):
    folder = write_cifar(tmp_path, *[lambda x: pickle.dumps(x, protocol)] * bool(protocol))
    training = CIFAR10(tmp_path, transform=transform.ToTensor(), target_transform=lambda n: n + 5)
    ((x, y),) = training
    assert (len(training), training.classes) == (10, ["cat", "dog"])
    assert_allclose(x.numpy(), PIXELS[:10] / 255, rtol=1e-6)
    assert y.tolist() == [5, 6, 6, 6, 5, 6, 6, 6, 5, 6]
    assert_array_equal(CIFAR10(folder, train=False)[1][0], PIXELS[11].transpose(1, 2, 0))


def test_cifar_100_downloads_and_reads_its_archive_in_place(tmp_path, server, monkeypatch):
    files = {
        "test": {"data": PIXELS[:1].reshape(1, -1), "fine_labels": [1], "coarse_labels": [0]},
        "meta": {"fine_label_names": ["apple", "bear"]},
    }
    with tarfile.open(tmp_path / "made", "w:gz") as archive:
        for name, record in files.items():
            (tmp_path / name).write_bytes(pickle.dumps(record))
            archive.add(tmp_path / name, f"cifar-100-python/{name}")
    content = server.files["cifar-100-python.tar.gz"] = (tmp_path / "made").read_bytes()
    monkeypatch.setattr(CIFAR100, "tgz_md5", md5(content))
    root = tmp_path / "root"
    with pytest.raises(FileNotFoundError, match="cifar-100-python"):
        CIFAR100(root, download=False)
    data = CIFAR100(root, train=False)
    assert (data.classes[data[0][1]], len(server.asked)) == ("bear", 1)
    with pytest.raises(FileNotFoundError, match="has no train"):
        CIFAR100(root)
    (kept,) = root.iterdir()
    kept.write_bytes(content[:500])
    with pytest.raises(ValueError, match="cut short"):
        CIFAR100(root, train=False)


def test_cifars_pickles_run_no_code(tmp_path):
    witness = tmp_path / "witness"
    (write_cifar(tmp_path) / "test_batch").write_bytes(b"cos\nmkdir\n(V%b\ntR." % bytes(witness))
    with pytest.raises(ValueError, match=r"test_batch.*os\.mkdir"):
        CIFAR10(tmp_path, train=False)
    assert not witness.exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        pickle.dumps([1]),
        pickle.dumps({"data": PIXELS[:2]}),
        pickle.dumps({"data": PIXELS[:2], "labels": [0]}),
        pickle.dumps({"data": PIXELS[:1].astype(np.int8), "labels": [0]}),
        pickle.dumps({"data": PIXELS[:1], "labels": [0]})[:-99],
    ],
    ids=["empty", "list", "unlabelled", "miscounted", "signed", "truncated"],
)
def test_a_damaged_cifar_batch_is_named(content, tmp_path):
    (write_cifar(tmp_path) / "data_batch_3").write_bytes(content)
    with pytest.raises(ValueError, match="data_batch_3"):
        CIFAR10(tmp_path)

"""torchvision's addresses are stood in for by a server on the loopback address."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import jitloom as jt
from jitloom import nn
from jitloom._jittor.models import weights


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(weights, "cache_root", lambda: tmp_path / "cache")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(weights, "TORCHVISION", f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield tmp_path
        server.shutdown()
        thread.join()


def test_a_file_is_checked_downloaded_once_and_checked_again(site):
    def loaded(path):
        return weights.Weights(path.name, ()).loaded_into(nn.Linear(1, 1), progress=False)

    wrong = site / "net-00000000.pth"
    jt.save({"weight": jt.array([[2.0]]), "bias": jt.array([3.0])}, wrong)
    with pytest.raises(OSError, match="SHA256 checksum"):
        loaded(wrong)
    right = wrong.rename(site / f"net-{hashlib.sha256(wrong.read_bytes()).hexdigest()[:8]}.pth")
    for _ in range(2):
        assert loaded(right).bias.item() == 3
        right.unlink(missing_ok=True)
    (kept,) = (site / "cache" / "checkpoints").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    with pytest.raises(jt.CheckpointError, match="not the published file"):
        loaded(right)

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import jitloom.torch as torch


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves `tmp_path` on the loopback address."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_weights_are_checked_and_downloaded_once(site, tmp_path):
    wrong = tmp_path / "net-00000000.pth"
    torch.save({"w": torch.tensor([1.0, 2.0])}, wrong)
    with pytest.raises(OSError, match="SHA256 checksum"):
        torch.hub.load_state_dict_from_url(f"{site}/{wrong.name}", check_hash=True)
    right = wrong.rename(tmp_path / f"net-{hashlib.sha256(wrong.read_bytes()).hexdigest()[:8]}.pth")
    for _ in range(2):
        state = torch.hub.load_state_dict_from_url(f"{site}/{right.name}?v=1", check_hash=True)
        assert state["w"].tolist() == [1, 2]
        right.unlink(missing_ok=True)
    assert [path.name for path in (tmp_path / "home/hub/checkpoints").iterdir()] == [right.name]


def test_a_file_url_is_fetched_too(tmp_path):
    (source := tmp_path / "source").write_bytes(b"weights")
    torch.hub.download_url_to_file(source.as_uri(), tmp_path / "copy", progress=False)
    assert (tmp_path / "copy").read_bytes() == b"weights"

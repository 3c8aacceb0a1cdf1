import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import pytest

from mechbias.errors import DataUnavailable
from mechbias.evaluation.datasets.sources import Hub, download


@contextmanager
def serving(folder):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("offline_mode", [False, True])
def test_a_downloaded_file_is_found_again_once_its_host_is_gone(tmp_path, monkeypatch, offline_mode):
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "items.txt").write_text("an item")
    with serving(tmp_path) as host:
        first = download(f"{host}/items.txt")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline_mode)
    assert download(f"{host}/items.txt") == first
    assert first.read_text() == "an item"
    with pytest.raises(DataUnavailable, match="could not be downloaded"):
        download(f"{host}/other.txt")


def test_a_hub_data_set_is_kept_for_its_own_revision_alone(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    records, pinned = [{"text": "café", "labels": {"gold": [0, 1]}}], Hub("owner/name", "default", "test", "abc")
    monkeypatch.setenv("MECHBIAS_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(records))
    assert pinned.records() == records
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    assert pinned.records() == records
    with pytest.raises(DataUnavailable, match="could not be downloaded"):
        Hub("owner/name", "default", "test", "def").records()
